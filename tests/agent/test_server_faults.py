"""Whole searches against a loopback server that misbehaves."""

import socket
import threading
import time
from types import SimpleNamespace

import pytest
from scripted import Raw, chat, kernel, refusal, rewrite, source

from warpwright.agent.settings import Price, Steering
from warpwright.errors import MachineError, UsageError

GOOD = rewrite(50)
KEY = "sk-test-0123456789abcdef"


def score(store, outcome):
    return store.candidates.get(outcome.best).score_us


def outcomes(store, run=1):
    return [call.outcome for call in store.calls.of_run(run)]


@pytest.mark.parametrize("field", ["temperature", "top_p", "max_tokens", "max_completion_tokens", None])
def test_a_server_that_refuses_a_field_or_any_null(run, serve, store, field):
    def script(request, number):
        if field in request or None in request.values():
            return refusal(400, f"Unsupported parameter: '{field}'. Use 'max_completion_tokens' instead.", param=field)
        return rewrite(50 - number)

    server = serve(script)
    assert run(server, candidates=2).spend.tokens == 300
    assert outcomes(store) == ["applied", "applied"]
    assert len(server.requests) == 2 + (field == "max_tokens")
    assert all(request.get("max_tokens", request.get("max_completion_tokens")) for request in server.requests)


def test_an_output_cap_above_the_models_is_lowered(run, serve, store):
    too_large = refusal(400, "max_tokens is too large: this model supports at most 16384 completion tokens")
    server = serve(lambda request, _: too_large if request["max_tokens"] > 16384 else GOOD)
    assert score(store, run(server, candidates=1)) == pytest.approx(50)


def test_a_prompt_that_is_too_long_is_shortened_and_not_counted(run, serve, store):
    server = serve([refusal(400, "the request exceeds the available context size"), GOOD])
    outcome = run(server, candidates=1)
    assert len(server.prompts[1]) < len(server.prompts[0])
    assert "Add one." in server.prompts[1] and kernel(100).strip() in server.prompts[1]
    assert (outcomes(store), outcome.spend.tokens) == (["refused", "applied"], 150)


def test_a_context_that_fits_no_prompt_stops_the_run(run, serve):
    server = serve([refusal(400, "too many", code="context_length_exceeded")])
    with pytest.raises(UsageError, match="context is too small"):
        run(server, candidates=5)
    assert len(server.requests) <= 4


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (refusal(401, f"Incorrect API key provided: {KEY}"), UsageError, "refused the key"),
        (refusal(429, "No more.", code="insufficient_quota"), MachineError, "no quota left"),
        (refusal(402, "Add credits."), MachineError, "no quota left"),
        (refusal(404, "The model does not exist."), UsageError, "does not exist"),
    ],
)
def test_a_final_refusal_stops_at_once_and_says_why(run, serve, store, monkeypatch, answer, error, words):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server = serve([GOOD, answer])
    with pytest.raises(error, match=words) as raised:
        run(server, candidates=5)
    assert len(server.requests) == 2 and KEY not in str(raised.value)
    assert outcomes(store) == ["applied", "refused"]
    assert words in store.runs.get(1).ending


