"""Stop a search in another process at random moments, and check that resuming loses and repeats nothing."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from scripted import Raw, ScriptedEvaluator, chat, rewrite, source

from warpwright.agent.search import search
from warpwright.agent.settings import Budget, ModelSettings, Settings, Steering
from warpwright.db import Store

STOPS = 20
CANDIDATES = 400


def resume(folder, url, notify):
    settings = Settings(
        model=ModelSettings(name="scripted", base_url=url),
        budget=Budget(candidates=CANDIDATES),
        steering=Steering(starts={"start": source(10_000)}),
        concurrency=4,
        resume=True,
    )
    with Store(folder / "store.db") as store:
        evaluator = ScriptedEvaluator(0.01, log=folder / "evaluated")
        return search(store, evaluator.open, "toy", None, None, settings, notify)


def stopped_runs(folder, url, number):
    """Fork each run from here, so that the SDK is imported once. After each, wait for the test to look."""
    import openai.resources.chat  # noqa: F401

    def awaited(event):
        """Every third run gets as far as a reply's verdict, however busy the machine is."""
        return turn % 3 or "another way" in event.text

    def child():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            resume(folder, url, lambda event: awaited(event) and running.set())
        except KeyboardInterrupt:
            sys.exit(130)

    moments, context = random.Random(number), multiprocessing.get_context("fork")
    turn = 0
    while sys.stdin.readline():
        turn += 1
        running = context.Event()
        process = context.Process(target=child)
        process.start()
        assert running.wait(60)
        time.sleep(moments.uniform(0, 0.2))
        os.kill(process.pid, number)
        process.join(20)
        process.kill()
        print(process.exitcode, flush=True)


def committed(store):
    replies = store.db.query("select call, reply from transcripts where reply is not null")
    verdicts = store.db.query("select source, id from evaluations where not in_duel")
    return dict(replies), dict(verdicts)


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)], ids=["kill", "ctrl-c"])
def test_nothing_committed_is_lost_or_bought_again(tmp_path, serve, store, number, exit_code):
    def script(request, count):
        time_us = "1 / 0" if count % 5 == 0 else f"(9000 - {count}) * (1 + (k['a'] != n))"
        text = "no code" if count % 7 == 0 else rewrite(time_us, f"KNOBS = {{'a': [1, 2]}}\nTUNED = {{}}  # {count}")
        return Raw(200, chat(text).body, delay=0.03)

    server, log = serve(script), tmp_path / "evaluated"
    log.touch()
    command = [sys.executable, __file__, tmp_path, server.url, str(int(number))]
    replies, verdicts, seen = {}, {}, 0

    def look():
        nonlocal replies, verdicts, seen
        evaluated = log.read_text().split()
        assert not verdicts.keys() & set(evaluated[seen:])
        now = committed(store)
        assert replies.items() <= now[0].items() and verdicts.items() <= now[1].items()
        (replies, verdicts), seen = now, len(evaluated)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as runs:
        for _ in range(STOPS):
            print(file=runs.stdin, flush=True)
            assert int(runs.stdout.readline()) == exit_code
            look()
    assert replies
    outcome = resume(tmp_path, server.url, lambda event: None)
    look()
    [run] = store.runs.all()
    calls = [call for call in store.calls.of_run(run.id) if call.outcome != "refused"]
    lost = [call for call in calls if call.outcome == "lost"]
    assert lost and {call.outcome for call in calls} <= {"applied", "unusable", "lost"}
    assert len(replies) <= len(server.requests) <= len(calls) == outcome.spend.candidates == CANDIDATES
    assert outcome.spend.tokens == 150 * len(replies) + sum(call.reserved_tokens for call in lost)
    candidates = store.candidates.of_board(run.board)
    assert {c.call for c in candidates} - {None} == {call.id for call in calls if call.outcome == "applied"}
    assert all(c.status for c in candidates) and len({c.source for c in candidates}) == len(candidates)
    assert store.candidates.get(outcome.best).score_us == min(c.score_us for c in candidates if c.score_us)


if __name__ == "__main__":
    stopped_runs(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
