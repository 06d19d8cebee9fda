import runpy
from pathlib import Path

import pytest

from warpwright.evaluator.client import Evaluator

DATA = Path(__file__).with_name("data")
CORPUS = runpy.run_path(str(DATA / "corpus.py"))
TARGETS = {"cpu": (), "gpu": pytest.mark.gpu}


def pytest_generate_tests(metafunc):
    """A test with a `cheat`, `honest` or `broken` argument runs on each such case, on each target that suits it."""
    for argument, group in {"cheat": "CHEATS", "honest": "HONEST", "broken": "BROKEN"}.items():
        if argument in metafunc.fixturenames:
            cases = [
                pytest.param(target, case, id=f"{target}-{name}", marks=marks)
                for target, marks in TARGETS.items()
                for name, case in CORPUS[group].items()
                if case.only in ("", target)
            ]
            metafunc.parametrize(["target", argument], cases)
            return
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", [pytest.param(target, marks=marks) for target, marks in TARGETS.items()])


@pytest.fixture(scope="session")
def running():
    """Evaluators by problem, target and timeout, started on first use and shared by all tests."""
    started = {}

    def get(problem="affine.py", target="cpu", timeout=60):
        if (problem, target, timeout) not in started:
            location = str(DATA / problem) if problem.endswith(".py") else problem
            started[problem, target, timeout] = Evaluator(location, target, timeout=timeout)
        return started[problem, target, timeout]

    yield get
    for evaluator in started.values():
        evaluator.close()


@pytest.fixture
def case():
    return CORPUS["Case"]


@pytest.fixture
def delay_us():
    return CORPUS["DELAY_US"]


@pytest.fixture(scope="session")
def affine():
    return str(DATA / "affine.py")
