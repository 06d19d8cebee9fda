import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from warpwright.api import checkup

KEY = "sk-a-long-secret-key"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        key = self.headers["Authorization"].removeprefix("Bearer ")
        status, body = 200, json.dumps({"data": [{"id": "small"}, {"id": "large\x1b[2J"}]})
        if self.path.startswith("/page"):
            body = "<html>"
        elif self.path != "/v1/models":
            status = 404
        elif key != KEY:
            status, body = 401, json.dumps({"error": {"message": f"bad key {key}"}})
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def url(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", url := f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        yield url
        server.shutdown()


def by_name(finished):
    return {check["name"]: check for check in finished.json}


def test_with_nothing_configured_it_contacts_nobody_and_gives_a_remedy_for_each_gap(cli, folder, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: pytest.fail("it connected"))
    done = cli("doctor", "--json")
    checks = by_name(done)
    assert done.code == 0
    assert {"gpu", "c++", "triton", "profiler", "sandbox", "model", "store"} <= set(checks)
    assert [checks[name]["state"] for name in ("c++", "sandbox", "model")] == ["ok", "ok", "missing"]
    assert all(bool(check["remedy"]) == (check["state"] != "ok") for check in checks.values())
    assert list(folder.iterdir()) == []


def test_a_store_that_a_search_could_not_create_has_failed(folder):
    assert checkup._store("gone/s.db")[:2] == ("failed", "cannot create the store gone/s.db: there is no folder gone")


def test_a_bare_machine_is_told_what_to_install(cli, folder, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr("warpwright.evaluator.sandbox.unavailable", lambda: "its kernel has no Landlock")
    (folder / "warpwright.db").write_text("notes")
    done = cli("doctor", "--json")
    checks = by_name(done)
    assert (done.code, "sandbox, store" in done.err) == (3, True)
    assert "g++" in checks["c++"]["remedy"]
    assert "--no-sandbox" in checks["sandbox"]["remedy"]


def test_a_servers_models_are_listed_as_text(cli, url):
    done = cli("doctor")
    assert done.code == 0
    assert rf"{url} serves small, large\x1b[2J" in done.out


def test_each_fault_of_a_server_is_named_without_the_key(url, monkeypatch):
    assert checkup._model("small", None) == ("ok", f"{url} serves small", "")
    assert checkup._model("tiny", None)[:2] == ("failed", f"{url} does not list tiny")
    assert "ends in /v1" in checkup._model(None, url.removesuffix("/v1"))[2]
    assert "not as an OpenAI-compatible server" in checkup._model(None, url.replace("/v1", "/page"))[1]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and never listening
        assert "cannot reach" in checkup._model(None, f"http://127.0.0.1:{deaf.getsockname()[1]}/v1")[1]
    monkeypatch.setenv("OPENAI_API_KEY", "sk-another-secret")
    state, found, remedy = checkup._model(None, None)
    assert (state, "401" in found, "secret" in found, "OPENAI_API_KEY" in remedy) == ("failed", True, False, True)


@pytest.mark.gpu
def test_a_gpu_is_found_with_its_profiler(cli):
    checks = by_name(cli("doctor", "--json"))
    assert [checks[name]["state"] for name in ("gpu", "triton", "nvrtc", "profiler")] == ["ok"] * 4
