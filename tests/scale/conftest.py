import importlib.util
import os
import sys
from pathlib import Path

import pytest

# The tests of this folder import these by name, and so does the benchmark.
for _path in (
    Path(__file__).parents[1] / "agent/scripted.py",
    *map(Path(__file__).with_name, ["drill.py", "simulated_judge.py"]),
):
    if _path.stem not in sys.modules:
        _spec = importlib.util.spec_from_file_location(_path.stem, _path)
        sys.modules[_path.stem] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules[_path.stem])


@pytest.fixture(autouse=True)
def _no_real_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "RAY_", "WARPWRIGHT_"))]:
        monkeypatch.delenv(name)
