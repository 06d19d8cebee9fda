import base64
import gzip
import json
import re
from pathlib import Path

import pytest

from warpwright import api, report
from warpwright.api.history import PAUSE_SECONDS, dossiers, histories
from warpwright.cli.app import run
from warpwright.db import Store
from warpwright.errors import NoResultError, UsageError
from warpwright.records import Verdict
from warpwright.report import chunks


def test_only_an_earlier_report_is_replaced(search):
    search.add(5, wins=True)
    Path("mine.html").write_text("mine")
    with pytest.raises(UsageError, match="is not a report"):
        report.write("mine.html")
    with pytest.raises(UsageError, match=r"ends in \.html"):
        report.write("warpwright.db", force=True)
    assert Path("mine.html").read_text() == "mine"
    assert report.write("mine.html", force=True).candidates == 1
    search.add(6)
    assert report.write("mine.html").candidates == 2


def test_a_problem_or_target_narrows_it(new_search, capsys):
    new_search("one").add(5)
    new_search("two").add(5)
    assert [report.write(".", problem).candidates for problem in (None, "one")] == [2, 1]
    assert run(["report", "--target", "h100"]) == NoResultError.exit_code
    assert "no results on that target" in capsys.readouterr().err


def test_it_holds_no_setting_of_a_run_and_survives_half_a_surrogate_pair(search, store):
    call = store.calls.reserve(search.run, "patch", [], [{"role": "user", "content": "\ud800"}]).id
    id = search.add(5, wins=True)
    store.db.update("candidates", id, call=call)
    assert "me:secret" not in report.write().path.read_text()


def test_following_a_search_that_has_ended_or_was_killed_writes_once(search, store, capsys):
    store.db.update("runs", search.run, updated_at=0)
    assert run(["report", "--follow"]) == run(["runs"]) == 0
    out, err = capsys.readouterr()
    assert (err, "Wrote report.html" in out, "Killed." in out) == ("No search is running.\n", True, True)


def test_time_leaves_out_pauses_and_cost_is_unknown_from_the_first_call_without_a_price(search, monkeypatch):
    now = search.store.runs.get(search.run).started_at
    monkeypatch.setattr("time.time", lambda: now)
    for gap, cost in ((10, 0.25), (PAUSE_SECONDS + 1, 0.25), (5, None), (5, 0.25)):
        now += gap
        search.add(5, cost=cost)
    [history] = histories()
    used = [(round(step.seconds), step.tokens, step.cost) for step in history.steps]
    assert used == [(10, 1234, 0.25), (10, 2468, 0.5), (15, 3702, None), (20, 4936, None)]


def test_processes_that_share_a_board_give_the_same_chunks_as_one(search, monkeypatch):
    monkeypatch.setattr(chunks, "LEAST_SHARE", 1)
    with search.store.transaction():
        for number in range(2 * chunks.SIZE + 1):
            search.add(number + 1, wins=number % 100 == 0)
    [history] = histories()
    alone = chunks.packed(history, 1, [])
    assert (len(alone), chunks.packed(history, 2, [])) == (3, alone)


def test_it_does_not_wait_for_a_writer(search):
    search.add(5, wins=True)
    with Store("warpwright.db") as other, other.transaction():
        other.db.query("update candidates set idea = 'uncommitted'")
        assert "uncommitted" not in report.write().path.read_text()


def test_it_names_no_folder_of_the_user_and_no_server(new_search, store):
    search = new_search(f"{Path.cwd()}/a.py\n/home/ada/b.py -I/Users/ada /srv/é ada/c.py sum/root /usr/include")
    store.boards.locate(search.setup.board, "/srv/é ada/problem.py", None)
    search.add(None, search.add(5, wins=True))
    store.runs.update(search.run, 1, "Failed: cannot reach the model server at http://ada.internal/v1")
    [board] = json.loads(re.search(r'id="state"[^>]*>(.*?)</script>', report.write().path.read_text())[1])["boards"]
    texts = [gzip.decompress(base64.b64decode(board.pop("chunks")[0])).decode(), json.dumps(board)]
    for text in texts:
        assert r"~/a.py\n~/b.py -I~ ~/c.py sum/root /usr/include" in text
        assert not re.search(r"\bada\b", text) and str(Path.cwd()) not in text


def test_of_many_shapes_it_has_every_time_and_the_same_diagnosis(search, store):
    [shape, _] = search.verdict(5).shapes
    shapes = [
        shape.model_copy(update={"shape": {"m": m}, "floor_us": m, "time_us": m + 3 + 9 * (m == 4)})
        for m in (5, 2, 4, 30, 7, 9)
    ]
    candidate = store.candidates.get(search.add(5))
    store.evaluations.record(candidate, search.setup.key, Verdict(status="ok", score_us=5, shapes=shapes))
    [dossier] = dossiers(search.setup.board, [store.candidates.get(candidate.id)])
    assert dossier.timings.time_us == (8, 5, 16, 33, 10, 12)
    assert dossier.profile[-1] == api.show(candidate.id).profile[-1]
    assert "m=4 is furthest" in dossier.profile[-1]
