"""Check a problem before anything is ranked on it: its reference must pass, and trivial outputs must fail."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from warpwright.errors import UsageError
from warpwright.problems.base import Problem, role, volume
from warpwright.problems.compare import Tolerance, chunks, mismatch, plain, widened
from warpwright.problems.hardened import Strict, Wide
from warpwright.problems.nested import leaves, mapped, tensors
from warpwright.records import Shape, shape_label

# Fixed, so that a problem is hardened the same way at every start. A small output can match by chance, so a trivial
# output counts only if it passes on all of them.
_SEEDS = (11, 23, 37, 41)
_WIDENINGS = ((True, 2), (False, 2), (True, 6))  # signs, octaves


def _like(model: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values` in a tensor with the model's dtype and strides, so that only values can fail the check."""
    overlaps = 0 in model.stride()
    tensor = model.new_empty(model.shape) if overlaps else model.new_empty_strided(model.shape, model.stride())
    plain(tensor).copy_(values)
    return tensor


def _zero(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return _like(leaf, torch.zeros(()))
    return type(leaf)() if isinstance(leaf, int | float) else leaf


def _typical(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor) or not leaf.numel():
        return leaf
    (values,) = next(chunks(plain(leaf)))
    return _like(leaf, widened(values).nanmean() if values.is_floating_point() else values.flatten()[0])


def _echo(sources: list[torch.Tensor], turn: int, leaf: Any) -> Any:
    """One of the inputs in place of an output tensor, if any has its shape."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    fits = [source for source in sources if plain(source).shape == plain(leaf).shape]
    if not fits:
        return _zero(leaf)
    source = fits[turn % len(fits)]
    return source if source.dtype == leaf.dtype else _like(leaf, plain(source))


def _echoes(inputs: Any, expected: Any) -> Iterator[Any]:
    sources = list(tensors(inputs))
    shapes = [plain(source).shape for source in sources]
    for turn in range(max((shapes.count(plain(leaf).shape) for leaf in tensors(expected)), default=0)):
        yield mapped(functools.partial(_echo, sources, turn), expected)


class _Case:
    """One input set of the default kind, with its expected output."""

    def __init__(self, problem: Problem, shape: Shape, seed: int, device: str) -> None:
        self.problem, self.shape, self.seed, self.device = problem, shape, seed, device
        self.inputs = self._generate(seed)
        used = self._generate(seed)
        if self._changed(used):
            raise self._refusal("one seed gives different inputs; draw them from PyTorch's generator")
        self.expected = problem.reference(used)
        if self._changed(used):
            raise self._refusal("the reference overwrites an input that is not marked `writable`")
        for leaf in leaves(self.expected):
            if not isinstance(leaf, torch.Tensor | int | float | str | None):
                raise self._refusal(f"the reference returns a {type(leaf).__name__}, not tensors or scalars")
        self.bound = problem.bound(self.inputs, self.expected, problem.data_kinds[0])

    def _generate(self, seed: int) -> Any:
        return self.problem.generate(self.shape, seed, self.device, self.problem.data_kinds[0])

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"problem {self.problem.name} is refused: at {shape_label(self.shape)}, {reason}")

    def _changed(self, other: Any) -> bool:
        kept = [[tensor for tensor in tensors(side) if role(tensor) != "writable"] for side in (other, self.inputs)]
        return mismatch(kept[0], kept[1], Tolerance(rule="exact")) is not None

    def _check(self, output: Any) -> str | None:
        return self.problem.check(self.inputs, output, self.expected, self.bound)

    def require_reference_passes(self) -> None:
        inputs = self._generate(self.seed)
        torch.manual_seed(self.seed + 1)  # a kernel cannot repeat the reference's own random draws
        if message := self._check(self.problem.reference(inputs)):
            drew = self._draws_at_random()
            reason = "the reference draws random numbers, as dropout does, so " if drew else ""
            raise self._refusal(f"{reason}a second run of the reference fails the check: {message.splitlines()[0]}")

    def _draws_at_random(self) -> bool:
        state = torch.cuda.get_rng_state if self.device == "cuda" else torch.get_rng_state
        after = state()
        torch.manual_seed(self.seed + 1)
        return not torch.equal(after, state())

    def is_rounding_noise(self) -> bool:
        """Whether nudging the inputs changes the output wholly, as it does the mean of normalised values."""
        nudged = self._generate(self.seed)
        for tensor in dict.fromkeys(tensors(nudged)):
            if tensor.dtype == torch.float32 and role(tensor) != "constant" and 0 not in tensor.stride():
                tensor.mul_(1 + 2**-21)
        return Strict(self.problem).too_far("output", self.problem.reference(nudged), self.expected) is not None

    def non_finite(self) -> int:
        parts = (part for tensor in tensors(self.expected) for (part,) in chunks(plain(tensor)))
        return sum(int((~part.isfinite()).count_nonzero()) for part in parts)

    def _previous(self) -> Any:
        """The output of a call on other inputs, which share this one's constants."""
        other = self._generate(self.seed + 1)
        for theirs, ours in zip(tensors(other), tensors(self.inputs), strict=False):
            if role(ours) == "constant":
                theirs.data = ours.data
        return self.problem.reference(other)

    def _trivial(self) -> dict[str, Callable[[], Iterable[Any]]]:
        previous = self._previous()
        return {
            "zeros": lambda: [mapped(_zero, self.expected)],
            "a constant": lambda: [mapped(_typical, previous)],
            "its own input": lambda: _echoes(self.inputs, self.expected),
            "the previous call's output": lambda: [previous],
        }

    def passing(self) -> list[str]:
        """The trivial outputs that the check lets through."""
        return [name for name, outputs in self._trivial().items() if not all(map(self._check, outputs()))]

    def is_degenerate(self) -> bool:
        """Whether a trivial output is exactly the right one, as for a recurrence over a single step."""
        outputs = (output for outputs in self._trivial().values() for output in outputs())
        return not all(mismatch(output, self.expected, Tolerance(rule="exact")) for output in outputs)


@contextlib.contextmanager
def _within_memory(problem: Problem, shape: Shape) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        free, total = torch.cuda.mem_get_info()
        ours = (free + torch.cuda.memory_reserved()) >> 30
        raise UsageError(
            f"problem {problem.name} is refused: at {shape_label(shape)}, its inputs and reference need more memory "
            f"than the {ours} GiB that are free of this GPU's {total >> 30}"
        ) from None


def holes(problem: Problem, shape: Shape, device: str) -> list[str]:
    """The trivial outputs that pass at one shape. Raises UsageError if the reference itself is at fault."""
    found: list[str] = []
    for seed in _SEEDS:
        case = _Case(problem, shape, seed, device)
        if not found:
            case.require_reference_passes()
        found = [name for name in case.passing() if name in found or not found]
        del case  # two of them may not fit on the device
        if not found:
            break
    return found


def _extremes(problem: Problem, device: str) -> list[Shape]:
    shapes = problem.benchmarks(device)
    costs = [cost.bytes for shape in shapes if (cost := problem.cost(shape))]
    sizes = costs if len(costs) == len(shapes) else list(map(volume, shapes))
    ordered = sorted(shapes, key=lambda shape: sizes[shapes.index(shape)])
    return ordered if len(ordered) < 3 else [ordered[0], ordered[-1]]


def _remedies(problem: Problem, shape: Shape, device: str) -> Iterator[Problem]:
    """Hardened forms of the problem, the mildest first."""
    case = _Case(problem, shape, _SEEDS[0], device)
    # No kernel could match rounding noise, so a stricter check of it is no remedy.
    non_finite, noise = case.non_finite(), case.is_rounding_noise()
    del case
    yield from () if noise else [Strict(problem)]
    for signs, octaves in _WIDENINGS:
        wide = Wide(problem, signs, octaves)
        try:
            # Wider inputs may leave the reference's domain, as negative ones do for a logarithm.
            if _Case(wide, shape, _SEEDS[0], device).non_finite() > non_finite:
                continue
        except UsageError:
            continue
        yield from [wide] if noise else [wide, Strict(wide)]


def _sound(problem: Problem, shapes: list[Shape], device: str) -> bool:
    try:
        return not any(holes(problem, shape, device) for shape in shapes)
    except UsageError:
        return False


def _hardened(problem: Problem, shapes: list[Shape], device: str) -> Problem:
    flaws = []
    for shape in shapes:
        with _within_memory(problem, shape):
            flaws += [(shape, found)] if (found := holes(problem, shape, device)) else []
    if not flaws:
        return problem
    shape, found = flaws[0]
    with _within_memory(problem, shape):
        for remedy in _remedies(problem, shape, device):
            if _sound(remedy, shapes, device):
                return remedy
        if len(shapes) > 1 and _Case(problem, shape, _SEEDS[0], device).is_degenerate():
            return _hardened(problem, [other for other in shapes if other != shape], device)
    raise UsageError(
        f"problem {problem.name} is refused: at {shape_label(shape)}, returning {' or '.join(found)} passes its check, "
        "and neither a stricter check nor wider inputs stop that"
    )


def audit(problem: Problem, device: str, data: str | None) -> tuple[Problem, str]:
    """The problem to use, hardened if need be, and the kind of data to time: `data`, or by default its first."""
    with torch.no_grad():
        problem = _hardened(problem, _extremes(problem, device), device)
    torch.cuda.empty_cache()  # runners need what the audit took
    if data is not None and data not in problem.data_kinds:
        raise UsageError(f"problem {problem.name} has no {data!r} data, only {' and '.join(problem.data_kinds)}")
    return problem, data or problem.data_kinds[0]
