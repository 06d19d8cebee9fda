"""The commands that search: with a model's server, or through files."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from warpwright.cli import options
from warpwright.cli.options import (
    TIMEOUT,
    Data,
    Db,
    Json,
    NoSandbox,
    Problem,
    Ray,
    StoredTarget,
    Target,
    Timeout,
    where,
)
from warpwright.cli.output import report, say
from warpwright.cli.text import duration
from warpwright.errors import NoResultError, UsageError

if TYPE_CHECKING:
    from warpwright.agent.settings import Outcome, Price, Steering


class Language(StrEnum):
    cuda = "cuda"
    hip = "hip"
    triton = "triton"
    cpp = "cpp"
    torch = "torch"


Advice = Annotated[str, Option(metavar="TEXT", show_default=False, help="Words of your own for every prompt.")]
Languages = Annotated[list[Language] | None, Option("--language", help="What the model may write in. Repeatable.")]
Starts = Annotated[list[Path] | None, Option("--start", metavar="FILE", help="A kernel to start from. Repeatable.")]
StarterOnly = Annotated[bool, Option("--starter-only", help="Leave out earlier results and the fast shipped kernels.")]
Folder = Annotated[Path, Option("--dir", metavar="PATH", help="The folder of prompts and replies.")]


def _whole(metavar: str, help: str) -> Any:
    return Option(min=1, metavar=metavar, help=help)


def _time(help: str) -> Any:
    return Option(parser=options.time_limit, metavar="TIME", help=help)


def search(
    problem: Problem,
    target: Target = None,
    ray: Ray = None,
    model: Annotated[str | None, Option(metavar="M", help="Without one, the starting kernels are only tuned.")] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="Default: OPENAI_BASE_URL, else OpenAI's.")] = None,
    resume: Annotated[bool, Option("--resume", help="Carry on the last run, with what it has spent.")] = False,
    max_candidates: Annotated[int | None, _whole("N", "Stop after this many replies.")] = None,
    max_time: Annotated[float | None, _time("Stop after a time such as 90s or 8h.")] = None,
    max_tokens: Annotated[int | None, _whole("N", "Spend at most this many tokens.")] = None,
    max_cost: Annotated[float | None, Option(parser=options.amount, metavar="USD", help="Needs --price.")] = None,
    price: Annotated[str | None, Option(metavar="IN,OUT", help="Dollars for a million tokens.")] = None,
    concurrency: Annotated[int | None, _whole("N", "How many model calls may be in flight.")] = None,
    effort: Annotated[str | None, Option(metavar="LEVEL", help="The model's reasoning effort.")] = None,
    responses: Annotated[bool, Option("--responses", help="Use the Responses API, not chat completions.")] = False,
    max_output_tokens: Annotated[int | None, _whole("N", "The longest reply, reasoning included.")] = None,
    model_timeout: Annotated[float | None, _time("Give a call up after this much silence.")] = None,
    advice: Advice = "",
    languages: Languages = None,
    starts: Starts = None,
    starter_only: StarterOnly = False,
    data: Data = None,
    timeout: Timeout = TIMEOUT,
    no_sandbox: NoSandbox = False,
    db: Db = None,
    json: Json = False,
) -> None:
    """Search for a fast kernel."""
    from warpwright import api
    from warpwright.agent.settings import Budget, ModelSettings, Settings
    from warpwright.cli.progress import Progress

    server = _given(
        base_url=base_url,
        effort=effort,
        responses=responses or None,
        max_output_tokens=max_output_tokens,
        timeout=model_timeout,
        price=None if price is None else _price(price),
    )
    if base_url and not model:
        raise UsageError("--base-url needs --model, the name by which that server knows the model")
    settings = Settings(
        model=ModelSettings(name=model, **server) if model else None,
        budget=Budget(candidates=max_candidates, seconds=max_time, tokens=max_tokens, cost=max_cost),
        steering=_steering(problem, advice, languages, starts, starter_only),
        resume=resume,
        **_given(concurrency=concurrency),
    )
    place = where(target, data, timeout, no_sandbox, ray)
    with Progress(f"Searching {problem}") as progress:
        outcome = api.search(problem, settings, place, notify=progress.notify, db=db)
    report(outcome, json, lambda outcome: _render(outcome, db))
    if outcome.best is None:
        raise NoResultError("no candidate passed: `warpwright candidates` lists why")


def ask(
    problem: Problem,
    count: Annotated[int, Option("--count", "-n", min=1, metavar="N", help="How many prompts.")] = 4,
    folder: Folder = Path("prompts"),
    new: Annotated[bool, Option("--new", help="Begin a new run.")] = False,
    advice: Advice = "",
    languages: Languages = None,
    starts: Starts = None,
    starter_only: StarterOnly = False,
    target: Target = None,
    ray: Ray = None,
    data: Data = None,
    timeout: Timeout = TIMEOUT,
    no_sandbox: NoSandbox = False,
    db: Db = None,
    json: Json = False,
) -> None:
    """Write the next prompts to files, for any model to answer."""
    from warpwright import api
    from warpwright.cli.progress import Progress

    steering = _steering(problem, advice, languages, starts, starter_only)
    place = where(target, data, timeout, no_sandbox, ray)
    with Progress(f"Preparing prompts for {problem}") as progress:
        outcome = api.ask(problem, folder, count, steering, place, fresh=new, notify=progress.notify, db=db)
    report(outcome, json, _render_prompts)


def tell(
    folder: Folder = Path("prompts"),
    then_ask: Annotated[int, Option("--ask", min=0, metavar="N", help="Then write this many new prompts.")] = 0,
    tune_time: Annotated[float, Option(parser=options.seconds, metavar="TIME", help="The limit on tuning.")] = 60,
    target: StoredTarget = None,
    ray: Ray = None,
    timeout: Timeout = TIMEOUT,
    no_sandbox: NoSandbox = False,
    db: Db = None,
    json: Json = False,
) -> None:
    """Evaluate the replies to the prompts that `ask` wrote."""
    from warpwright import api
    from warpwright.cli.progress import Progress

    place = where(target, None, timeout, no_sandbox, ray)
    with Progress("Evaluating replies") as progress:
        outcome = api.tell(folder, place, then_ask=then_ask, tune_seconds=tune_time, notify=progress.notify, db=db)
    report(outcome, json, lambda outcome: _render(outcome, db))


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _price(text: str) -> "Price":
    from warpwright.agent.settings import Price

    try:
        input, output = (options.number(part.strip().removeprefix("$")) for part in text.split(","))
    except (ValueError, typer.BadParameter):
        raise UsageError(f"--price takes dollars for a million tokens, such as 1.25,10, not {text!r}") from None
    return Price(input=input, output=output)


def _steering(
    problem: str, advice: str, languages: list[Language] | None, starts: list[Path] | None, only: bool
) -> "Steering":
    from warpwright.agent.settings import Steering
    from warpwright.candidates.files import read_source

    sources = {str(path): read_source(path, problem) for path in starts or []}
    names = [language.value for language in languages or []]
    return Steering.model_validate({"advice": advice, "languages": names, "starter_only": only, "starts": sources})


def _render(outcome: "Outcome", db: Path | None) -> None:
    from warpwright import api
    from warpwright.cli import progress, render

    if outcome.best:
        render.detail(api.show(outcome.best, db=db))
        say()
    held = f"{duration(outcome.device_seconds)} of device time on {outcome.devices} devices"
    figures = [duration(outcome.spend.seconds), held if outcome.devices > 1 else "", progress.spent(outcome.spend)]
    say(f"Run {outcome.run}: {', '.join(filter(None, figures))}")
    _render_prompts(outcome)


def _render_prompts(outcome: "Outcome") -> None:
    say(outcome.message)
    for path in outcome.prompts:
        say(f"  {path}")
