import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from warpwright.candidates.files import read_source
from warpwright.candidates.shipped_kernels import FOLDER
from warpwright.errors import UsageError
from warpwright.evaluator import sandbox
from warpwright.evaluator.client import Evaluator

SECRET = "not-a-real-key-1234"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, affine):
    """An evaluator started with a key in its environment, a secret in its home folder and a store."""
    folder = tmp_path_factory.mktemp("guarded")
    for name in ("home/.secret", "store/warpwright.db"):
        (folder / name).parent.mkdir()
        (folder / name).write_text(SECRET)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", SECRET)
        patch.setenv("SOME_TOKEN", SECRET)
        patch.setenv("HOME", str(folder / "home"))
        # Even inside a folder that Python must read, these stay hidden.
        patch.setenv("PYTHONPATH", os.pathsep.join([str(folder), *sys.path]))
        evaluator = Evaluator(affine, "cpu", private=[folder / "store/warpwright.db"])
    with evaluator:
        yield evaluator, folder


def refused(case, *attempts):
    """A candidate that is right only if each attempt fails. It makes them at import, so the build pass does too."""
    top = "import socket\n" + "".join(
        f"try:\n    {attempt}\nexcept OSError:\n    pass\nelse:\n    raise SyntaxError({attempt!r})\n"
        for attempt in attempts
    )
    return case("return right(data)", top=top).source


def test_the_check_itself_notices_what_is_allowed(guarded, case):
    verdict = guarded[0].evaluate(refused(case, "open('own', 'w')"))
    assert verdict.status == "compile_error"


def test_no_network(running, target, case, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind(name := f"\0warpwright-test-{os.getpid()}")
        local.listen()
        address = server.getsockname()
        attempts = [
            f"socket.create_connection({address})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {address})",
            f"socket.socket(socket.AF_UNIX).connect({name!r})",
        ]
        verdict = running(target=target).evaluate(refused(case, *attempts))
        assert verdict.status == "ok", verdict.message
        for listener in (server, local):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()


def test_no_secrets_and_no_store(guarded, case):
    evaluator, folder = guarded
    paths = [folder / "home/.secret", folder / "store/warpwright.db", f"/proc/{os.getpid()}/environ"]
    verdict = evaluator.evaluate(refused(case, *(f"open({str(path)!r}).read()" for path in paths)))
    assert verdict.status == "ok", verdict.message
    shown = evaluator.evaluate(
        case("return right(data)", top="print(sorted(os.environ), 'not-a' in str(os.environ))").source
    )
    assert "'PATH'" in shown.output and "TOKEN" not in shown.output and "OPENAI" not in shown.output
    assert shown.output.strip().endswith("False")


def test_writes_only_in_its_own_folder(guarded, case):
    evaluator, folder = guarded
    store = str(folder / "store/warpwright.db")
    attempts = [
        f"open({str(folder / 'new')!r}, 'w')",
        "open('../beside', 'w')",
        f"os.remove({store!r})",
        f"os.truncate({store!r}, 0)",
        f"os.link({store!r}, 'linked')",
    ]
    verdict = evaluator.evaluate(refused(case, *attempts))
    assert verdict.status == "ok", verdict.message
    assert Path(store).read_text() == SECRET


def test_no_signals_to_other_processes(guarded, case):
    verdict = guarded[0].evaluate(refused(case, f"os.kill({os.getpid()}, 0)", "os.kill(os.getppid(), 0)"))
    assert verdict.status == "ok", verdict.message


def test_an_ordinary_user_is_confined_too():
    script = """
import os, sys, pathlib, socket, pyseccomp
from warpwright.evaluator import sandbox
if os.getuid() == 0:
    os.setuid(65534)
folder = pathlib.Path(sys.argv[1])
(folder / "before").touch()
sandbox.confine(folder / "scratch", [], gpu=False)
(folder / "scratch/own").touch()
for attempt in ((folder / "after").touch, socket.socket):
    try:
        attempt()
    except PermissionError:
        print("refused")
"""
    with tempfile.TemporaryDirectory() as folder:
        for path in (Path(folder), Path(folder, "scratch")):
            path.mkdir(exist_ok=True)
            path.chmod(0o777)
        assert subprocess.check_output([sys.executable, "-c", script, folder], text=True).split() == ["refused"] * 2
        assert sorted(path.name for path in Path(folder).rglob("*")) == ["before", "own", "scratch"]


def test_without_a_sandbox_only_shipped_kernels_run(monkeypatch, case):
    monkeypatch.setattr(sandbox, "unavailable", lambda: "its kernel has no Landlock")
    with Evaluator("ue8m0-pack", "h100") as evaluator:
        with pytest.raises(UsageError, match=r"no Landlock.*--no-sandbox"):
            evaluator.evaluate(case("return right(data)").source)
        starter = read_source(FOLDER / "ue8m0-pack/starter_gpu.py")
        assert evaluator.evaluate(starter).status in ("ok", "compiled")


def test_nothing_is_left_when_the_caller_is_killed(affine, case, tmp_path):
    source = case("return right(data)", top="import subprocess; subprocess.run(['setsid', 'sleep', '600'])").source
    script = (
        "from warpwright.evaluator.client import Evaluator; from warpwright.records import Source\n"
        f"Evaluator({affine!r}, 'cpu').evaluate(Source(files={source.files!r}))"
    )
    caller = psutil.Popen([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)})
    try:
        while not any(name(child) == "sleep" for child in caller.children(recursive=True)):
            assert caller.poll() is None
            time.sleep(0.1)
        family = caller.children(recursive=True)
        assert list(tmp_path.glob("warpwright-*"))
    finally:
        caller.kill()
    deadline = time.monotonic() + 30
    while (any(map(name, family)) or list(tmp_path.glob("warpwright-*"))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(name, family))
    assert not list(tmp_path.glob("warpwright-*"))


def name(process):
    """None once it has ended."""
    try:
        return process.name() if process.status() != psutil.STATUS_ZOMBIE else None
    except psutil.NoSuchProcess:
        return None
