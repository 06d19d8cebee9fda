"""The build pass: runs a candidate without a device, so that its compiles are cached before it holds one."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from warpwright.evaluator import entry
from warpwright.evaluator.channel import Channel
from warpwright.evaluator.diagnose import diagnose
from warpwright.evaluator.layout import Layout
from warpwright.evaluator.standin import Compiles, Hollow, Untraceable, pretend_gpu
from warpwright.records import Hardware, Knobs


def serve(channel: Channel, hardware: Hardware) -> None:
    (names, knobs, layouts), _ = channel.receive()
    channel.send(_build(hardware, names, knobs, layouts))


def _build(hardware: Hardware, names: list[str], knobs: Knobs, layouts: list[Layout]) -> dict[str, Any]:
    folder = Path.cwd()
    shapes = [layout.over([torch.UntypedStorage(r.size, device="meta") for r in layout.regions]) for layout in layouts]
    if hardware.kind != "cpu":
        pretend_gpu(hardware)
    compiles, hollow = Compiles(hardware), Hollow("cpu" if hardware.kind == "cpu" else "cuda")
    if any("tvm_ffi" in (folder / name).read_text(errors="replace") for name in names):
        compiles.cover_tvm_ffi()
    report: dict[str, Any] = {"import_needs_device": True, "stopped": ""}
    # Forked compiles report here too.
    with tempfile.TemporaryFile("a+", buffering=1) as failures:

        def attempt(step: Any, *args: Any) -> Any:
            hollow.operations = 0
            try:
                with hollow:
                    return step(*args)
            except BaseException as error:
                cause = error.__cause__ or error if isinstance(error, Untraceable) else error
                found = diagnose(cause, folder, names)
                report["stopped"] = report["stopped"] or found["message"]
                # Any other error may be the stand-in's fault. If it is the candidate's, the runner meets it again.
                if found["failure"] == "compile_error" and not compiles.uncertain:
                    print(json.dumps(found), file=failures)
                    shapes.clear()
            finally:
                if compiles.forked:
                    os._exit(0)

        if function := attempt(entry.load, names, knobs):
            report["import_needs_device"] = hollow.touched_device or compiles.uncertain
            for inputs in shapes:
                attempt(function, inputs)
        compiles.wait()
        failures.seek(0)
        return json.loads(line) if (line := failures.readline()) else report
