import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from drill import KEY, PROBLEM, below, end, gone, until, warpwright
from scripted import ScriptedEvaluator, rewrite, source

from warpwright import api
from warpwright.agent.exchange import ask
from warpwright.agent.settings import Steering
from warpwright.db import Store
from warpwright.errors import UsageError
from warpwright.evaluator import cards, client, parcel
from warpwright.problems.paths import files_read

# As much of NVIDIA's driver as the survey calls. It sees the cards that CUDA_TEST_CARDS lists.
DRIVER = r"""
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int* count) { *count = strlen(getenv("CUDA_TEST_CARDS")); return 0; }
int cuDeviceGetName(char* name, int size, int card) {
    strcpy(name, getenv("CUDA_TEST_CARDS")[card] == 'H' ? "NVIDIA H100 80GB HBM3" : "NVIDIA A100-SXM4-80GB");
    return 0;
}
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(
        ["cc", "-xc", "-", "-shared", "-fPIC", "-o", folder / "libcuda.so.1"], input=DRIVER.encode(), check=True
    )
    return folder


@pytest.fixture
def machine(driver, monkeypatch):
    def have(models, visible=None):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
        monkeypatch.setenv("CUDA_TEST_CARDS", models)
        monkeypatch.delenv(cards.VISIBLE, raising=False)
        if visible is not None:
            monkeypatch.setenv(cards.VISIBLE, visible)

    return have


@pytest.mark.parametrize(
    ("models", "visible", "target", "expected"),
    [
        ("HHH", None, None, ["0", "1", "2"]),
        ("HAH", None, "gpu", ["0", "2"]),
        ("AHH", None, "H100", ["1", "2"]),
        ("HAA", "5, GPU-8932f937,2", "a100", ["GPU-8932f937", "2"]),
        ("HH", "3,1", None, ["3", "1"]),
        ("HH", "3,1", "b200", ["3"]),
        ("", "", None, [""]),
    ],
)
def test_a_target_means_the_visible_cards_of_one_model(machine, models, visible, target, expected):
    machine(models, visible)
    assert cards.Survey().alike(target) == expected


def test_a_judge_sees_its_own_card_and_no_key(machine, monkeypatch):
    machine("AH", "4,7")
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "HF_TOKEN", "NVIDIA_API_KEY", "DATABASE_URL"):
        monkeypatch.setenv(name, KEY)
    with client.Client(link := client.local(), client.Job("ue8m0-pack", "h100")) as evaluator:
        judge = psutil.Process(link.process.pid)
        assert evaluator.cards == ["7"]
        assert {process.environ()[cards.VISIBLE] for process in below(judge, "forkserver")} == {"7"}
        assert KEY not in str(judge.environ())


def test_ctrl_c_does_not_wait_for_a_judge_that_is_starting(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "problem.py").write_text(f"{PROBLEM}\nimport time\ntime.sleep(600)\n")
    process = warpwright("search", "problem.py", "--target", "cpu", folder=tmp_path)
    try:
        [forks] = until(lambda: below(process, "forkserver"))
        family = process.children(recursive=True)
        forks.suspend()  # as if its imports took for ever
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
        assert process.returncode == 130 and "Traceback" not in err
        until(lambda: all(map(gone, family)) and not list(tmp_path.glob("warpwright-*")))
    finally:
        end(process)


def test_a_parcel_holds_the_files_above_a_task_folder_too(tmp_path):
    task = tmp_path / "my contest/task"
    task.mkdir(parents=True)
    files = "files: [{name: reference.py, source: reference.py}, {name: utils.py, source: ../utils.py}]"
    (task / "task.yml").write_bytes(f"\ufeff{files}\r\nbenchmarks: [{{n: 1}}]\r\n".encode())
    for name in ("reference.py", "../utils.py", "notes.txt"):
        (task / name).write_text(f"# {name}")
    parcel.pack(task).unpack(tmp_path / "far")
    copies = files_read(Path(f"{tmp_path}/far{task}"))
    assert [path.read_bytes() for path in copies] == [path.read_bytes() for path in files_read(task)]
    assert len(copies) == 3 and not list((tmp_path / "far").rglob("notes.txt"))


def test_a_parcel_has_a_limit(tmp_path, monkeypatch):
    (tmp_path / "problem.py").write_text(PROBLEM)
    monkeypatch.setattr(parcel, "MAX_BYTES", 10)
    with pytest.raises(UsageError, match="at most 0 MiB"):
        parcel.pack(tmp_path / "problem.py")


def test_tell_never_takes_a_host_from_the_store(tmp_path):
    evaluator, steering = ScriptedEvaluator(name="ue8m0-pack"), Steering(starts={"start": source(9)})
    with Store(tmp_path / "s.db") as store:
        [prompt] = ask(store, evaluator.open, "ue8m0-pack", None, None, tmp_path, 1, steering, print).prompts
        store.boards.locate(evaluator.setup.board, "ue8m0-pack", "ssh://not a host")
    Path(str(prompt).replace(".prompt.", ".reply.")).write_text(rewrite(5))
    with pytest.raises(UsageError, match="name that machine again with --target"):
        api.tell(tmp_path, db=tmp_path / "s.db")


def test_a_server_ends_when_heartbeats_stop():
    script = "from warpwright.evaluator import link; link.SILENCE_SECONDS = 1; link.serve(print)"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, bufsize=0) as server:
        server.stdin.write(b"\n")
        assert server.wait(60) == -signal.SIGALRM