def test_the_key_goes_to_the_server_and_nowhere_else(run, serve, store, evaluator, events, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server = serve([rewrite(50, f"# {KEY}", idea=KEY), refusal(500, KEY), rewrite(40)])
    run(server, candidates=2)
    assert set(server.keys) == {f"Bearer {KEY}"}
    assert KEY not in repr((events, evaluator.evaluated, server.requests))
    assert not any(KEY.encode() in path.read_bytes() for path in store.path.parent.iterdir())


def test_retry_after_is_honoured(run, serve, store):
    times = []

    def script(request, number):
        times.append(time.monotonic())
        return GOOD if number else refusal(429, "Slow down.", {"Retry-After": "0.3"})

    assert run(serve(script), candidates=1).spend.tokens == 150
    assert times[1] - times[0] >= 0.3


@pytest.mark.parametrize("status", [500, 502, 503])
def test_server_errors_are_retried_for_nothing(run, serve, store, status):
    outcome = run(serve([Raw(status, "<html>Bad gateway</html>")] * 3 + [GOOD]), candidates=1)
    assert (outcomes(store), outcome.spend.tokens) == (["applied"], 150)


def test_a_server_that_never_works_is_given_up(run, serve):
    with pytest.raises(MachineError, match=r"has been failing .*HTTP 500"):
        run(serve([refusal(500, "Broken.")]), candidates=1)


@pytest.mark.parametrize(
    "answer", [Raw(200, {}, delay=30), Raw(None), Raw(200, "<html>"), Raw(200, {"error": {"message": "upstream"}})]
)
def test_a_call_without_a_reply_costs_its_worst_case_but_no_candidate(run, serve, store, answer):
    outcome = run(serve([answer, GOOD]), model={"timeout": 0.3}, candidates=1)
    assert outcomes(store) == ["lost", "applied"]
    assert outcome.spend.tokens == store.calls.of_run(1)[0].reserved_tokens + 150


def test_the_time_budget_does_not_wait_for_a_silent_server(run, serve, store):
    outcome = run(serve([Raw(200, {}, delay=600)]), seconds=0.5)
    assert (outcome.reason, outcomes(store), outcome.spend.candidates) == ("time", ["lost"], 1)


def test_an_unreachable_server_gives_one_line_and_loses_nothing(run, store):
    with socket.socket() as bound:  # ours, and not listening
        bound.bind(("127.0.0.1", 0))
        url = f"http://user:hunter2secret@127.0.0.1:{bound.getsockname()[1]}/v1"
        with pytest.raises(MachineError, match=r"^cannot reach the model server at http://127\.0\.0\.1:\d+/v1: .*$"):
            run(SimpleNamespace(url=url), candidates=3)
    assert outcomes(store) == ["refused"]
    assert store.duels.best(store.runs.get(1).board).score_us == pytest.approx(100)
    assert not any(b"hunter2" in path.read_bytes() for path in store.path.parent.iterdir())


def test_an_outage_is_waited_out(run, serve, store, evaluator, events):
    first, evaluate = serve([GOOD]), evaluator.evaluate

    def go_down_after_the_first_reply(candidate, best):
        if len(first.requests) == 1 and not first.closing.is_set():
            first.close()
            threading.Timer(0.8, serve, ([rewrite(40)], first.server_port)).start()
        return evaluate(candidate, best)

    evaluator.evaluate = go_down_after_the_first_reply
    assert score(store, run(first, candidates=2)) == pytest.approx(40)
    assert sum("waiting for it" in event.text for event in events) == 1


def edit(search, replacement):
    return f"<<<<<<< SEARCH\n{search}\n=======\n{replacement}\n>>>>>>> REPLACE\n"


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (chat(None), "empty"),
        (chat(""), "empty"),
        (chat("<think>" + GOOD), "still reasoning"),
        (chat(GOOD, "length"), "cut off"),
        (chat(None, "length", reasoning_content=GOOD), "cut off"),
        (chat("Use tensor cores \ud83d"), "no code block"),
        (chat(edit("return 7", "return 5")), "not in the source"),
        (chat(edit("def ", "def  ")), "occurs 2 times"),
        (chat(edit("    return 100", "    return 100")), "changes nothing"),
    ],
)
def test_an_unusable_reply_is_paid_for_fed_back_and_never_evaluated(run, serve, store, evaluator, answer, reason):
    server = serve([answer, GOOD])
    assert run(server, candidates=2).spend.tokens == 300
    assert outcomes(store) == ["unusable", "applied"]
    assert evaluator.evaluated == [source(100), source(50)]
    assert reason in server.prompts[1]


@pytest.mark.parametrize(
    "answer",
    [
        chat(None, reasoning_content=GOOD),
        chat("", reasoning=GOOD),
        chat(GOOD, reasoning=rewrite(70)),
        chat([{"type": "text", "text": GOOD}]),
        chat(rewrite(70) + "No, better:\n" + GOOD),
        chat(edit("    return 100  ", "    return 50").replace("\n", "\r\n")),
    ],
)
def test_an_odd_reply_is_still_used(run, serve, store, answer):
    assert score(store, run(serve([answer]), candidates=1)) == pytest.approx(50)


def test_a_reply_without_usage_counts_at_its_worst_case(run, serve, store):
    outcome = run(serve([chat(GOOD, usage=None)]), model={"price": Price(input=1, output=2)}, candidates=1)
    [call] = store.calls.of_run(1)
    assert call.usage.input_tokens is None
    assert (outcome.spend.tokens, outcome.spend.cost) == (call.reserved_tokens, call.reserved_cost)


def response(text, status="completed", output_tokens=50):
    output = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": rewrite(70)}]},
        {"type": "message", "content": [{"type": "output_text", "text": text}]},
    ]
    return Raw(200, {"status": status, "output": output, "usage": {"input_tokens": 9, "output_tokens": output_tokens}})


def test_the_responses_api_with_effort_and_both_signs_of_truncation(run, serve, store):
    server = serve([response(GOOD, "incomplete"), response(GOOD, output_tokens=500), response(GOOD)])
    outcome = run(server, model={"responses": True, "effort": "high", "max_output_tokens": 500}, candidates=3)
    assert outcomes(store) == ["unusable", "unusable", "applied"]
    assert score(store, outcome) == pytest.approx(50)
    assert server.requests[0]["reasoning"] == {"effort": "high"} and server.requests[0]["max_output_tokens"] == 500


def test_effort_is_sent_only_when_asked_for(run, serve):
    server = serve([GOOD])
    run(server, candidates=1)
    run(server, model={"effort": "low"}, candidates=1, steering=Steering())
    assert [request.get("reasoning_effort", "absent") for request in server.requests] == ["absent", "low"]


@pytest.mark.parametrize(("url", "words"), [(None, "set OPENAI_API_KEY"), ("localhost:80", "base URL")])
def test_bad_settings_are_refused_before_anything_starts(run, evaluator, url, words):
    with pytest.raises(UsageError, match=words):
        run(SimpleNamespace(url=url))
    assert evaluator.opened == 0
