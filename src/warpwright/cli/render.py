"""The API's results for a person to read."""

import time
from pathlib import PurePosixPath

from warpwright.agent.gist import gist
from warpwright.api.views import Check, Detail, Export, ProblemDetail, ProblemSummary, Result, RunSummary, Shown
from warpwright.cli.output import code, say, table
from warpwright.cli.text import count, dollars, duration, micros, tokens
from warpwright.records import PASSING, VENUE_TIMER, ranking_name, shape_label


def problems(summaries: list[ProblemSummary]) -> None:
    table(["problem", "what it computes"], [(problem.name, problem.summary) for problem in summaries])


def problem(brief: ProblemDetail) -> None:
    say(f"{brief.name} (version {brief.version})", "bold")
    say(f"\n{brief.description.strip()}\n")
    say(f"Score: the {ranking_name(brief.ranking)}. Baseline: {brief.baseline}.")
    if brief.venue:
        say(f"Venue: {brief.venue.name}, leaderboard {brief.venue.leaderboard}.")
    for where, timed, tests in (
        ("a GPU", brief.benchmarks, brief.tests),
        ("the CPU", brief.cpu_benchmarks, brief.cpu_tests),
    ):
        say(f"\nTimed on {where}, where {count(len(tests), 'test shape')} are also checked:", "bold")
        for shape in timed:
            say(f"  {shape_label(shape)}")


def detail(result: Detail) -> None:
    score = f"  {micros(result.score_us)} µs" if result.score_us else ""
    style = "bold green" if result.status in PASSING else "bold red"
    say(f"{result.id}  {result.status or 'pending'}{score}{'  (best)' * result.best}", style)
    say(f"{result.problem} on {result.target}, {result.data} data")
    origin = result.origin + (f" from {' and '.join(result.parents)}" if result.parents else "")
    say(f"{origin}: {result.idea}" if result.idea else origin)
    if result.message:
        say(f"\n{result.message.rstrip()}")
    if result.shapes:
        say()
        _shapes(result)
    facts = _facts(result)
    if facts:
        say()
    for label, text in facts:
        say(f"{label:<10}{text}")
    if result.output.strip() and result.status not in PASSING:
        _section("What it printed", result.output)


def shown(result: Shown, transcript: bool) -> None:
    detail(result)
    if result.profile:
        _section("Profile", "\n".join(result.profile))
    if result.output.strip() and result.status in PASSING:
        _section("What it printed", result.output)
    if transcript:
        for message in result.prompt or []:
            _section(f"Prompt ({message.get('role')})", message.get("content", ""))
        _section("Reply", result.reply or "No model wrote this candidate.")
    for name, text in result.files.items():
        say(f"\n--- {name}", "bold")
        code(text, PurePosixPath(name).suffix.lstrip("."))


def lineage(steps: list[Result]) -> None:
    listing(steps)
    times = [step.score_us for step in steps if step.score_us]
    if len(times) > 1:
        span = f"From {micros(times[0])} to {micros(times[-1])} µs in {count(len(steps) - 1, 'step')}"
        say(f"\n{span}: {times[0] / times[-1]:.2f}x")


def listing(results: list[Result]) -> None:
    if results:
        legend = "* marks the best; gain is over the nearest timed ancestor"
        say(f"{results[0].problem} on {results[0].target} ({legend})\n")
    rows = [
        (
            result.id + "*" * result.best,
            result.status or "pending",
            micros(result.score_us),
            f"{result.gain:.2f}x" if result.gain else "",
            f"{result.floor_us / result.score_us:.0%}" if result.floor_us and result.score_us else "",
            result.origin + (f" with {' '.join(result.parents[1:])}" if result.parents[1:] else ""),
            gist(result.idea, 80) + ("" if result.status in PASSING else f" ({gist(result.message, 60)})"),
        )
        for result in results
    ]
    table(["id", "status", ">µs", ">gain", ">of floor", "origin", "idea"], rows)


def runs(summaries: list[RunSummary]) -> None:
    if not summaries:
        say("No search has run in this store.")
        return
    headings = [">run", "started", "problem", "target", ">time", ">candidates", ">calls", ">tokens", ">cost"]
    rows = [
        (
            str(run.id),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started_at)),
            run.problem,
            run.target,
            duration(run.elapsed_s),
            *(f"{number:,}" for number in (run.spend.candidates, run.spend.calls, run.spend.tokens)),
            dollars(run.spend.cost),
            run.best or "",
            micros(run.score_us),
            " ".join((run.ending or ("Running." if run.running else "Killed.")).split()),
        )
        for run in summaries
    ]
    table([*headings, "best", ">µs", "ending"], rows)


