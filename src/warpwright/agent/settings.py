"""What a search is told, and what it tells. No torch, openai or optuna."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from warpwright.records import Record, Source, Status

Language = Literal["cuda", "hip", "triton", "cpp", "torch"]
Reason = Literal["candidates", "time", "tokens", "cost", "floor", "plateau", "tuned", "asked", "told"]


class Price(Record):
    """US dollars for a million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat

    def cost(self, input_tokens: int, output_tokens: int) -> float:
        return (input_tokens * self.input + output_tokens * self.output) / 1e6


class ModelSettings(Record):
    """The key is not here: it is read from `OPENAI_API_KEY`, so that no record can hold it."""

    name: str
    base_url: str | None = None  # else OPENAI_BASE_URL, else OpenAI's
    responses: bool = False  # the Responses API in place of chat completions
    effort: str | None = None
    max_output_tokens: PositiveInt = 32_000  # reasoning included
    timeout: PositiveFloat = 600.0  # seconds of silence after which a call is given up
    price: Price | None = None


class Budget(Record):
    """Limits on a whole run, resumed parts included. `candidates` counts the model's replies, usable or not."""

    candidates: PositiveInt | None = None
    seconds: PositiveFloat | None = None
    tokens: PositiveInt | None = None
    cost: PositiveFloat | None = None

    def describe(self) -> str:
        candidates = "1 candidate" if self.candidates == 1 else "{} candidates"
        forms = {"candidates": candidates, "seconds": "{:g} s", "tokens": "{:,} tokens", "cost": "${:g}"}
        return ", ".join(forms[name].format(value) for name, value in self if value is not None)


class Steering(Record):
    """What the user wants of the kernels, and where the search starts."""

    # A terminal that is not UTF-8 gives text that no prompt could be written with, and the run would keep it.
    advice: Annotated[str, AfterValidator(lambda text: text.encode(errors="replace").decode())] = ""
    languages: list[Language] = Field(default_factory=list)  # empty: any that the target runs
    starter_only: bool = False  # build on the plain starter and `starts` alone
    starts: dict[str, Source] = Field(default_factory=dict)  # the user's own kernels, by the name to show


class Settings(Record):
    model: ModelSettings | None = None  # None: only evaluate and tune the starting kernels
    budget: Budget = Budget()
    steering: Steering = Steering()
    concurrency: PositiveInt | None = (
        None  # proposals in flight; None: up to 4 for each device, and fewer on a small budget
    )
    resume: bool = False

    @property
    def price(self) -> Price | None:
        return self.model.price if self.model else None


class Spend(Record):
    """What a run has used. A call that was lost, or came without usage figures, counts at its worst case."""

    candidates: int = 0
    seconds: float = 0.0
    tokens: int = 0
    cost: float | None = None  # None: the price is unknown


class Event(Record):
    """Progress. `text` is one line that may hold a model's words: show it as plain text."""

    kind: Literal["note", "candidate", "best", "progress"]
    text: str = ""  # empty for "progress", which only updates the figures
    id: str | None = None
    status: Status | None = None
    score_us: float | None = None
    best_us: float | None = None
    floor_us: float | None = None
    spend: Spend = Spend()
    busy: int = 0  # proposals and tunings in flight


Notify = Callable[[Event], None]


class Outcome(Record):
    """How a search, or a round of `ask` and `tell`, ended."""

    run: int
    reason: Reason
    message: str  # why it stopped, in one line
    best: str | None  # the id of the run's best candidate
    spend: Spend
    devices: int = 0  # the most that were in use at once
    device_seconds: float = 0.0  # how long this command held them, summed over all
    prompts: list[Path] = Field(default_factory=list)  # those that wait for a reply
