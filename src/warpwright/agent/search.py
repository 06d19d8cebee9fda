"""The search: keep proposals in flight until a budget, the floor or a plateau ends it."""

import math
import os
import time
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

import psutil

from warpwright.agent.bench import Bench
from warpwright.agent.lab import Lab, Open, recording_the_end, run_settings
from warpwright.agent.ledger import ABANDONED, Ledger, most_tokens
from warpwright.agent.session import Session
from warpwright.agent.settings import Budget, Event, Notify, Outcome, Price, Reason, Settings, Steering
from warpwright.db import Call, Run, Store, Usage
from warpwright.errors import UsageError
from warpwright.records import ENTRY, Source

if TYPE_CHECKING:
    from warpwright.agent.model import Model

DEFAULT_BUDGET = Budget(candidates=24, seconds=1800)
TUNING_BUDGET = Budget(seconds=300)  # the default with no model
PER_DEVICE = 4  # proposals in flight, by default
PLATEAU = 12  # replies without a gain that end a search on the default budget
OUTAGE_SECONDS = 6 * 3600.0  # how long a run with no time limit waits for the server


def search(
    store: Store,
    open_evaluator: Open,
    problem: str,
    target: str | None,
    data: str | None,
    settings: Settings,
    notify: Notify,
) -> Outcome:
    model = None
    if settings.model:
        from warpwright.agent.model import Model  # the SDK takes seconds to import

        model = Model(settings.model)
    if not settings.resume:
        _require_price(settings, settings.budget, settings.price)
    if not model:
        notify(Event(kind="note", text="No model is configured (--model), so only the starting kernels are tuned."))
    with open_evaluator(problem, target, data) as evaluator:
        if model and not evaluator.may_run(Source(files={ENTRY: ""})):  # before any reply is paid for
            raise UsageError("this machine cannot confine a model's code; pass --no-sandbox to run it with your rights")
        bench = Bench(store, evaluator)
        run = _open_run(bench, settings, notify)
        price = run.settings["price"] and Price.model_validate(run.settings["price"])
        session = Session(store, run, notify, price)
        with recording_the_end(session):
            loop = Loop(Lab(session, bench), model, settings.concurrency, run.settings["default_budget"])
            try:
                reason = loop.run()
            finally:
                loop.abandon()
            return session.outcome(reason, loop.explain(reason))


