import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from drill import until
from pydantic_core import to_json
from scripted import HOPPER, Server, rewrite, source
from simulated_judge import Judge

from warpwright.agent.bench import Bench
from warpwright.agent.search import search
from warpwright.agent.settings import Budget, ModelSettings, Settings, Steering
from warpwright.db import Store
from warpwright.errors import MachineError
from warpwright.evaluator import pool as pooling
from warpwright.evaluator.client import Job
from warpwright.evaluator.link import LostError
from warpwright.evaluator.pool import Pool, Seat


class Device:
    """A seat whose links end in this process. `before` sees each request, and may raise or give the reply."""

    remote = False

    def __init__(self, seconds=0.0, name=HOPPER.name):
        self.seconds, self.name = seconds, name
        self.requests, self.starts = [], 0
        self.before = lambda verb: None

    def connect(self):
        self.starts += 1
        self.judge = Judge(self.seconds, self.name)
        return self

    def exchange(self, verb, arguments):
        self.requests.append(verb)
        if reply := self.before(verb):
            return reply
        reply = {"result": self.judge.act(verb, json.loads(to_json(arguments)))} | self.judge.status()
        return json.loads(to_json(reply))

    def close(self, seconds=None):
        pass


def lose(verb):
    raise LostError("it went away")


def on(wanted, act):
    return lambda verb: act(verb) if verb == wanted else None


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(pooling, "FIRST_PAUSE_SECONDS", 0.005)
    monkeypatch.setattr(pooling, "LOOK_SECONDS", 0.01)
    pools = []

    def start(devices):
        pools.append(Pool(Job("toy"), lambda: {f"GPU {n}": Seat(d.connect) for n, d in enumerate(devices)}))
        until(lambda: len(pools[-1]._workers) == len(devices))
        return pools[-1]

    yield start
    for pool in pools:
        pool.close()


def test_devices_work_side_by_side_and_their_time_adds_up(start):
    devices, together = [Device(0.01) for _ in range(4)], threading.Barrier(4)
    pool = start(devices)
    for device in devices:
        device.before = lambda verb: together.wait(60) and None
    with ThreadPoolExecutor(4) as threads:
        assert [v.score_us for v in threads.map(pool.evaluate, map(source, [1, 2, 4, 8]))] == pytest.approx(
            [1, 2, 4, 8]
        )
    assert [device.requests.count("evaluate") for device in devices] == [1] * 4
    assert pool.device_seconds == pytest.approx(0.04)


def test_a_source_stays_with_the_device_that_built_it(start):
    devices, holding = [Device(), Device()], threading.Event()
    pool = start(devices)
    first, second = (worker.client._link for worker in pool._workers)
    first.before = lambda verb: holding.wait(60) and None
    with ThreadPoolExecutor() as threads:
        threads.submit(pool.evaluate, source(9))
        until(lambda: "evaluate" in first.requests)
        pool.evaluate(source(5))
        holding.set()
    pool.sweep(source(5), [{}])
    assert pool.duel(source(5), source(9)).won
    assert second.requests[-3:] == ["evaluate", "sweep", "duel"]


def test_a_lost_device_is_started_again_and_its_time_still_counts(start):
    pool = start([device := Device(0.01)])
    pool.evaluate(source(1))
    device.before = lambda verb: device.starts == 1 and lose(verb)
    assert pool.evaluate(source(2)).status == "ok"
    assert (device.starts, pool.device_seconds) == (2, pytest.approx(0.02))


@pytest.mark.parametrize(
    "reply",
    [
        {"error": "another process is using the GPU", "exit_code": 3},
        {"result": {"status": "runtime_error", "message": "the process died of signal 15 (Terminated), timing"}},
    ],
)
def test_a_fault_of_one_device_is_not_the_candidates(start, reply):
    pool = start([Device(), Device()])
    pool._workers[0].client._link.before = on("evaluate", lambda verb: reply)
    assert pool.evaluate(source(1)).status == "ok"


def test_a_candidate_that_is_killed_everywhere_keeps_its_verdict(start):
    pool = start([device := Device()])
    device.before = lambda verb: {"result": {"status": "runtime_error", "message": "the process died of signal 9 (x)"}}
    assert pool.evaluate(source(1)).status == "runtime_error"
    assert device.requests.count("evaluate") == 2


def test_losses_without_end_are_an_error_and_never_a_verdict(start):
    pool = start([device := Device()])
    device.before = on("evaluate", lose)
    with pytest.raises(MachineError, match="5 evaluators were lost over one candidate"):
        pool.evaluate(source(1))


def test_waiting_for_a_machine_ends_with_patience_or_with_the_pool(start, monkeypatch):
    pool = start([device := Device()])
    device.before = lose
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(pool.evaluate, source(1))
        until(lambda: device.starts > 2)
        monkeypatch.setattr(pooling, "PATIENCE_SECONDS", 0.05)
        with pytest.raises(MachineError, match=r"no evaluator has run for 0\.05 s: it went away"):
            pool.evaluate(source(2))
        pool.close()
        with pytest.raises(MachineError, match="has stopped"):
            waiting.result()


def test_a_new_device_joins_and_an_unlike_one_is_left_out(start, capsys):
    pool = start(devices := [Device()])
    devices += [unlike := Device(name="Other GPU"), Device()]
    until(lambda: pool.devices == 2 and "GPU 1" in pool._errors)
    assert "Leaving out GPU 1: its times cannot be ranked with the others': its device is Other GPU" in (
        capsys.readouterr().err
    )
    assert unlike.requests == ["open"]


def test_duels_run_side_by_side_and_only_the_fastest_keeps_the_title(start, tmp_path):
    devices, together = [Device() for _ in range(3)], threading.Barrier(3)
    with Store(tmp_path / "s.db") as store:
        bench = Bench(store, start(devices))
        bench.evaluate(bench.add(source(100), "user"))
        met = []

        def meet(verb):
            if not met:  # three evaluations, so that each has a device, and then three duels
                together.wait(60)
                met.extend([verb] * (verb == "duel"))

        for device in devices:
            device.before = meet
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(bench.evaluate, [bench.add(source(us), "user") for us in (80, 20, 50)]))
        assert met and bench.best().score_us == pytest.approx(20)
        assert store.duels.contender(bench.board) is None


@pytest.mark.parametrize("seed", range(3))
def test_under_random_losses_each_reply_has_one_verdict(start, tmp_path, seed):
    draw, devices, in_flight = random.Random(seed), [Device(0.002) for _ in range(6)], []
    pool = start(devices)
    for device in devices:
        device.before = lambda verb: draw.random() < 0.02 and lose(verb)
    model = Server(lambda request, number: time.sleep(0.3 * (number < 24)) or rewrite(1000 * 0.97**number))
    settings = Settings(
        model=ModelSettings(name="scripted", base_url=model.url),
        budget=Budget(candidates=100),
        steering=Steering(starts={"start": source(2000)}),
    )
    with Store(tmp_path / "s.db") as store:
        outcome = search(store, lambda *_: pool, "toy", None, None, settings, lambda e: in_flight.append(e.busy))
        model.close()
        assert [c.status for c in store.candidates.of_board(pool.setup.board)] == ["ok"] * 101
        assert store.db.value("select count(*) from evaluations where not in_duel") == 101
        assert store.candidates.get(outcome.best).score_us == pytest.approx(1000 * 0.97**99)
    assert outcome.devices == 6 and max(in_flight) > 4