def export(result: Export) -> None:
    say(f"Wrote {result.id} to {result.path}", "bold")
    if verdict := result.verdict:
        say(f"Evaluated as written: {verdict.status}" + (f", {micros(verdict.score_us)} µs" if verdict.shapes else ""))
    for note in result.notes:
        say(note, "yellow")
    say(f"{'Use' if result.format == 'module' else 'Submit'} it with:\n  {result.command}")


def checks(findings: list[Check]) -> None:
    for check in findings:
        style = {"ok": None, "missing": "yellow", "failed": "bold red"}[check.state]
        say(f"{check.state:<9}{check.name:<11}{check.found}", style)
        if check.remedy:
            say(" " * 20 + check.remedy)


def _section(title: str, text: str) -> None:
    say(f"\n--- {title}", "bold")
    say(text.rstrip())


def _shapes(result: Detail) -> None:
    if result.timer == VENUE_TIMER:
        table(["shape", ">venue's µs"], [[shape_label(s.shape), micros(s.time_us)] for s in result.shapes])
        return

    def row(label: str, ours: float, baseline: float, floor: float, launch: float | None) -> list[str]:
        ratios = f"{baseline / ours:.2f}x", f"{floor / ours:.0%}"
        return [label, micros(ours), micros(baseline), ratios[0], micros(floor), ratios[1], micros(launch)]

    rows = [row(shape_label(s.shape), s.time_us, s.baseline_us, s.floor_us, s.launch_us) for s in result.shapes]
    if len(rows) > 1 and result.score_us and result.baseline_us and result.floor_us:
        rows.append(row(ranking_name(result.ranking), result.score_us, result.baseline_us, result.floor_us, None))
    table(["shape", ">ours µs", ">baseline µs", ">speed-up", ">floor µs", ">of floor", ">launch µs"], rows)


def _facts(result: Detail) -> list[tuple[str, str]]:
    facts = []
    if result.shapes and result.timer != VENUE_TIMER:
        calls = count(sum(shape.calls for shape in result.shapes), "timed call")
        libraries = ", ".join(f"{name} {version}" for name, version in result.libraries.items())
        facts += [
            ("Baseline", result.baseline),
            ("Verified", f"{count(result.test_shapes, 'test shape')}, and the output of each of {calls}"),
            ("Timer", f"{result.timer} ({libraries})"),
        ]
    if result.shapes or result.duel:
        facts.append(("Duel", _duel(result)))
    if result.status == "compiled":
        for binary in result.binaries:
            figures = {"registers": binary.registers, "spilled bytes": binary.spill_bytes, **binary.instructions}
            listed = ", ".join(f"{number} {name}" for name, number in figures.items() if number is not None)
            facts.append(("Binary", f"{binary.name} for {binary.arch}: {listed}"))
    if spend := result.spend:
        bought = f"{count(spend.calls, 'model call')}, {tokens(spend.tokens)}, cost {dollars(spend.cost)}"
        model = f" ({result.call.model})" if result.call and result.call.model else ""
        found = f"candidate {spend.candidates:,} of run {result.run}"
        if result.found_s and result.found_s >= 1:
            found += f", proposed within {duration(result.found_s)}"
        facts.append(("Cost", f"{found}, after {bought if spend.calls else 'no model calls'}{model}"))
    return facts


def _duel(result: Detail) -> str:
    duel = result.duel
    if duel is None:
        return "none: only a candidate that scores below the best gets a second run"
    if duel.verdict.status != "ok":
        return f"a second run in a fresh process ended as {duel.verdict.status}"
    how = "in a second submission" if result.timer == VENUE_TIMER else "in a fresh process on new seeds"
    text = f"{micros(duel.verdict.score_us)} µs {how}"
    if duel.best_us:
        outcome = "beat" if duel.won else "did not beat"
        text += f"; {outcome} {result.rival} ({micros(duel.best_us)} µs) by more than the noise of {duel.noise:.1%}"
    return text if duel.sanitizer == "skipped" else f"{text}; compute-sanitizer: {duel.sanitizer}"
