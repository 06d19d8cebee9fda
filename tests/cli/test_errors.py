from pathlib import Path

import pytest

from warpwright import api
from warpwright.cli.options import seconds


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("search nvfp4_gemv", 2, "did you mean nvfp4-gemv"),
        ("ask nonesuch", 2, "unknown problem"),
        ("problems nonesuch", 2, "unknown problem"),
        ("best nonesuch", 2, "unknown problem"),
        ("eval gone.py k.py", 2, "no problem file"),
        ("eval nvfp4-gemv gone.py", 2, "no file or folder at gone.py"),
        ("search nvfp4-gemv --start gone.py", 2, "no file or folder at gone.py"),
        ("search nvfp4-gemv --db gone/s.db", 2, "no folder gone"),
        ("search nvfp4-gemv --max-time soon", 2, "such as 90s"),
        ("search nvfp4-gemv --model-timeout 999999999d", 2, "a year at most"),
        ("search nvfp4-gemv --db ~nobody-at-all/s.db", 2, "no folder"),
        (f"runs --db {'s' * 300}", 2, "name too long"),
        ("search nvfp4-gemv --max-candidates 0", 2, "--max-candidates"),
        ("search nvfp4-gemv --model m --max-cost nan", 2, "--max-cost"),
        ("search nvfp4-gemv --model m --price 1", 2, "--price takes"),
        ("search nvfp4-gemv --base-url http://127.0.0.1", 2, "needs --model"),
        ("search nvfp4-gemv --language cobol", 2, "cobol"),
        ("eval nvfp4-gemv k.py --timeout 0", 2, "--timeout"),
        ("eval nvfp4-gemv", 2, "FILE"),
        ("polish", 2, "No such command"),
        ("best nvfp4-gemv --json", 1, "no store"),
        ("export nvfp4-gemv", 1, "no store"),
        ("show abc", 1, "no store"),
        ("runs", 1, "no store"),
        ("tell", 1, "no store"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing_behind(cli, folder, command, code, words):
    assert cli(*command.split()).refused(code, words)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("command", ["search nvfp4-gemv", "eval nvfp4-gemv notes.py", "best nvfp4-gemv", "runs"])
def test_a_store_that_is_not_ours_is_left_alone(shell, command):
    Path("notes.py").write_text("# a year's work\n")
    assert shell(*command.split(), "--db", "notes.py").refused(2, "not a Warpwright store")
    assert Path("notes.py").read_text() == "# a year's work\n"


def test_a_damaged_store_is_a_fault_of_the_machine(cli, history):
    store = Path("warpwright.db")
    store.write_bytes(store.read_bytes()[:5000])
    assert cli("runs").refused(3, "malformed")


def test_an_unknown_id_is_bad_input(cli, history):
    assert cli("show", "\x1b[2J").refused(2, "no candidate's ID")


def test_a_bug_of_ours_is_one_line_unless_debugging(cli, monkeypatch):
    monkeypatch.setattr(api, "runs", lambda db: 1 / 0)
    assert cli("runs").refused(3, "unexpected ZeroDivisionError")
    monkeypatch.setenv("WARPWRIGHT_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        cli("runs")


def test_times_are_read_as_people_write_them():
    assert [seconds(text) for text in ("90", "90s", "1.5m", "8H", "1h 30m", "2d")] == [90, 90, 90, 28800, 5400, 172800]
