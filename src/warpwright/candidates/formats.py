"""The export formats. Each gives one file."""

from collections.abc import Callable
from dataclasses import dataclass

from warpwright.candidates import gpumode, kernelbench, module, solution_json
from warpwright.candidates.order import Draft, Order
from warpwright.errors import UsageError


@dataclass(frozen=True)
class Format:
    title: str
    file_name: str  # used when the output is a folder; its suffix is required
    # Told whether the draft will be evaluated. Raises UsageError if the venue would refuse the kernel.
    render: Callable[[Order, bool], Draft]
    naming: str = "definition: name the one that it matches with --leaderboard"  # for a problem from elsewhere
    gpu: str | None = None  # the venue's only one, if it has such


def _gpumode(order: Order, checked: bool) -> Draft:
    return Draft(gpumode.render(order.source, order.venue), gpumode.submit_command(order.path, order.venue))


FORMATS = {
    "gpumode": Format("GPU MODE", "submission.py", _gpumode, "leaderboard: name one with --leaderboard and --gpu"),
    "flashinfer": Format("FlashInfer-Bench", "solution.json", lambda order, _: solution_json.flashinfer(order)),
    "sol": Format("SOL-ExecBench", "solution.json", lambda order, _: solution_json.sol(order), gpu="B200"),
    "kernelbench": Format(
        "KernelBench",
        "model_new.py",
        lambda order, _: kernelbench.render(order),
        "file: give its script one whose Model takes the same arguments",
    ),
    "module": Format("a module", "kernel_op.py", module.render),
}


def named(name: str) -> Format:
    if name not in FORMATS:
        raise UsageError(f"there is no export format {name!r}: choose {', '.join(FORMATS)}")
    return FORMATS[name]
