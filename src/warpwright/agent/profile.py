"""A verdict's measurements as a few lines for a kernel author, ending in a diagnosis. No torch."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from warpwright.records import Binary, Hardware, Launch, ShapeResult, Verdict, Yardstick, shape_label

DETAILED_SHAPES = 4
NEAR_FLOOR = 0.97
BEYOND_FLOOR = 1.05

_COUNTERS = {
    "gpu__dram_throughput": "DRAM {:.0f}% of peak",
    "dram__bytes_read": "{:,.0f} B read from it",
    "lts__throughput": "L2 {:.0f}%",
    "lts__t_sector_hit_rate": "L2 hits {:.0f}%",
    "l1tex__throughput": "L1 and shared {:.0f}%",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared": "{:,.0f} bank conflicts",
    "sm__throughput": "SM {:.0f}%",
    "smsp__issue_active": "issue slots {:.0f}%",
    "sm__inst_executed_pipe_alu": "ALU pipe {:.0f}%",
    "sm__inst_executed_pipe_fma": "FMA pipe {:.0f}%",
    "sm__pipe_tensor_cycles_active": "tensor pipe {:.0f}%",
    "sm__warps_active": "occupancy {:.0f}%",
}
_STALL = re.compile(r"issue_stalled_(\w+)_per_issue")
_MATRIX = re.compile(r"mma|mfma", re.I)
_GLOBAL_LOAD = re.compile(r"^(LDG|ld\.global|global_load|buffer_load)", re.I)
_WIDE_LOAD = re.compile(r"128|256|x4|\.v4|UTMALDG|UBLKCP|bulk", re.I)


def figure(value: float) -> str:
    """Three significant digits or more, never an exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def compute_bound(shape: Yardstick, hardware: Hardware) -> bool:
    """Whether the shape lies beyond the ridge of a typical device of this kind."""
    return shape.flops > shape.bytes * (16 if hardware.kind == "cpu" else 150)


def profile(verdict: Verdict, hardware: Hardware, counters: Mapping[str, float] | None = None) -> list[str]:
    """Names in these lines come from the candidate: show them as plain text."""
    if verdict.shapes and not any(shape.floor_us for shape in verdict.shapes):  # a venue gives times alone
        return [f"{shape_label(shape.shape)}: {figure(shape.time_us)} µs" for shape in verdict.shapes]
    detailed = set(map(id, sorted(verdict.shapes, key=_efficiency)[:DETAILED_SHAPES]))
    lines = []
    for shape in verdict.shapes:
        lines.append(_shape_line(shape, hardware))
        if id(shape) in detailed:
            longest = sorted(shape.launches, key=_time_us, reverse=True)
            lines += [f"  {_launch_line(launch, hardware)}" for launch in longest[:4]]
            if longest[4:]:
                lines.append(f"  and {len(longest) - 4} more, {figure(sum(map(_time_us, longest[4:])))} µs")
    binaries = _launched(verdict.binaries, [launch for shape in verdict.shapes for launch in shape.launches])
    lines += list(dict.fromkeys(map(_binary_line, binaries)))[:4]
    if counters:
        lines.append(_counter_line(counters))
    if verdict.shapes:
        lines.append(f"Diagnosis: {diagnosis(verdict, hardware, counters or {})}")
    return lines


def telling(times_us: Sequence[float], floors_us: Sequence[float]) -> set[int]:
    """The shapes that the diagnosis rests on: the furthest from its floor, the smallest and the largest."""
    shapes = range(len(times_us))
    if len(shapes) <= DETAILED_SHAPES:
        return set(shapes)
    worst = min(shapes, key=lambda n: floors_us[n] / times_us[n])
    return {worst, floors_us.index(min(floors_us)), floors_us.index(max(floors_us))}


def diagnosis(verdict: Verdict, hardware: Hardware, counters: Mapping[str, float]) -> str:
    """The likeliest reasons for the distance from the floor, on the shape that is furthest from it."""
    worst = min(verdict.shapes, key=_efficiency)
    if _efficiency(worst) > BEYOND_FLOOR:
        return "every shape beats the measured floor, so that is no bound here."
    if _efficiency(worst) >= NEAR_FLOOR:
        return "every shape is at its floor."
    causes = list(_causes(worst, verdict, hardware, counters))[:2]
    return f"{shape_label(worst.shape)} is furthest from its floor, at {_efficiency(worst):.0%}: {'; '.join(causes)}."


def _causes(worst: ShapeResult, verdict: Verdict, hardware: Hardware, counters: Mapping[str, float]) -> Iterator[str]:
    """Specific faults first; the last always applies."""
    compute = compute_bound(worst, hardware)
    if main := max(worst.launches, key=_time_us, default=None):
        count = sum(launch.count for launch in worst.launches)
        if count > 1 and (rest := 1 - main.time_us / main.count / worst.time_us) > 0.15:
            yield f"{rest:.0%} of the time is outside the longest of {count} launches, so fuse them"
        binaries = [binary for binary in verdict.binaries if binary.name == main.name]
        if binaries and all(binary.spill_bytes for binary in binaries):
            yield "spilled registers or arrays indexed at run time live in local memory"
        if main.grid and (blocks := math.prod(main.grid)) < 0.9 * hardware.cores:
            yield f"{blocks} blocks leave some of the {hardware.cores} multiprocessors idle"
        if names := [name for binary in binaries for name in binary.instructions]:
            if compute and not any(map(_MATRIX.search, names)):
                yield "no matrix instruction is emitted"
            if not compute and any(map(_GLOBAL_LOAD.search, names)) and not any(map(_WIDE_LOAD.search, names)):
                yield "no global load is 16 bytes wide"
        if (waves := _waves(main, hardware)) and waves > 1 and waves / math.ceil(waves) < 0.75:
            yield f"the grid is {waves:.2f} waves, so the last leaves most of the device idle"
    busy, memory = (_counter(counters, metric) for metric in ("sm__throughput", "gpu__dram_throughput"))
    if not compute and busy is not None and memory is not None and busy > max(memory, 60):
        yield f"the SMs ({busy:.0f}% busy) limit it before memory does ({memory:.0f}%), so cut instructions per byte"
    if (fixed := _fixed_cost(verdict.shapes)) > 0.6 * (worst.time_us - worst.floor_us):
        yield f"about {figure(fixed)} µs of the excess does not grow with size, which points to the start and the tail"
    elif compute:
        yield "the floor is the matrix rate, so look at tile sizes and at what the matrix units wait for"
    elif hardware.kind == "cpu":
        yield "the floor is memory, so look at vector instructions per byte and at each thread's share"
    else:
        yield "the floor is memory, so look at instructions per byte and at bytes in flight"


