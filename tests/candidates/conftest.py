import importlib.util
import json
import sys
from pathlib import Path

import pytest

from warpwright.candidates.adapters import adapt
from warpwright.candidates.files import read
from warpwright.candidates.order import Order
from warpwright.evaluator.client import Evaluator
from warpwright.records import Source

DATA = Path(__file__).with_name("data")


class Problem:
    """One of the problems in data/, with a running evaluator."""

    def __init__(self, name):
        self.path = str(DATA / name)
        self.evaluator = Evaluator(self.path, "cpu")
        self.brief, self.hardware = self.evaluator.setup.brief, self.evaluator.setup.hardware

    def source(self, path):
        found = read(path)
        return found if isinstance(found, Source) else adapt(found, self.brief.venue)

    def evaluate(self, path):
        return self.evaluator.evaluate(self.source(path))

    def order(self, source, path="out.py"):
        return Order("c0ffee", source, self.brief, self.hardware, self.brief.venue, Path(path), self.path)


def problem_fixture(name):
    @pytest.fixture(scope="package")
    def fixture():
        problem = Problem(name)
        with problem.evaluator:
            yield problem

    return fixture


sol, linear, layer = map(problem_fixture, ("sol", "1_Linear.py", "layer.py"))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture
def write(tmp_path):
    """Writes files, and returns the first one's path."""

    def files(texts):
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            text = json.dumps(text) if isinstance(text, dict | list) else text
            (tmp_path / name).write_bytes(text.encode())
        return tmp_path / next(iter(texts))

    return files


@pytest.fixture
def imported(write, monkeypatch):
    """Imports a text from a real file."""

    def module(text):
        spec = importlib.util.spec_from_file_location("exported", write({"exported.py": text}))
        monkeypatch.setitem(sys.modules, "exported", found := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(found)
        return found

    return module
