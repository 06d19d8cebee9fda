"""The SQLite store. All SQL is in this package."""

from warpwright.db.boards import Board
from warpwright.db.calls import Call, Outcome, Spend, Usage
from warpwright.db.candidates import Candidate
from warpwright.db.connection import require_writable
from warpwright.db.evaluations import Timings
from warpwright.db.runs import Run
from warpwright.db.store import Store

__all__ = ["Board", "Call", "Candidate", "Outcome", "Run", "Spend", "Store", "Timings", "Usage", "require_writable"]