def _efficiency(shape: ShapeResult) -> float:
    return shape.floor_us / shape.time_us


def _time_us(launch: Launch) -> float:
    return launch.time_us


def _counter(counters: Mapping[str, float], metric: str) -> float | None:
    return next((value for name, value in counters.items() if name.partition(".")[0] == metric), None)


def _counter_line(counters: Mapping[str, float]) -> str:
    found = ((form, _counter(counters, metric)) for metric, form in _COUNTERS.items())
    line = "Nsight Compute, longest kernel: " + ", ".join(form.format(n) for form, n in found if n is not None)
    stalls = sorted(((n, stall[1]) for name, n in counters.items() if (stall := _STALL.search(name))), reverse=True)
    if stalls:
        line += "; warps stalled per issue: " + ", ".join(f"{reason} {n:.1f}" for n, reason in stalls[:3])
    return line


def _fixed_cost(shapes: Sequence[ShapeResult]) -> float:
    """The excess over the floor at size zero, from a line through the smallest and the largest shape."""
    small, large = (pick(shapes, key=lambda shape: shape.floor_us) for pick in (min, max))
    if large.floor_us < 2 * small.floor_us or not small.floor_us:
        return 0.0
    excess = small.time_us - small.floor_us
    slope = (large.time_us - large.floor_us - excess) / (large.floor_us - small.floor_us)
    return excess - max(slope, 0.0) * small.floor_us


def _resident_blocks(launch: Launch, hardware: Hardware) -> int | None:
    """How many blocks fit on one SM, for NVIDIA's data-centre parts."""
    if hardware.arch.rstrip("af") not in ("sm_80", "sm_90", "sm_100", "sm_103") or not launch.block:
        return None
    warps = max(1, math.ceil(math.prod(launch.block) / 32))
    limits = [32, 64 // warps]
    if launch.registers:
        limits.append(4 * (512 // (8 * math.ceil(launch.registers / 8))) // warps)
    if launch.shared_bytes and hardware.shared_bytes:
        limits.append((hardware.shared_bytes + 1024) // (launch.shared_bytes + 1024))  # 1 KiB a block is reserved
    return max(1, min(limits))


def _waves(launch: Launch, hardware: Hardware) -> float | None:
    resident = _resident_blocks(launch, hardware)
    return math.prod(launch.grid) / (resident * hardware.cores) if resident and launch.grid else None


def _launched(binaries: list[Binary], launches: list[Launch]) -> list[Binary]:
    names = {launch.name for launch in launches}
    return [binary for binary in binaries if binary.name in names] or binaries


def _name(name: str) -> str:
    return " ".join(name.split())[:60]


def _shape_line(shape: ShapeResult, hardware: Hardware) -> str:
    rates = f"{figure(shape.bytes / shape.time_us / 1e3)} GB/s"
    if shape.flops:
        scale, unit = (1e3, "GFLOP/s") if hardware.kind == "cpu" else (1e6, "TFLOP/s")
        rates += f", {figure(shape.flops / shape.time_us / scale)} {unit}"
    return (
        f"{shape_label(shape.shape)}: {figure(shape.time_us)} µs, "
        f"{_efficiency(shape):.0%} of the floor's speed ({figure(shape.floor_us)} µs), {rates}"
    )


def _launch_line(launch: Launch, hardware: Hardware) -> str:
    facts = [f"{figure(launch.time_us)} µs" + f" in {launch.count} launches" * (launch.count > 1)]
    if launch.grid and launch.block:
        facts.append(f"{math.prod(launch.grid)} blocks of {math.prod(launch.block)} threads")
    if launch.registers:
        facts.append(f"{launch.registers} registers")
    if launch.shared_bytes:
        facts.append(f"{launch.shared_bytes} B shared")
    if launch.occupancy:
        facts.append(f"occupancy {launch.occupancy:.0%}")
    if waves := _waves(launch, hardware):
        facts.append(f"{waves:.2f} waves at {_resident_blocks(launch, hardware)} blocks an SM")
    return f"{_name(launch.name)}: {', '.join(facts)}"


def _binary_line(binary: Binary) -> str:
    facts = [] if binary.registers is None else [f"{binary.registers} registers"]
    if binary.spill_bytes is not None:
        facts.append(f"{binary.spill_bytes} B of spills and stack" if binary.spill_bytes else "no spills")
    commonest = sorted(binary.instructions.items(), key=lambda item: -item[1])[:10]
    facts += [f"{count} {_name(name)}" for name, count in commonest]
    return f"{_name(binary.name)} for {binary.arch}: {', '.join(facts)}"
