from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpwright.db import Store
from warpwright.errors import MachineError


def test_only_a_faster_candidate_gets_a_duel(bench):
    bench.submit("10")
    bench.submit("20")
    bench.submit("wrong")
    fast = bench.submit("5")
    assert bench.best() == fast
    assert bench.evaluator.duels == [("10", None), ("5", "10")]
    assert bench.evaluator.evaluated == [("10", None), ("20", 10), ("wrong", 10), ("5", 10)]


def test_a_lucky_score_does_not_take_the_title_or_get_a_second_try(bench, store, new_bench):
    honest = bench.submit("10")
    lucky = bench.submit("5 11 5")
    bench.submit("5 11 5")
    assert (lucky.score_us, bench.best()) == (5, honest)
    assert len(bench.evaluator.duels) == 2
    assert new_bench(store).evaluator.duels == []


def test_again_reuses_nothing_and_allows_another_duel(bench):
    bench.submit("10")
    bench.submit("5 11 5")
    assert bench.submit("5 11 5", again=True) == bench.best()


def test_the_best_never_duels_itself(bench, store, new_bench):
    best = bench.submit("10 10 9")
    assert bench.submit("10 10 9", again=True).score_us == 9
    assert (bench.best(), len(bench.evaluator.duels)) == (best, 1)
    assert new_bench(store).evaluator.duels == []


def test_verdicts_are_reused_except_timeouts_and_in_other_environments(bench, store, new_bench):
    for text in ["10", "10", "wrong", "wrong", "timeout 12", "timeout 12"]:
        last = bench.submit(text)
    assert [text for text, _ in bench.evaluator.evaluated] == ["10", "wrong", "timeout 12", "timeout 12"]
    assert last.score_us == 12
    upgraded = new_bench(store, torch="3.0")
    upgraded.submit("10")
    assert upgraded.evaluator.evaluated == [("10", 10)]


@pytest.mark.parametrize("error", ["compile_error", "runtime_error"])
def test_an_error_that_the_machine_may_have_caused_is_tried_again_unless_a_duel_found_it(bench, error):
    assert [bench.submit(f"{error} 12").status for _ in range(2)] == [error, "ok"]
    assert [bench.submit(f"5 {error} 5").status for _ in range(2)] == [error, error]


def test_concurrent_twins_are_evaluated_once_and_share_the_duels_outcome(bench):
    bench.evaluator.seconds = 0.02
    with ThreadPoolExecutor(8) as pool:
        twins = list(pool.map(bench.submit, ["5 wrong"] * 8))
    assert [twin.status for twin in twins] == ["wrong"] * 8
    assert len({twin.id for twin in twins}) == 8
    assert len(bench.evaluator.evaluated) == len(bench.evaluator.duels) == 1
    assert bench.best() is None


def test_a_best_that_fails_gives_way_to_the_next_that_wins_a_duel(bench, store):
    bench.submit("10")
    flaky = bench.submit("5 5 wrong")
    runner_up = bench.submit("7")
    bench.submit("4 runtime_error")
    assert store.candidates.get(flaky.id).status == "wrong"
    assert bench.best() == runner_up
    assert bench.submit("5 5 wrong").status == "wrong"


def test_a_best_that_fails_when_evaluated_again_loses_its_title(bench):
    bench.submit("5 5 wrong")
    runner_up = bench.submit("7")
    bench.submit("5 5 wrong", again=True)
    assert bench.best() == runner_up


def test_a_crash_before_the_duel_is_made_good_on_the_next_start(bench, store, new_bench):
    def crash():
        raise MachineError("the judge died")

    slow = bench.submit("10")
    bench.evaluator.during_duel = crash
    with pytest.raises(MachineError):
        bench.submit("5")
    assert bench.best() == slow
    restarted = new_bench(store)
    assert restarted.best().score_us == 5
    assert restarted.evaluator.evaluated == []


@pytest.mark.parametrize(("ours", "theirs"), [("7", "5"), ("5", "7")])
def test_a_win_over_a_best_that_another_process_has_replaced_is_not_a_title(bench, store, new_bench, ours, theirs):
    bench.submit("10")
    with Store(store.path) as second:
        other = new_bench(second)
        bench.evaluator.during_duel = lambda: other.submit(theirs)
        bench.submit(ours)
    assert bench.best().score_us == 5


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from(["2", "4", "8", "wrong", "timeout"]), min_size=1, max_size=4), max_size=10))
def test_the_best_has_always_won_and_no_duel_is_left_owed(tmp_path_factory, new_bench, scripts):
    with Store(tmp_path_factory.mktemp("store") / "s.db") as store:
        bench = new_bench(store)
        for script in scripts:
            bench.submit(" ".join(script))
            best = bench.best()
            assert best is None or (best.status == "ok" and store.duels.latest(best)[0].won)
            assert store.duels.contender(bench.board) is None
