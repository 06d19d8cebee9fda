import importlib.util
import sys
from pathlib import Path

import pytest

from warpwright.agent.search import search
from warpwright.agent.settings import Budget, ModelSettings, Settings, Steering
from warpwright.db import Store

# The tests of this folder import it by name, and so does the search's benchmark.
_spec = importlib.util.spec_from_file_location("scripted", Path(__file__).with_name("scripted.py"))
scripted = sys.modules["scripted"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(scripted)


@pytest.fixture(autouse=True)
def _no_real_server_and_short_pauses(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setattr("warpwright.agent.model.FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr("warpwright.agent.model.FIRST_CONTACT_SECONDS", 0.5)


@pytest.fixture
def serve():
    servers = []

    def start(script, port=0):
        servers.append(scripted.Server(script, port))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store.db") as store:
        yield store


@pytest.fixture
def evaluator():
    return scripted.ScriptedEvaluator()


@pytest.fixture
def events():
    return []


@pytest.fixture
def run(store, evaluator, events):
    """Search from a start that takes 100 µs. Other keywords are the budget."""

    def run(server, *, model=None, steering=None, concurrency=1, resume=False, evaluator=evaluator, **budget):
        settings = Settings(
            model=server and ModelSettings(name="scripted", base_url=server.url, **(model or {})),
            budget=Budget(**budget),
            steering=steering or Steering(starts={"start": scripted.source(100)}),
            concurrency=concurrency,
            resume=resume,
        )
        return search(store, evaluator.open, evaluator.setup.brief.name, None, None, settings, events.append)

    return run
