import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpwright.db import Spend, Store, Usage, schema
from warpwright.errors import MachineError, NoResultError, UsageError
from warpwright.records import Source, Trial

PROMPT = [{"role": "user", "content": "faster, please"}]


def source(text):
    return Source(files={"kernel.py": text})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("journal", [None, "delete", "wal"])
def test_a_file_that_is_not_ours_is_refused_untouched(tmp_path, journal):
    path = tmp_path / "theirs?.db"
    if journal:
        with closing(sqlite3.connect(path)) as theirs:
            theirs.executescript(f"pragma journal_mode = {journal}; create table runs (id)")
    else:
        path.write_text("x")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="not a Warpwright store"):
        Store(path)
    assert contents(tmp_path) == before


def test_a_newer_store_is_refused_untouched_and_an_older_one_is_migrated(tmp_path, new_bench, monkeypatch):
    path = tmp_path / "s.db"
    with Store(path) as store:
        best = new_bench(store).submit("5")
    with monkeypatch.context() as next_release:
        next_release.setitem(schema.MIGRATIONS, "999_notes", "alter table runs add column note text")
        with Store(path, create=False) as store:
            assert store.db.query("select note from runs") == []
            assert store.duels.best(best.board) == best
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="newer release"):
        Store(path)
    assert contents(tmp_path) == before


def test_reading_creates_no_store(tmp_path):
    with pytest.raises(NoResultError, match="no store"):
        Store(tmp_path / "s.db", create=False)
    assert contents(tmp_path) == {}


def test_a_closed_store_is_one_file_that_can_be_moved(tmp_path, new_bench):
    with Store(tmp_path / "s.db") as store:
        assert store.db.value("pragma journal_mode") == "wal"
        best = new_bench(store).submit("5")
        verdict = store.evaluations.of(best)
    assert list(contents(tmp_path)) == ["s.db"]
    with Store((tmp_path / "s.db").rename(tmp_path / "moved #1.db"), create=False) as store:
        assert store.evaluations.of(store.duels.best(best.board)) == verdict
    assert verdict.shapes[0].shape == {"m": 8, "transposed": True}
    assert verdict.shapes[0].launches[0].grid == [1, 2, 3]


def test_turning_a_reply_into_a_candidate_is_all_or_nothing(store, bench):
    run = store.runs.start(bench.board, {}, {})
    call = store.calls.reserve(run.id, "patch", [], PROMPT)
    store.calls.reply(call.id, "here")
    with pytest.raises(MachineError, match="FOREIGN KEY"):
        bench.add(source("5"), "patch", parents=["nobody"], run=run.id, call=call.id)
    assert (len(store.candidates.of_board(bench.board)), store.calls.get(call.id).outcome) == (0, "replied")
    candidate = bench.add(source("5"), "patch", run=run.id, call=call.id)
    assert store.calls.get(call.id).outcome == "applied"
    assert store.candidates.unevaluated(run.id) == [candidate]
    bench.evaluate(candidate)
    assert store.candidates.unevaluated(run.id) == []


def test_calls_without_figures_count_as_what_they_reserved(store, bench):
    run = store.runs.start(bench.board, {}, {})
    answered, lost, refused, _ = (store.calls.reserve(run.id, "patch", [], PROMPT, tokens=100, cost=1) for _ in "1234")
    store.calls.reply(answered.id, "half a pair: \ud83d", "stop", Usage(10, 5, cost=0.25))
    store.calls.settle(lost.id, "lost")
    store.calls.settle(refused.id, "refused", "429")
    assert store.calls.spend(run.id) == Spend(candidates=0, calls=3, tokens=215, cost=2.25)
    assert store.calls.transcript(answered.id) == (PROMPT, "half a pair: ?")
    store.calls.reserve(run.id, "patch", [], PROMPT)
    assert store.calls.spend(run.id).cost is None


def test_a_revert_makes_no_cycle_and_parents_keep_their_order(store, bench):
    root = bench.submit("10")
    others = [bench.submit(f"2{n}", root) for n in range(6)]
    revert = bench.submit("10", *others)
    assert revert.parents == tuple(other.id for other in others)
    assert store.candidates.lineage(revert.id) == [root, others[0], revert]
    assert store.db.value("select count(*) from sources") == 7
    assert store.candidates.of_board(bench.board, after=others[-1].seq) == [revert]


def test_ids_may_be_shortened_while_they_stay_unique(store, bench):
    ids = [bench.add(source("5"), "user").id for _ in range(17)]
    assert store.candidates.find(ids[0][:8].upper()).id == ids[0]
    firsts = [id[0] for id in ids]
    with pytest.raises(UsageError, match="several"):
        store.candidates.find(max(firsts, key=firsts.count))
    for nonsense in ["", "%", "' or 1=1 --"]:
        with pytest.raises(UsageError, match="no candidate"):
            store.candidates.find(nonsense)


def test_tunings_are_remembered_by_source(store, bench):
    tuned, _ = bench.submit("10"), bench.submit("20")
    trial = Trial(knobs={"BLOCK": 64, "FAST": True}, times_us=[1.5, None], keys=["8", None])
    store.tunings.add(bench.board, tuned.source, [trial])
    assert store.tunings.sources(bench.board) == {tuned.source}
    assert store.tunings.trials(bench.board, tuned.source) == [trial]


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.text(st.characters()))
def test_any_text_comes_back_as_it_went_in(new_bench, tmp_path_factory, text):
    with Store(tmp_path_factory.getbasetemp() / "texts.db") as store:
        candidate = new_bench(store).add(source(text), "user", idea=text)
        assert store.candidates.source(candidate.source) == source(text)
        assert "\n" not in candidate.idea


def test_threads_lose_no_write(store, bench):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(bench.submit, [str(2 * 1.05**n) for n in reversed(range(80))]))
    assert len(store.candidates.ranked(bench.board)) == 80
    assert bench.best().score_us == 2


WRITER = """
import os, sys
from warpwright.db import Store
from warpwright.records import Setup, Source
setup = Setup.model_validate_json(sys.argv[2])
print(flush=True)
sys.stdin.read()
store = Store(sys.argv[1])
store.boards.add(setup)
for n in range(100):
    store.candidates.add(setup.board, Source(files={"kernel.py": str(n)}), "user")
os.kill(os.getpid(), 9)
"""


def test_processes_that_create_one_store_together_and_are_killed_lose_no_write(tmp_path, bench):
    command = [sys.executable, "-c", WRITER, tmp_path / "shared.db", bench.setup.model_dump_json()]
    writers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [-9] * 3
    with Store(tmp_path / "shared.db", create=False) as store:
        assert len(store.candidates.of_board(bench.board)) == 300
        assert store.db.value("pragma integrity_check") == "ok"
