"""A FlashInfer-Bench definition with its workloads, or a SOL-ExecBench one, whose format grew out of it."""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from warpwright.errors import UsageError
from warpwright.problems.base import Cost
from warpwright.problems.code import Modules, Script, blamed
from warpwright.problems.compare import Tolerance, chunks, mismatch, plain
from warpwright.problems.definition_inputs import dtype_of, named_random, plain_random, size_of, stored
from warpwright.problems.definitions import Bundle, Definition, Input, Limits, Spec
from warpwright.problems.imported import Baseline, Imported, device_of
from warpwright.problems.nested import tensors
from warpwright.problems.text import fenced
from warpwright.records import Shape, Venue, digest, shape_label

_RANDOM = Input(type="random")
_HASHED_BYTES = 1 << 20
_CPU_WORKLOADS = 4


def _bare_reference(script: Script, device: str) -> Callable[[Any], Any]:
    run = Modules({"reference": script}).function("reference", "run")
    return lambda data: run(*data)


def _own_judge(definition: Definition) -> str | None:
    """What FlashInfer-Bench does in place of comparing elements."""
    if definition.op_type == "sampling":
        return "its output is random, and the venue tests its distribution over many calls"
    if definition.name.startswith("dsa_topk_indexer"):
        return "the venue checks it with a judge of its own that allows for ties, which is not part of the definition"
    return None


def _fingerprint(path: Path) -> tuple[int, str]:
    try:
        with path.open("rb") as file:
            return path.stat().st_size, hashlib.sha256(file.read(_HASHED_BYTES)).hexdigest()
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error}") from error


def _signature(inputs: Any) -> tuple[Any, ...]:
    return tuple(tensor.shape for tensor in tensors(inputs))


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return (plain(tensor) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor).float()


