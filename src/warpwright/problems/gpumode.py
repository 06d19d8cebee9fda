"""A GPU MODE task, with its own generator, checker and ranking rule."""

import ast
import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from warpwright.errors import UsageError
from warpwright.problems.code import Modules, Script, blamed
from warpwright.problems.compare import Tolerance, mismatch
from warpwright.problems.imported import Baseline, Imported, device_of
from warpwright.problems.nested import tensors
from warpwright.problems.task_folder import TaskFolder
from warpwright.problems.text import fenced, read
from warpwright.records import Shape, Venue, digest, shape_label

# Some generators add the seed to the data, where a large one drowns it in the relative tolerance.
_SEEDS = 1 << 15
_POISON = 0xFF  # NaN in every float format
_MAX_MESSAGE = 1200
_HOOK, _SAMPLER = "_warpwright_reference", "_warpwright_sample"


class _ForDevice(ast.NodeTransformer):
    """Makes a task's "cuda" mean `device`, and passes `ref_kernel` through a hook before the checker captures it."""

    def __init__(self, device: str) -> None:
        self._device = device

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        names_gpu = node.value in ("cuda", "cuda:0") and self._device != "cuda"
        return ast.copy_location(ast.Constant(self._device), node) if names_gpu else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """`x.device.type == "cuda"` must stay false elsewhere."""
        asks = any(isinstance(side, ast.Constant) and side.value == "cuda" for side in (node.left, *node.comparators))
        return node if asks else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        either = [getattr(side, "value", None) for side in (node.body, node.orelse)] == ["cuda", "cpu"]
        return ast.copy_location(ast.Constant(self._device), node) if either else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node.func:
            case ast.Attribute(ast.Call(ast.Attribute(distribution, "sample")) as sampling, "to" | "cuda" as move):
                places = [*node.args, *(keyword.value for keyword in node.keywords)]
                if move == "cuda" or any(getattr(place, "value", None) == "cuda" for place in places):
                    sampling.func = ast.Name(_SAMPLER, ast.Load())
                    sampling.args = [ast.Constant("cuda"), distribution, *sampling.args]
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "cuda" and self._device != "cuda":
            node.func.attr, node.args, node.keywords = "to", [ast.Constant(self._device)], []
        elif isinstance(node.func, ast.Attribute) and node.func.attr == "Generator" and self._device == "meta":
            node.args, node.keywords = [], []  # the meta device has no generators, and takes the CPU's
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if node.name == "ref_kernel":
            node.decorator_list.insert(0, ast.Name(_HOOK, ast.Load()))
        return self.generic_visit(node)


