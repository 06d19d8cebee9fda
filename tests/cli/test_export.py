import os
import subprocess
import sys
from pathlib import Path

import pytest

from warpwright.db import Store
from warpwright.records import Brief, Hardware, Setup, Source, Venue, Verdict


def test_a_result_exports_after_its_problem_is_gone_and_says_what_was_not_checked(cli, history):
    done = cli("export", "toy.py", "--format", "gpumode", "-o", "my out/entry.py")
    assert done.code == 0
    text = "#!POPCORN leaderboard toy_v1\n#!POPCORN gpu NVIDIA\n\ndef custom_kernel(data):\n    return 3\n"
    assert {path.name: path.read_text() for path in Path("my out").iterdir()} == {"entry.py": text}
    assert "not evaluated as written: the problem is no longer at" in done.out
    assert "has not run on the venue's GPU (B200): it was timed on NVIDIA H100" in done.out
    assert "submit --no-tui --leaderboard toy_v1 --gpu NVIDIA --mode leaderboard 'my out/entry.py'" in done.out


def test_another_leaderboard_can_be_named(cli, history):
    exported = cli("export", "toy", "--leaderboard", "toy_v2", "--gpu", "H100", "--no-verify", "--json").json
    assert Path(exported["path"]).read_text().startswith("#!POPCORN leaderboard toy_v2\n#!POPCORN gpu H100\n")
    assert exported["notes"] == ["The file was not evaluated as written: that was turned off."]


@pytest.mark.parametrize(("listed", "chosen"), [(["B200", "H100"], "H100"), (["NVIDIA", "L4"], "NVIDIA")])
def test_of_a_leaderboards_gpus_the_kernels_own_is_chosen(cli, listed, chosen):
    venue = Venue(name="gpumode", leaderboard="toy_v1", gpu=listed[0], details={"gpus": listed})
    brief = Brief(name="toy", version="1", description="", tests=[], benchmarks=[{"m": 1}], baseline="", venue=venue)
    hardware = Hardware(kind="cuda", name="H100", arch="sm_90", cores=132, present=False)
    setup = Setup(brief=brief, hardware=hardware, data="full", timer="none", libraries={})
    with Store("warpwright.db") as store:
        store.boards.add(setup)
        candidate = store.candidates.add(setup.board, Source(files={"kernel.py": "custom_kernel = abs\n"}), "user", "")
        store.evaluations.record(candidate, setup.key, Verdict(status="compiled"))
    exported = cli("export", "toy", "--id", candidate.id, "--no-verify", "--json").json
    assert f"#!POPCORN gpu {chosen}\n" in Path(exported["path"]).read_text()
    assert f"--gpu {chosen} " in exported["command"]


def test_a_compiled_candidate_has_not_run_on_its_gpu(cli, history):
    assert "it was only compiled for NVIDIA B200" in cli("export", "toy", "--id", history.compiled).out


def test_a_file_is_replaced_only_on_request(cli, history):
    Path("submission.py").write_text("mine")
    assert cli("export", "toy").refused(2, "--force")
    assert cli("export", "toy", "--force", "--id", history.lucky).refused(2, '"stream"')
    assert Path("submission.py").read_text() == "mine"
    assert cli("export", "toy", "--force").code == 0
    assert "return 3" in Path("submission.py").read_text()


def test_bad_exports_write_nothing(cli, history, folder):
    assert cli("export", "toy", "--id", history.broken).refused(1, "its status is wrong")
    assert cli("export", "toy", "--id", history.best, "--target", "b200").refused(2, "belongs to another")
    assert cli("export", "toy", "--format", "zip").refused(2, "choose gpumode")
    assert cli("export", "toy", "-o", "warpwright.db", "--force").refused(2, "ends in .py")
    assert cli("export", "toy", "-o", "warpwright.db/x.py").refused(2, "cannot write")
    assert [path.name for path in folder.iterdir()] == ["warpwright.db"]


@pytest.mark.parametrize(
    ("format", "name", "command", "note"),
    [
        ("flashinfer", "solution.json", "flashinfer-bench run --local", "has no FlashInfer-Bench definition"),
        ("sol", "solution.json", "sol-execbench PROBLEM_FOLDER --solution", "has not run on the venue's GPU (B200)"),
        ("kernelbench", "model_new.py", "scripts/run_and_check.py", "has no KernelBench file"),
    ],
)
def test_every_venues_format_is_written_from_the_store_alone(cli, history, format, name, command, note):
    done = cli("export", "toy", "--format", format, "--id", history.lucky, "--json").json
    assert done["path"] == name and "return 4  # stream" in Path(name).read_text()
    assert command in done["command"]
    assert "no longer at" in done["notes"][0] and note in " ".join(done["notes"])


def test_a_module_needs_a_kernel_that_has_run(cli, history):
    assert cli("export", "toy", "--format", "module", "--id", history.compiled).refused(1, "needs one that is ok")


def test_a_module_is_evaluated_as_written_and_outlives_its_problem_and_warpwright(cli):
    Path("twice it.py").write_text(
        "import torch\nSHAPES = [{'n': 64}]\n"
        "def inputs(device, n):\n    return torch.randn(n, device=device)\n"
        "def reference(data):\n    return data * 2\n"
    )
    Path("mine.py").write_text("def run(x):\n    return x + x\n")
    assert cli("eval", "twice it.py", "mine.py", "--target", "cpu").code == 0
    checked = cli("export", "twice it.py", "--format", "module", "-o", "checked.py", "--json").json
    assert (checked["verdict"]["status"], checked["notes"]) == ("ok", [])
    assert checked["command"] == "from checked import twice_it"
    Path("twice it.py").unlink()
    assert "no longer at" in cli("export", "twice it.py", "--format", "module").out
    assert Path("kernel_op.py").read_text() == Path("checked.py").read_text()
    script = """import sys; sys.modules["warpwright"] = None
import torch, checked, kernel_op
print([(kernel_op.uses_kernel(torch.ones(n)), checked.twice_it(torch.ones(n)).sum().item()) for n in (64, 5)])"""
    environment = os.environ | {"XDG_CACHE_HOME": str(Path.cwd())}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed == "[(True, 128.0), (False, 10.0)]\n"
