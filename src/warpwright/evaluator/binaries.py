"""Reads registers, spills and instructions from what a candidate compiled. It runs in the sandbox."""

import os
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from warpwright.evaluator.channel import Channel
from warpwright.records import Binary, Hardware

_MAX_FILES = 12
_TELLING = re.compile(
    r"\*/\s+(?:@!?\w+\s+)?((?:\w*MMA|LD[GSL]\w*|ST[GSL]\w*|UTMA\w+|UBLK\w+|IDP|ATOM\w*|RED|F2FP)\b[\w.]*)"
)
_TELLING_AMD = re.compile(r"^\s+((?:v_mfma|v_smfma|v_dot|v_cvt_scale|global_|buffer_|scratch_|ds_)\w+)", re.MULTILINE)


def serve(channel: Channel, hardware: Hardware) -> None:
    channel.receive()
    if hardware.kind == "cuda":
        read, files = _read_nvidia, [*Path(".cache").rglob("*cuda*.o"), *Path().rglob("*.cubin")]
    else:
        read, files = _read_amd, [*Path().rglob("*.amdgcn"), *Path().glob("*-amdgcn-*.s")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # the disassembler takes 0.5 s to start
        found = [binary for binaries in pool.map(read, files[:_MAX_FILES]) for binary in binaries]
    channel.send({"binaries": list({repr(binary): binary.model_dump() for binary in found}.values())})


def _read_nvidia(path: Path) -> list[Binary]:
    from triton import knobs

    tool = Path(knobs.nvidia.cuobjdump.path)
    command = [str(tool), "--dump-resource-usage", "--dump-sass", str(path)]
    environment = os.environ | {"PATH": str(tool.parent)}  # it runs nvdisasm
    text = subprocess.run(command, capture_output=True, text=True, env=environment, check=False).stdout
    usage = {name: (int(r), int(s)) for name, r, s in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", text)}
    binaries = []
    for arch, code in _sections(r"code for (sm_\w+)", text):
        for name, body in _sections(r"Function : (\S+)", code):
            registers, stack = usage.get(name, (None, None))
            counts = dict(Counter(_TELLING.findall(body)).most_common(12))
            binaries.append(Binary(name=name, arch=arch, registers=registers, spill_bytes=stack, instructions=counts))
    return binaries


def _read_amd(path: Path) -> list[Binary]:
    """From the assembly that Triton and warpkit keep. A kernel's code follows its label, and its totals follow that."""
    text = path.read_text()
    arch = re.findall(r"-amd-amdhsa-\w*-(gfx\w+)", text)[0]
    kernel = r"^(\w+):(.*?)\.amdhsa_kernel \1$.*?; TotalNumVgprs: (\d+).*?; ScratchSize: (\d+)"
    return [
        Binary(
            name=name,
            arch=arch,
            registers=int(registers),
            spill_bytes=int(scratch),
            instructions=dict(Counter(_TELLING_AMD.findall(code)).most_common(16)),
        )
        for name, code, registers, scratch in re.findall(kernel, text, re.MULTILINE | re.DOTALL)
    ]


def _sections(heading: str, text: str) -> list[tuple[str, str]]:
    parts = re.split(heading, text)
    return list(zip(parts[1::2], parts[2::2], strict=True))


def mismatch(binaries: list[Binary], hardware: Hardware) -> str | None:
    """Say so if a function was built only for GPUs that cannot run it."""
    ours = int(hardware.arch.removeprefix("sm_"))

    def runs(arch: str) -> bool:
        number = int(re.sub(r"\D", "", arch) or 0)
        return number == ours if arch.endswith("a") else number <= ours

    runnable = {binary.name for binary in binaries if runs(binary.arch)}
    if foreign := sorted({binary.arch for binary in binaries if binary.name not in runnable}):
        built, wanted = ", ".join(foreign), hardware.arch + "a" * (ours >= 90)
        return (
            f"architecture mismatch: the kernel is built for {built}, which {hardware.name} ({hardware.arch}) cannot "
            f"run. Build it for {wanted}, or name the GPU that it is meant for with --target"
        )
    return None