class _Poisoning(TorchFunctionMode):
    """Fills what `torch.empty` returns, which could otherwise hold an earlier expected output."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("empty", "empty_like", "empty_strided", "new_empty"):
            _bytes(result).fill_(_POISON)
        return result


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _sampled_on(device: str, distribution: Any, *size: Any, **options: Any) -> Any:
    """A distribution with plain numbers for parameters samples on one CPU core, which takes seconds for an input."""
    moved = {name: value.to(device) for name, value in vars(distribution).items() if isinstance(value, torch.Tensor)}
    with mock.patch.dict(vars(distribution), moved):
        return distribution.sample(*size, **options)


def _parsed(value: int | str) -> int | str | tuple[int, ...]:
    """A shape holds a list of integers as its text."""
    listed = isinstance(value, str) and re.fullmatch(r"\[[-\d, ]*\]", value)
    return tuple(map(int, re.findall(r"-?\d+", str(value)))) if listed else value


def _modules(scripts: dict[str, Script], device: str, hook: Callable[[Any], Any]) -> Modules:
    return Modules(scripts, _ForDevice(device).visit, **{_HOOK: hook, _SAMPLER: _sampled_on})


def _bare_reference(scripts: dict[str, Script], device: str) -> Callable[[Any], Any]:
    return _modules(scripts, device, lambda function: function).function("reference", "ref_kernel")


def _stated_tolerance(tree: ast.AST) -> Tolerance | None:
    keywords = [node for node in ast.walk(tree) if isinstance(node, ast.keyword)]
    found = [{getattr(k.value, "value", None) for k in keywords if k.arg == name} for name in ("rtol", "atol")]
    if all(len(values) == 1 and isinstance(next(iter(values)), int | float) for values in found):
        return Tolerance(*(values.pop() for values in found))  # type: ignore[arg-type]
    return None


class GpuModeTask(Imported):
    def __init__(self, task: TaskFolder) -> None:
        self._task = task
        files = {name: read(path) for name, path in task.sources.items()}
        harness = files.pop(task.manifest.config.main, "")
        python = sorted((name for name in files if name.endswith(".py")), key=lambda name: name != "reference.py")
        self._scripts = {name[:-3]: Script(str(task.sources[name]), files[name]) for name in python}
        tests, benchmarks = task.shapes()
        self._on = functools.cache(lambda device: _modules(self._scripts, device, self._remembering))
        baseline = Baseline(functools.partial(_bare_reference, self._scripts))
        super().__init__(tests, benchmarks, baseline, self._on("cpu"))
        self._known: tuple[list[int], Any] | None = None
        self._skips_initialising = False
        self._require_usual_interface()
        tree = ast.parse(files["reference.py"])
        self._stated = _stated_tolerance(tree)
        self.tolerance = self._stated or self.tolerance
        self.needs_expected = any(isinstance(node, ast.Name) and node.id == "ref_kernel" for node in ast.walk(tree))
        self.name, self.ranking, self.support_files = task.leaderboard, task.manifest.ranking_by, files
        self.counts_launch = "perf_counter" in harness and "elapsed_time" not in harness
        self.version = digest(files, tests, benchmarks, self.ranking, self.counts_launch)[:12]
        details = {"gpus": task.gpus, "files": files, "graph": "CUDAGraph" in harness}
        self.venue = Venue(name="gpumode", leaderboard=self.name, gpu=next(iter(task.gpus), None), details=details)
        self.description = self._describe(tests + benchmarks, bool(details["graph"]))

    def _require_usual_interface(self) -> None:
        defined = vars(self._on("cpu")["reference"])
        wanted = ("generate_input", "check_implementation", "ref_kernel")
        if missing := [name for name in wanted if not callable(defined.get(name))]:
            raise UsageError(
                f"{self._scripts['reference'].place}: is refused: it does not define {', '.join(missing)}, "
                "so the task has another interface than custom_kernel(data)"
            )

    def _describe(self, shapes: list[Shape], graph: bool) -> str:
        outline = self.outline(shapes[-1])
        spelled = any(value == "False" for shape in shapes for value in shape.values())
        parts = [
            self._task.manifest.description.strip(),
            "`custom_kernel(data)` gets what `generate_input` returns for a shape, and must return an output that "
            "`check_implementation` accepts. It may overwrite only inputs that `ref_kernel` overwrites, and output "
            "buffers that `generate_input` leaves uninitialised. The task's files can be imported.",
            spelled and 'As at the venue, booleans arrive as the strings "True" and "False", and both are truthy.',
            self.counts_launch and "The venue times on the host's clock, so the time to launch counts.",
            graph and "The venue captures the call in a CUDA graph, so it must not wait for the device.",
            outline and f"At {shape_label(shapes[-1])}:\n\n{outline}",
            *(
                f"{name}.py:\n\n{fenced(self._scripts[name].text)}"
                for name in ("task", "reference")
                if name in self._scripts
            ),
        ]
        return "\n\n".join(part for part in parts if isinstance(part, str) and part)

    def _call(self, device: str, name: str, what: str, /, *arguments: Any, **keywords: Any) -> Any:
        with blamed(what, *self._scripts.values()):
            return self._on(device).function("reference", name)(*arguments, **keywords)

    def draw(self, shape: Shape, seed: int, device: str) -> Any:
        case = {key: _parsed(value) for key, value in shape.items()}
        case |= {"seed": seed % _SEEDS} if self._task.seeded else {}
        with _Poisoning():
            return self._call(device, "generate_input", f"generate_input({shape_label(shape)})", **case)

    def written(self, shape: Shape, device: str) -> list[int]:
        found = tensors(self.draw(shape, 0, device))
        buffers = [index for index, tensor in enumerate(found) if _bytes(tensor).eq(_POISON).all()]
        with mock.patch.object(torch.nn.init, "kaiming_uniform_", wraps=torch.nn.init.kaiming_uniform_) as initialise:
            written = super().written(shape, device)
        if initialise.called:
            self._try_skipping_initialisation(shape, device)
        return sorted({*buffers, *written})

    def _try_skipping_initialisation(self, shape: Shape, device: str) -> None:
        """Some references spend seconds on random layers whose weights they then replace. NaN shows if they do."""
        poison = functools.partial(torch.nn.init.constant_, val=float("nan"))
        with mock.patch.object(torch.nn.init, "kaiming_uniform_", lambda weight, *_, **__: poison(weight)):
            output = self.reference(self.draw(shape, 0, device))
        self._skips_initialising = not any(tensor.isnan().any() for tensor in tensors(output))

    def reference(self, inputs: Any) -> Any:
        device = device_of(inputs)
        skipping = mock.patch.object(torch.nn.init, "kaiming_uniform_", lambda weight, *_, **__: weight)
        with skipping if self._skips_initialising else contextlib.nullcontext(), torch.no_grad():
            return self._call(device, "ref_kernel", f"ref_kernel on this {device} device", inputs)

    def _remembering(self, ref_kernel: Callable[..., Any]) -> Callable[..., Any]:
        """The checker calls the reference again for every output. Its result is known, and it may write to inputs."""

        def remembered(data: Any, *arguments: Any, **keywords: Any) -> Any:
            if self._known and not (arguments or keywords) and self._known[0] == list(map(id, tensors(data))):
                return self._known[1]
            return ref_kernel(data, *arguments, **keywords)

        return remembered

    def check(self, inputs: Any, output: Any, expected: Any, bound: Any) -> str | None:
        # A checker that broadcasts finds no wrong element in an empty output.
        for got, wanted in zip(tensors(output), tensors(expected), strict=False):
            if wanted.numel() and not got.numel():
                return f"the output is empty, with shape {tuple(got.shape)}; expected {tuple(wanted.shape)}"
        checker = self._on(device_of(inputs)).function("reference", "check_implementation")
        self._known = (list(map(id, tensors(inputs))), expected) if self.needs_expected else None
        try:
            with torch.no_grad():
                result = checker(inputs, output)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            result = f"the task's checker raised {type(error).__name__}: {error}"
        finally:
            self._known = None
        passed, message = result if isinstance(result, tuple) else (not result, result)
        if passed:
            return None
        ours = mismatch(output, expected, self._stated) if self._stated and self.needs_expected else None
        return ours or str(message)[:_MAX_MESSAGE] or "the task's checker refused the output"
