"""The loop's choices and budgets, with a scripted model and scripted timings."""

import os

import pytest
from scripted import HOPPER, Raw, ScriptedEvaluator, chat, kernel, rewrite, source

from warpwright.agent.gist import gist
from warpwright.agent.prompt import SIZE
from warpwright.agent.settings import Price, Steering
from warpwright.candidates.shipped_kernels import shipped
from warpwright.errors import UsageError
from warpwright.records import Duel, Venue, Verdict

KNOBS = 'KNOBS = {"rows": [1, 2, 4]}\nTUNED = {}\n'


def faster(request, number):
    return rewrite(90 * 0.95**number)


def slower(request, number):
    return rewrite(200 + number, idea=f"slow idea {number}")


def kinds(store):
    return [call.kind for call in store.calls.of_run(1)]


def test_each_prompt_builds_on_the_best_and_starts_with_the_same_text(run, serve, store):
    server = serve(faster)
    outcome = run(server, candidates=4)
    assert [c.origin for c in store.candidates.lineage(outcome.best)] == ["user"] + ["patch"] * 4
    assert len({prompt.split("# Your reply")[0] for prompt in server.prompts}) == 1
    assert (outcome.reason, outcome.spend.candidates, outcome.spend.cost) == ("candidates", 4, None)


def test_concurrent_prompts_on_one_parent_differ(run, serve):
    server = serve(lambda request, number: Raw(200, chat(faster(request, number)).body, delay=0.2))
    run(server, concurrency=4, candidates=4)
    assert all(kernel(100).strip() in prompt for prompt in server.prompts)
    assert len(set(server.prompts)) == 4


def test_repair_is_bounded_and_its_rule_is_remembered(run, serve, store):
    fixed = "RULE: Never divide by zero.\n" + rewrite(50)
    server = serve([rewrite("1 / 0"), rewrite("2 / 0"), rewrite("3 / 0"), rewrite("4 / 0"), fixed, rewrite(40)])
    run(server, candidates=6)
    assert kinds(store)[:3] == ["patch", "repair", "repair"] and kinds(store)[3] != "repair"
    assert "ZeroDivisionError" in server.prompts[1] and "return 1 / 0" in server.prompts[1]
    assert "- Never divide by zero." in server.prompts[5]
    assert "4 kernels failed with runtime_error: ZeroDivisionError" in server.prompts[5]


def test_a_plateau_brings_rewrites_and_ends_only_a_default_budget(run, serve, store, events):
    server = serve(slower)
    outcome = run(server)
    assert (outcome.reason, outcome.spend.candidates) == ("plateau", 12)
    assert any("Default budget: 24 candidates, 1800 s" in event.text for event in events)
    assert kinds(store)[:5] == ["patch"] * 4 + ["rewrite"]
    assert "slow idea 0 -> 200 µs (+100% time)" in server.prompts[1]
    assert run(server, candidates=15).spend.candidates == 15


def test_close_rivals_are_explored_and_crossed(run, serve, store):
    server = serve(slower)
    run(server, steering=Steering(starts={"a": source(100), "b": source(104), "far": source(900)}), candidates=8)
    a, b, far = (c.id for c in store.candidates.of_board(store.runs.get(1).board)[:3])
    calls = store.calls.of_run(1)
    assert {call.parents for call in calls} == {(a,), (b,), (a, b)}
    [crossed] = [c for c in store.candidates.of_board(store.runs.get(1).board) if c.origin == "crossover"]
    assert crossed.parents == (a, b) and far not in crossed.parents


def test_it_stops_near_the_floor(run, serve):
    outcome = run(serve([rewrite(1.02)]), candidates=9)
    assert (outcome.reason, outcome.spend.candidates) == ("floor", 1)


def test_a_repeat_costs_no_evaluation(run, serve, store, evaluator):
    run(serve([rewrite(200)]), candidates=3)
    assert [call.outcome for call in store.calls.of_run(1)] == ["applied", "repeat", "repeat"]
    assert len(evaluator.evaluated) == 2


