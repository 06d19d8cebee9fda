"""Two ways to close a hole in a problem's check. Under both, the problem's own check must still pass."""

from typing import Any

import torch

from warpwright.problems.base import Cost, Problem, role
from warpwright.problems.compare import chunks, plain
from warpwright.problems.nested import tensors
from warpwright.records import Shape

WIDE = "wide"


class _Wrapper(Problem):
    def __init__(self, inner: Problem, tag: str, note: str) -> None:
        self.inner = inner
        self.name = inner.name
        self.version = f"{inner.version}+{tag}"
        self.description = f"{inner.description.rstrip()}\n\n{note}\n"
        self.ranking = inner.ranking
        self.venue = inner.venue
        self.tolerance = inner.tolerance
        self.data_kinds = inner.data_kinds
        self.baseline_name = inner.baseline_name
        self.support_files = inner.support_files
        self.counts_launch = inner.counts_launch
        # It is pickled for a runner, which must not get the whole problem with it.
        self.baseline = inner.baseline  # type: ignore[method-assign]

    def tests(self, device: str) -> list[Shape]:
        return self.inner.tests(device)

    def benchmarks(self, device: str) -> list[Shape]:
        return self.inner.benchmarks(device)

    def generate(self, shape: Shape, seed: int, device: str, data: str) -> Any:
        return self.inner.generate(shape, seed, device, data)

    def sketch(self, shape: Shape, data: str) -> Any:
        return self.inner.sketch(shape, self.inner.data_kinds[0] if data == WIDE else data)

    def reference(self, inputs: Any) -> Any:
        return self.inner.reference(inputs)

    def cost(self, shape: Shape) -> Cost | None:
        return self.inner.cost(shape)

    def bound(self, inputs: Any, expected: Any, data: str) -> Any:
        return self.inner.bound(inputs, expected, data)

    def check(self, inputs: Any, output: Any, expected: Any, bound: Any) -> str | None:
        return self.inner.check(inputs, output, expected, bound)


def _relative_error(output: torch.Tensor, expected: torch.Tensor) -> float:
    """‖output - expected‖ / ‖expected‖, over the places where a finite value is expected."""
    squares = torch.zeros(2, dtype=torch.float64, device=expected.device)
    for got, wanted in chunks(plain(output), plain(expected)):
        pair = torch.stack([got.double() - wanted, wanted.double()]).masked_fill_(~wanted.isfinite(), 0)
        squares += pair.square_().reshape(2, -1).sum(1)
    error, size = squares.tolist()
    return float((error / size) ** 0.5) if size else 0.0


class Strict(_Wrapper):
    """Adds a limit on the error relative to the output's norm, for outputs that are small beside `atol`."""

    def __init__(self, inner: Problem) -> None:
        self.limit = min(max(inner.tolerance.rtol, 1e-3), 0.1)
        note = (
            f"That check alone would pass trivial outputs, so each floating-point output must also have "
            f"‖output - expected‖ ≤ r·‖expected‖, where r is {self.limit:g}, or twice its dtype's epsilon if larger."
        )
        super().__init__(inner, "strict", note)

    def check(self, inputs: Any, output: Any, expected: Any, bound: Any) -> str | None:
        return super().check(inputs, output, expected, bound) or self.too_far("output", output, expected)

    def too_far(self, name: str, output: Any, expected: Any) -> str | None:
        if isinstance(expected, float):
            output, expected = (torch.tensor(value, dtype=torch.float64) for value in (output, expected))
        if isinstance(expected, torch.Tensor):
            if not plain(expected).is_floating_point():
                return None
            if not isinstance(output, torch.Tensor) or (output.shape, output.device) != (
                expected.shape,
                expected.device,
            ):
                return f"{name} is not a tensor of shape {tuple(expected.shape)} on {expected.device}"
            error = _relative_error(output, expected)
            limit = max(self.limit, 2 * torch.finfo(expected.dtype).eps)
            return None if error <= limit else f"{name} is off by {error:.3g} of its norm, and {limit:.3g} is allowed"
        if not isinstance(expected, tuple | list | dict):
            return None
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            try:
                item = output[key]
            except (LookupError, TypeError):
                return f"{name}[{key!r}] is missing"
            if message := self.too_far(f"{name}[{key!r}]", item, expected[key]):
                return message
        return None


class Wide(_Wrapper):
    """Adds a kind of data, timed by default, in which the floating-point inputs get random scales and signs."""

    def __init__(self, inner: Problem, signs: bool, octaves: int) -> None:
        note = (
            f"Those inputs would let trivial outputs pass, so kernels are also checked, and timed, on `{WIDE}` data: "
            f"each element of a floating-point input that is not constant is multiplied by a random factor from "
            f"1/{2 << octaves} to {2 << octaves}{', of either sign' if signs else ''}."
        )
        super().__init__(inner, f"{WIDE}{octaves}{'s' if signs else ''}", note)
        self.signs, self.octaves = signs, octaves
        self.data_kinds = (WIDE, *inner.data_kinds)

    def _inner_kind(self, data: str) -> str:
        return self.inner.data_kinds[0] if data == WIDE else data

    def generate(self, shape: Shape, seed: int, device: str, data: str) -> Any:
        inputs = self.inner.generate(shape, seed, device, self._inner_kind(data))
        for number, tensor in enumerate(dict.fromkeys(tensors(inputs)) if data == WIDE else ()):
            widenable = plain(tensor).is_floating_point() and 0 not in tensor.stride() and not tensor.is_meta
            if widenable and role(tensor) != "constant":
                self._widen(plain(tensor), torch.Generator(tensor.device).manual_seed(seed ^ (0x5EED + number)))
        return inputs

    def _widen(self, tensor: torch.Tensor, generator: torch.Generator) -> None:
        # One factor for the whole tensor moves its sums and norms too, which factors for each element would not.
        common = torch.empty((), device=tensor.device).uniform_(-1, 1, generator=generator)
        for (part,) in chunks(tensor):
            factors = torch.empty(part.shape, device=part.device)
            part.mul_(factors.uniform_(-self.octaves, self.octaves, generator=generator).add_(common).exp2_())
            if self.signs:
                part.mul_(factors.random_(0, 2, generator=generator).mul_(2).sub_(1))

    def bound(self, inputs: Any, expected: Any, data: str) -> Any:
        return self.inner.bound(inputs, expected, self._inner_kind(data))
