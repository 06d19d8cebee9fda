"""What is to be computed: the interface that the evaluator sees."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, TypeVar

import torch

from warpwright.problems.compare import Tolerance, mismatch
from warpwright.records import Brief, Ranking, Shape, Venue

Role = Literal["fresh", "writable", "constant"]
T = TypeVar("T", bound=torch.Tensor)


def writable(tensor: T) -> T:
    """Mark an input that a candidate may overwrite, such as an output buffer."""
    vars(tensor)["_warpwright_role"] = "writable"
    return tensor


def constant(tensor: T) -> T:
    """Mark an input that keeps its contents between calls, so that a candidate may repack it once."""
    vars(tensor)["_warpwright_role"] = "constant"
    return tensor


def role(tensor: torch.Tensor) -> Role:
    """A module's parameters are constant unless marked; every other tensor is fresh."""
    default: Role = "constant" if isinstance(tensor, torch.nn.Parameter) else "fresh"
    return getattr(tensor, "_warpwright_role", default)


def volume(shape: Shape) -> int:
    """A guess at a shape's size, for when nothing better is known."""
    return math.prod(max(value, 1) for value in shape.values() if isinstance(value, int))


@dataclass(frozen=True)
class Cost:
    """The least work that one call must do. The floor is measured from it."""

    bytes: int
    flops: int = 0  # those that matrix units could do
    matrix_dtype: torch.dtype = torch.bfloat16  # the type whose matrix rate bounds `flops`
    binding: bool = True  # false for a count of what the reference does, which an honest kernel may undercut


class Problem(ABC):
    name: str
    version: str  # changes whenever earlier scores stop being comparable
    description: str  # Markdown for a kernel author: the exact inputs, layouts, output and tolerance
    ranking: Ranking = "geom"
    venue: Venue | None = None
    tolerance = Tolerance()
    # Every candidate is verified on each kind of data. The first is timed unless the user names another.
    data_kinds: tuple[str, ...] = ("full",)
    baseline_name = "the reference"
    # Files put beside every candidate, which its own files override: the modules that a venue's solutions import.
    support_files: Mapping[str, str] = MappingProxyType({})
    counts_launch = False  # whether the venue's score includes the host's time to launch
    needs_expected = True  # false if `check` tests properties of the output, so that the reference need not run for it

    @abstractmethod
    def tests(self, device: str) -> list[Shape]:
        """The shapes that are only checked. `device` is "cpu" or "cuda"."""

    @abstractmethod
    def benchmarks(self, device: str) -> list[Shape]:
        """The shapes that are checked and timed."""

    @abstractmethod
    def generate(self, shape: Shape, seed: int, device: str, data: str) -> Any:
        """One input set: any nesting of tensors, scalars, dicts, dataclasses and modules."""

    def sketch(self, shape: Shape, data: str) -> Any:
        """Inputs whose contents do not matter, on the CPU or the meta device: enough to compile for a GPU."""
        return self.generate(shape, 0, "cpu", data)

    @abstractmethod
    def reference(self, inputs: Any) -> Any:
        """A right output, in plain PyTorch on any device. It may overwrite writable inputs."""

    def baseline(self, inputs: Any) -> Any:
        """What users run today. It is timed beside candidates and is not checked."""
        return self.reference(inputs)

    def cost(self, shape: Shape) -> Cost | None:
        """None stands for reading every input and writing every output, which is then not held as a bound."""
        return None

    def bound(self, inputs: Any, expected: Any, data: str) -> Any:
        """What `check` needs beyond the reference's output, computed once for each input set."""
        return None

    def check(self, inputs: Any, output: Any, expected: Any, bound: Any) -> str | None:
        """Say what is wrong with `output`, or return None. `inputs` are pristine."""
        return mismatch(output, expected, self.tolerance)

    def brief(self, device: str) -> Brief:
        return Brief(
            name=self.name,
            version=self.version,
            description=self.description,
            tests=self.tests(device),
            benchmarks=self.benchmarks(device),
            ranking=self.ranking,
            baseline=self.baseline_name,
            venue=self.venue,
        )
