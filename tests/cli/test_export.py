from pathlib import Path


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