def test_a_kernel_that_fails_its_second_run_is_no_parent_for_a_patch(run, serve, store, evaluator):
    duel = evaluator.duel
    flaky = Duel(verdict=Verdict(status="wrong", message="a race"), won=False)
    evaluator.duel = lambda challenger, best: flaky if challenger == source(10) else duel(challenger, best)
    outcome = run(serve([rewrite(10), rewrite(60)]), candidates=2)
    assert kinds(store) == ["patch", "repair"]
    assert store.candidates.get(outcome.best).score_us == pytest.approx(60)


@pytest.mark.parametrize(("limit", "amount"), [("tokens", 60_000), ("cost", 0.2)])
def test_a_budget_holds_with_calls_in_flight_at_their_worst_case(run, serve, limit, amount):
    def greedy(request, number):
        usage = (len(request["messages"][0]["content"].encode()), request["max_tokens"])
        return Raw(200, chat(faster(request, number), usage=usage).body, delay=0.05)

    model = {"price": Price(input=1, output=10), "max_output_tokens": 5000}
    outcome = run(serve(greedy), model=model, concurrency=16, **{limit: amount})
    assert outcome.reason == limit
    assert 0.7 * amount < getattr(outcome.spend, limit) <= amount


def test_what_a_call_did_not_use_is_released(run, serve):
    outcome = run(serve(faster), concurrency=4, tokens=50_000, candidates=10)
    assert (outcome.reason, outcome.spend.tokens) == ("candidates", 1500)


def test_a_cost_limit_needs_a_price(run, serve, evaluator):
    with pytest.raises(UsageError, match="--max-cost needs --price"):
        run(serve(faster), cost=1)
    assert evaluator.opened == 0


def test_no_reply_is_bought_that_the_machine_would_refuse_to_run(run, serve, evaluator):
    server, evaluator.may_run = serve(faster), lambda source: False
    with pytest.raises(UsageError, match="--no-sandbox"):
        run(server, candidates=1)
    assert not server.requests


def test_resume_carries_the_spend_and_the_steering_past_failed_proposals(run, serve, store):
    server = serve(lambda request, number: "no code" if number < 3 else faster(request, number))
    steering = Steering(starts={"start": source(100)}, advice="Mind the cache.")
    first = run(server, model={"price": Price(input=1, output=1)}, steering=steering, candidates=3)
    assert "passing kernel: 0 of 3" in first.message
    assert run(server, resume=True, steering=Steering()).spend.candidates == len(server.requests) == 3
    outcome = run(server, resume=True, steering=Steering(), candidates=5)
    assert (outcome.run, len(server.requests), outcome.spend.cost) == (1, 5, pytest.approx(750e-6))
    assert "Mind the cache." in server.prompts[-1]
    with pytest.raises(UsageError, match="resume it with --model"):
        run(None, resume=True)


def test_with_nothing_to_start_from_the_model_writes_the_first_kernel(run, serve, store):
    server = serve([rewrite(50)])
    assert store.candidates.get(run(server, steering=Steering(), candidates=1).best).parents == ()
    assert "floor µs" in server.prompts[0]


def test_with_no_model_the_starts_are_tuned_once(run, store, evaluator, events):
    steering = Steering(starts={"start": source("100 + 20 * abs(k['rows'] - 2 * n)", KNOBS)})
    outcome = run(None, steering=steering)
    assert sum("No model" in event.text for event in events) == 1
    assert [c.origin for c in store.candidates.lineage(outcome.best)] == ["user", "tuned"]
    assert (outcome.reason, store.candidates.get(outcome.best).score_us) == ("tuned", pytest.approx(100))
    assert run(None, steering=steering).best == outcome.best
    assert (len(evaluator.swept), len(evaluator.evaluated)) == (1, 2)


def test_with_no_model_and_no_start_there_is_no_result(run):
    outcome = run(None, steering=Steering())
    assert outcome.best is None and "no kernel to start from" in outcome.message


