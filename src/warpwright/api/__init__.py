"""The public verbs, which every front end calls. Importing them imports neither torch nor openai.

Each takes `db`, the store's path, which defaults to `WARPWRIGHT_DB` and then to `warpwright.db`. Each raises a
`warpwright.errors.WarpwrightError` for bad input or a fault of the machine; a bad kernel is a result.
"""

from warpwright.api.catalogue import problem, problems, write_example
from warpwright.api.checkup import doctor
from warpwright.api.evaluating import evaluate
from warpwright.api.exporting import export
from warpwright.api.reading import best, candidates, diff, lineage, runs, show
from warpwright.api.searching import ask, search, tell
from warpwright.api.targets import Where
from warpwright.api.workbench import Workbench

__all__ = [
    "Where",
    "Workbench",
    "ask",
    "best",
    "candidates",
    "diff",
    "doctor",
    "evaluate",
    "export",
    "lineage",
    "problem",
    "problems",
    "runs",
    "search",
    "show",
    "tell",
    "write_example",
]