class Loop:
    def __init__(self, lab: Lab, model: "Model | None", concurrency: int | None, default_budget: bool) -> None:
        self.lab, self.session, self.ledger, self.model = lab, lab.session, lab.session.ledger, model
        self._concurrency = concurrency
        self._plateau = PLATEAU if default_budget else math.inf
        self._sent: dict[str, bool] = {}  # the calls in flight, and whether each one's request is out
        self._latencies: deque[float] = deque(maxlen=8)
        self._worst_case = 0
        if model:
            model.note, model.patience = self.session.note, self.ledger.budget.seconds or OUTAGE_SECONDS

    @property
    def _width(self) -> int:
        """A small budget is spent a few replies at a time, so that later prompts can build on earlier ones."""
        most, budget = PER_DEVICE * self.lab.bench.evaluator.devices, self.ledger.budget.candidates
        return self._concurrency or max(1, min(most, budget // 4 if budget else most))

    def run(self) -> Reason:
        lab, ledger = self.lab, self.ledger
        lab.catch_up()
        while ledger.seconds_left > 0:
            reason = None
            while lab.jobs.running["proposal"] < self._width and not (reason := self._reason_to_stop()):
                if reason := self._propose():
                    break
            if self.model or reason != "candidates":
                lab.polish(ledger.deadline - min(20.0, (ledger.budget.seconds or 0) / 4))
            if reason and not lab.jobs:
                return reason
            lab.wait(ledger.seconds_left)
        return "time"

    def _reason_to_stop(self) -> Reason | None:
        with self.session.lock:
            if not self.model:
                return "tuned" if self.lab.polished < (self.ledger.budget.candidates or math.inf) else "candidates"
            if not self.ledger.has_room():
                return "candidates"
            if self.session.near_floor():
                return "floor"
            if self.session.tree.stale >= self._plateau:
                return "plateau"
            # A reply that cannot arrive in time would be paid for and never seen.
            return "time" if self.ledger.seconds_left < min(self._latencies, default=0.0) else None

    def _propose(self) -> Reason | None:
        """Reserve the next call's worst case and start it, or name the budget that cannot cover it."""
        assert self.model
        settings, price = self.model.settings, self.ledger.price
        with self.session.lock:
            proposal, prompt = self.session.draft()
            tokens_in = most_tokens(prompt)
            self._worst_case = tokens_in + settings.max_output_tokens
            cap = self.ledger.allow(tokens_in, settings.max_output_tokens)
            if isinstance(cap, str):
                return cap
            cost = price.cost(tokens_in, cap) if price else None
            call = self.session.reserve(proposal, prompt, settings.name, tokens_in + cap, cost)
        self._sent[call.id] = False
        self.lab.jobs.start("proposal", partial(self._buy, call, prompt, cap))
        return None

    def _buy(self, call: Call, prompt: str, cap: int) -> None:
        """Get a reply, commit it before anything else, and have it judged."""
        from warpwright.agent.model import NoReplyError, PromptTooLongError

        assert self.model
        session, calls, started = self.session, self.session.store.calls, time.monotonic()
        try:
            reply = self.model.complete(prompt, cap, partial(self._sent.__setitem__, call.id))
        except NoReplyError as error:
            calls.settle(call.id, "lost", str(error))
            session.note(f"Call {call.id} was lost ({error}), and counts at its worst case.")
        except PromptTooLongError as error:
            calls.settle(call.id, "refused", str(error))
            session.refused_size = min(session.refused_size, 0.9 * len(prompt))
            session.note(f"The prompt was too long for the model ({error}); shortening it.")
        else:
            cost, price = reply.cost, self.ledger.price
            if cost is None and price and reply.input_tokens is not None and reply.output_tokens is not None:
                cost = price.cost(reply.input_tokens, reply.output_tokens)
            usage = Usage(reply.input_tokens, reply.output_tokens, reply.cached_tokens, reply.reasoning_tokens, cost)
            calls.reply(call.id, reply.text, "length" if reply.truncated else "stop", usage)
            self._latencies.append(time.monotonic() - started)
        del self._sent[call.id]
        if (call := session.ended(call.id)).outcome == "replied":
            self.lab.tell(call)

    def abandon(self) -> None:
        """Give up the calls in flight. Those that were only waiting to be sent cost nothing."""
        if self.model:
            self.model.close()
        for id in _abandon(self.session.store, self.session.run, dict(self._sent)):
            self.session.ended(id)

    def explain(self, reason: Reason) -> str:
        budget, spend = self.ledger.budget, self.ledger.spend()
        worst = f"the next call's worst case ({self._worst_case:,} tokens; see --max-output-tokens)"
        why = {
            "candidates": f"the budget of {Budget(candidates=budget.candidates).describe()} is spent",
            "time": f"the budget of {budget.seconds or 0:g} s is spent",
            "tokens": f"what is left of {budget.tokens or 0:,} tokens cannot cover {worst}",
            "cost": f"what is left of ${budget.cost or 0:g} cannot cover {worst}",
            "floor": "the best kernel is within 3% of the measured floor",
            "plateau": f"{PLATEAU} replies in a row brought no gain; give a budget to go on",
            "tuned": "nothing is left to tune" if self.session.tree.nodes else "there is no kernel to start from",
        }[reason]
        if not self.model:
            return f"Stopped: {why}."
        written = [node for node in set(self.session.tree.nodes.values()) if node.original.call]
        passed = sum(node.passes and node.original.run == self.session.run for node in written)
        return f"Stopped: {why}. Model calls that gave a passing kernel: {passed} of {spend.candidates}."


def _abandon(store: Store, run: int, sent: dict[str, bool]) -> list[str]:
    with store.transaction():  # so that a reply which arrives meanwhile is not marked as lost
        pending = [call.id for call in store.calls.of_run(run, "pending")]
        for id in pending:
            store.calls.settle(id, "lost" if sent.get(id, True) else "refused", ABANDONED)
    return pending


def _require_price(settings: Settings, budget: Budget, price: Price | None) -> None:
    if settings.model and budget.cost and not price:
        raise UsageError(f"the price of {settings.model.name} is unknown: --max-cost needs --price IN,OUT")


def _open_run(bench: Bench, settings: Settings, notify: Notify) -> Run:
    """A new run, or with `resume` the board's last, whose budget and steering stand unless they are given again."""
    store, name = bench.store, settings.model.name if settings.model else None
    searches = [run for run in store.runs.all(bench.board) if run.settings.get("mode") == "search"]
    last = searches[-1] if settings.resume and searches else None
    steering, budget, price = settings.steering, settings.budget, settings.price
    default = budget == Budget()
    if last:
        if last.running and (pid := last.settings.get("pid")) and pid != os.getpid() and psutil.pid_exists(pid):
            raise UsageError(f"run {last.id} is still going, in process {pid}: stop it, or leave out --resume")
        # The server's address is never taken from the store: whoever wrote the file would choose where the key goes.
        if last.settings["model"] and not name:
            raise UsageError(f"run {last.id} used the model {last.settings['model']!r}: resume it with --model")
        given = steering.model_dump(exclude_defaults=True)
        steering = Steering.model_validate(last.settings["steering"] | given)
        if not last.settings["default_budget"]:
            budget, default = Budget.model_validate(last.budget | budget.model_dump(exclude_none=True)), False
        if not price and last.settings["price"] and last.settings["model"] == name:
            price = Price.model_validate(last.settings["price"])
    if default:
        budget = DEFAULT_BUDGET if name else TUNING_BUDGET
    _require_price(settings, budget, price)
    stored = run_settings(bench, "search", steering)
    stored |= {"model": name, "price": price and price.model_dump(), "default_budget": default, "pid": os.getpid()}
    if last:
        _abandon(store, last.id, {})
        run = store.runs.resume(last.id, stored, budget.model_dump())
        spend = Ledger(budget, price, run.elapsed_s, store.calls.of_run(run.id)).spend()
        text = f"Resuming run {run.id} after {spend.candidates} model calls and {spend.seconds:.0f} s."
    else:
        run = store.runs.start(bench.board, stored, budget.model_dump())
        text = f"There is no search to resume, so run {run.id} is new." if settings.resume else f"Run {run.id}."
    notify(Event(kind="note", text=f"{text} {'Default budget' if default else 'Budget'}: {budget.describe()}."))
    return run