def test_winners_of_different_shapes_are_composed(run, store):
    starts = {"small": source("10 * n**3"), "large": source("90 / n**2"), "neither": source(95)}
    best = store.candidates.get(run(None, steering=Steering(starts=starts)).best)
    assert best.origin == "composed"
    assert [store.candidates.get(id).idea for id in best.parents] == ["small", "large"]


def test_starter_only_shows_nothing_else_from_the_board(run, serve, store):
    evaluator = ScriptedEvaluator(hardware=HOPPER, name="nvfp4-gemv", venue=Venue(name="gpumode", leaderboard="x"))
    earlier = [rewrite("1 / 0", idea="SECRET"), "RULE: SECRET\n" + rewrite(5, "# SECRET", idea="SECRET")]
    run(serve(earlier), evaluator=evaluator, steering=Steering(), candidates=2)
    server = serve(slower)
    outcome = run(server, evaluator=evaluator, steering=Steering(starter_only=True), candidates=6)
    kernels = shipped("nvfp4-gemv", "cuda")
    starter = kernels.pop("starter_gpu")
    assert starter.files["kernel.py"].strip() in server.prompts[0]
    assert "Hopper:" in server.prompts[0] and '"stream"' in server.prompts[0]
    for prompt in server.prompts:
        assert "SECRET" not in prompt and "5.00" not in prompt
        assert not any(name in prompt or other.files["kernel.py"][:200] in prompt for name, other in kernels.items())
    assert store.candidates.get(outcome.best).source == starter.hash


def test_prompts_keep_to_their_size_and_languages(run, serve):
    flood = rewrite("fail()", "def fail():\n    raise ValueError('x' * 500_000)\n")
    server, evaluator = serve([flood]), ScriptedEvaluator(hardware=HOPPER)
    run(server, evaluator=evaluator, steering=Steering(starts={"s": source(9)}, languages=["triton"]), candidates=2)
    assert max(map(len, server.prompts)) < SIZE
    assert "Write in Triton." in server.prompts[0] and "warpkit.cuda" not in server.prompts[0]
    with pytest.raises(UsageError, match="cuda is not timed on Test CPU"):
        run(server, steering=Steering(languages=["cuda"]))


def test_a_search_from_the_starter_ends_with_the_holder_of_the_title_not_a_lucky_score(run, serve, store, evaluator):
    duel = evaluator.duel
    evaluator.duel = lambda challenger, best: duel(challenger, best).model_copy(update={"won": best is None})
    steering = Steering(starts={"/home/ada/secret/mine.py": source(100)}, starter_only=True)
    outcome = run(server := serve(faster), steering=steering, candidates=2)
    best = store.duels.best(evaluator.setup.board)
    assert (outcome.best, best.idea) == (best.id, "mine.py")
    assert not any("secret" in prompt for prompt in server.prompts)


def test_a_run_that_another_process_is_driving_cannot_be_resumed(run, serve, store):
    run(server := serve(faster), candidates=1)
    first = store.runs.get(1)
    store.runs.resume(1, first.settings | {"pid": os.getppid()}, first.budget)
    with pytest.raises(UsageError, match="run 1 is still going"):
        run(server, candidates=2, resume=True)
    assert (len(server.requests), store.runs.get(1).running) == (1, True)


@pytest.mark.parametrize(
    ("message", "line"),
    [
        ("at n=1: 1 is not 2\nThe first row is wrong.", "at n=1: 1 is not 2"),
        ("at n=1:\nkernel.py:3: in f\n    raise KeyError(1)\nKeyError: 1\nA hint.", "KeyError: 1"),
        ("importing it:\nkernel.py:9: error: no x\n    x = 1;\n    ^", "kernel.py:9: error: no x"),
        ("at n=1:\nIt crashed.", "It crashed."),
    ],
)
def test_a_failure_in_one_line_names_its_cause(message, line):
    assert gist(message) == line