class DefinitionProblem(Imported):
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._definition = definition = bundle.definition
        self._sol = bundle.venue == "sol"
        if not self._sol and (reason := _own_judge(definition)):
            raise UsageError(f"{bundle.path}: is refused: {reason}")
        self._script = Script(f"{bundle.path}: reference", definition.reference.replace("\r\n", "\n"))
        self._modules = Modules({"reference": self._script})
        self._run = self._modules.function("reference", "run")
        shapes = self._name_workloads()
        self._numbers = {shape_label(shape): number for number, shape in enumerate(shapes)}
        super().__init__([], shapes, Baseline(functools.partial(_bare_reference, self._script)), self._modules)
        lenient = definition.op_type == "moe" or "moe_fp8_block_scale" in definition.name
        fixed = Limits(required_matched_ratio=0.95 if lenient else 1)
        self._limits = [workload.tolerance if self._sol else fixed for workload in bundle.workloads]
        self._drawn: dict[tuple[Any, ...], Limits] = {}
        self.tolerance = self._tolerance(max(self._limits, key=lambda limits: limits.max_rtol))
        details = {"definition": bundle.raw, "workloads": bundle.raw_workloads}
        self.name, self.version = definition.name, digest(details, list(map(_fingerprint, bundle.blobs.values())))[:12]
        self.venue = Venue(name=bundle.venue, leaderboard=definition.name, details=details)
        self.description = self._describe()

    def _name_workloads(self) -> list[Shape]:
        """A shape is a workload's variable axes, with its place in the file if another has the same."""
        variable = [name for name, axis in self._definition.axes.items() if axis.type == "var"]
        shapes: list[Shape] = [{name: sizes[name] for name in variable} for sizes in self._bundle.sizes]
        return [s | {"workload": str(n)} if shapes.count(s) > 1 or not s else s for n, s in enumerate(shapes, 1)]

    def _tolerance(self, limits: Limits) -> Tolerance:
        return Tolerance(limits.max_rtol, limits.max_atol, "sum" if self._sol else "either")

    def _describe(self) -> str:
        definition = self._definition

        def entry(name: str, text: str, about: str | None) -> str:
            return f"- `{name}`: {text}{f'. {about}' if about else ''}"

        def listed(specs: dict[str, Spec]) -> str:
            forms = {n: "Python scalar" if s.shape is None else f"[{', '.join(s.shape)}]" for n, s in specs.items()}
            return "\n".join(entry(n, f"{s.dtype} {forms[n]}", s.description) for n, s in specs.items())

        axes = (
            entry(
                name,
                {"const": str(axis.value), "var": "varies", "expr": str(axis.expression)}[axis.type],
                axis.description,
            )
            for name, axis in definition.axes.items()
        )
        returned = ", ".join(definition.outputs)
        returned = f"the tuple `({returned})`" if len(definition.outputs) > 1 else f"`{returned}`"
        scalars = {
            name: sorted(
                {
                    str(w.inputs[name].value)
                    for w in self._bundle.workloads
                    if w.inputs.get(name, _RANDOM).type == "scalar"
                }
            )
            for name in definition.inputs
        }
        parts = [
            definition.description or "",
            f"`custom_kernel(data)` gets the tuple `({', '.join(definition.inputs)},)` and returns {returned}.",
            "Axes:\n\n" + "\n".join(axes),
            f"Inputs, all contiguous:\n\n{listed(definition.inputs)}",
            *(f"`{name}` is {' or '.join(values[:6])}." for name, values in scalars.items() if 0 < len(values) <= 6),
            f"Outputs:\n\n{listed(definition.outputs)}",
            *(f"It holds that `{constraint}`." for constraint in definition.constraints or []),
            self._rule(),
            fenced(self._script.text),
        ]
        return "\n\n".join(filter(None, parts))

    def _rule(self) -> str:
        atol, rtol = (min(getattr(limits, field) for limits in self._limits) for field in ("max_atol", "max_rtol"))
        ratio = max(limits.required_matched_ratio for limits in self._limits)
        caps = [limits.max_error_cap for limits in self._limits if limits.max_error_cap is not None]
        excused = all(limits.allow_negative_inf for limits in self._limits)
        allowed = f"{atol:g} + {rtol:g}·|expected|" if self._sol else f"the larger of {atol:g} and {rtol:g}·|expected|"
        return (
            f"{'In the strictest workloads, in' if len(set(self._limits)) > 1 else 'In'} each output {ratio:.2%} of "
            f"the elements must be within {allowed}{f', and all within {min(caps):g}' if caps else ''}. "
            f"None may be NaN or infinite{', unless -inf is expected' * excused}."
        )

    def draw(self, shape: Shape, seed: int, device: str) -> Any:
        number = self._numbers[shape_label(shape)]
        given, sizes = self._bundle.workloads[number].inputs, self._bundle.sizes[number]
        custom: Mapping[str, Any] = {}
        if self._sol and (entry := self._definition.custom_inputs_entrypoint):
            scalars = {name: item.value for name, item in given.items() if item.type == "scalar"}
            with blamed(f"{entry}({shape_label(shape)})", self._script):
                made = self._modules.function("reference", entry)(sizes | scalars, torch.device(device))
                custom = {name: made[name] for name, item in given.items() if item.type == "custom"}
        with blamed(f"making the inputs at {shape_label(shape)}", self._script):
            inputs = tuple(
                self._input(name, given.get(name, _RANDOM), sizes, custom, device) for name in self._definition.inputs
            )
        self._drawn[_signature(inputs)] = self._limits[number]
        return inputs

    def _input(self, name: str, given: Input, sizes: dict[str, int], custom: Mapping[str, Any], device: str) -> Any:
        spec = self._definition.inputs[name]
        size, dtype = size_of(spec, sizes), dtype_of(spec)
        if given.type == "scalar":
            return given.value
        if given.type == "custom":
            return custom[name].to(device) if isinstance(custom[name], torch.Tensor) else custom[name]
        if spec.shape is None:
            return plain_random([], dtype, "cpu").item()
        if given.type == "safetensors":
            if device == "meta":
                return torch.empty(size, dtype=dtype, device=device)
            return stored(self._bundle.blobs[str(given.path)], str(given.tensor_key), size, dtype).to(device, copy=True)
        return named_random(name, spec, size, device) if self._sol else plain_random(size, dtype, device)

    def reference(self, inputs: Any) -> Any:
        with blamed("run", self._script), torch.no_grad():
            outputs = self._outputs(self._run(*inputs), device_of(inputs))
        if isinstance(outputs, str):
            raise UsageError(f"{self._script.place}: {outputs}")
        return outputs if len(outputs) > 1 else outputs[0]

    def _outputs(self, output: Any, device: str) -> tuple[torch.Tensor, ...] | str:
        """The outputs in the definition's order, from any form that the venues take, or what is wrong with it."""
        specs = self._definition.outputs
        if isinstance(output, Mapping):
            output = [output.get(name) for name in specs]
        items = output if isinstance(output, tuple | list) else [output]
        if len(items) != len(specs) or not all(isinstance(item, torch.Tensor | int | float) for item in items):
            return (
                f"must return {', '.join(specs)}, not {', '.join(type(item).__name__ for item in items) or 'nothing'}"
            )
        try:
            return tuple(
                item if isinstance(item, torch.Tensor) else torch.tensor(item, dtype=dtype_of(spec), device=device)
                for item, spec in zip(items, specs.values(), strict=True)
            )
        except (RuntimeError, ValueError, OverflowError) as error:
            return f"returned a number that its output's dtype cannot hold: {error}"

    def bound(self, inputs: Any, expected: Any, data: str) -> Limits:
        return self._drawn[_signature(inputs)]

    def check(self, inputs: Any, output: Any, expected: Any, bound: Limits) -> str | None:
        outputs = self._outputs(output, device_of(inputs))
        if isinstance(outputs, str):
            return f"custom_kernel {outputs}"
        for name, got, wanted in zip(self._definition.outputs, outputs, tensors(expected), strict=True):
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return f"{name} is {got.dtype} {list(got.shape)}, expected {wanted.dtype} {list(wanted.shape)}"
            if wanted.numel() and (complaint := self._compare(got, wanted.to(got.device), bound)):
                detail = mismatch(got, wanted.to(got.device), self._tolerance(bound))
                return f"{name} {complaint}" + (f": {detail}" if detail else "")
        return None

    def _compare(self, output: torch.Tensor, expected: torch.Tensor, limits: Limits) -> str | None:
        rows = []
        for got, wanted in (map(_values, pair) for pair in chunks(output, expected)):
            excused = (
                got.isneginf() & wanted.isneginf() if limits.allow_negative_inf else got.new_zeros((), dtype=torch.bool)
            )
            error = (got - wanted).abs_().masked_fill_(excused, 0)
            finite = (error if self._sol else got).isfinite()
            beyond = error > self._tolerance(limits).allowed(wanted)
            facts = (beyond.sum(), excused.sum(), ~finite.all(), error.max(), got.any(), wanted.any())
            rows.append(torch.stack([fact.double() for fact in facts]))
        wrong, skipped, non_finite, worst, nonzero, wanted_nonzero = zip(*torch.stack(rows).tolist(), strict=True)
        matched = 1 - sum(wrong) / max(output.numel() - sum(skipped), 1)
        if any(non_finite):
            return "or its expected value holds NaN or infinity, which the venue never accepts"
        if matched < limits.required_matched_ratio:
            return f"matches in {matched:.2%} of its elements, and {limits.required_matched_ratio:.2%} must"
        if limits.max_error_cap is not None and max(worst) > limits.max_error_cap:
            return f"is off by {max(worst):.3g}, and no element may be by more than {limits.max_error_cap:g}"
        return "is all zero" if self._sol and any(wanted_nonzero) and not any(nonzero) else None

    def _declared(self, shape: Shape) -> Cost:
        """Every input and output once. Of a paged cache, only the pages that are indexed count."""
        sizes = dict(self._bundle.sizes[self._numbers[shape_label(shape)]])
        if "num_pages" in sizes:
            sizes["num_pages"] = min(sizes["num_pages"], sizes.get("num_kv_indices", sizes["num_pages"]))
        specs = [*self._definition.inputs.values(), *self._definition.outputs.values()]
        size = sum(
            math.prod(size_of(spec, sizes)) * dtype_of(spec).itemsize for spec in specs if spec.shape is not None
        )
        return Cost(max(size, 16), binding=False)

    def cost(self, shape: Shape) -> Cost:
        return replace(self.sketched(shape).cost, bytes=self._declared(shape).bytes)

    def _small(self) -> list[Shape]:
        """Constant axes are part of the operation, so only the venue's own workloads will do."""
        shapes = sorted(self.benchmarks("cuda"), key=lambda shape: self._declared(shape).bytes)[:_CPU_WORKLOADS]
        return shapes[:1] + [shape for shape in shapes[1:] if self.cpu_load(shape) <= 1]
