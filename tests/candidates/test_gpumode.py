import ast
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpwright.candidates.bundle import literal
from warpwright.candidates.gpumode import render
from warpwright.candidates.shipped_kernels import shipped
from warpwright.errors import UsageError
from warpwright.records import Source, Venue

VENUE = Venue(name="gpumode", leaderboard="nvfp4_gemv", gpu="NVIDIA")
HEADER = "#!POPCORN leaderboard nvfp4_gemv\n#!POPCORN gpu NVIDIA\n\n"

ENTRY = '''"""Doubles, in C++."""
from __future__ import annotations

import inspect
from pathlib import Path

import torch
import warpkit
from ops.helper import block

def custom_kernel(data: Undefined):
    out = torch.empty_like(data)
    warpkit.cpp((Path(__file__).parent / "csrc/twice.cpp").read_text(), "twice")(data, out, len(data))
    return out.tolist(), inspect.getsource(block), inspect.getsource(custom_kernel)[:17], warpkit._queue()
'''
OTHERS = {
    "ops/helper.py": "def block():\n    return '''\\n''' + \"\"\"µ\"\"\"\n",
    "csrc/twice.cpp": 'extern "C" void twice(float* x, float* y, int n) { while (n--) y[n] = 2 * x[n]; }\n',
}


def test_an_export_runs_without_warpwright_from_real_files(tmp_path):
    text = render(Source(files={"kernel.py": ENTRY} | OTHERS), VENUE)
    (tmp_path / "submission.py").write_text(text)
    script = """import sys; sys.modules["warpwright"] = None
import submission, torch
print(ascii(submission.custom_kernel(torch.tensor([1.0, 2.0]))))"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ast.literal_eval(done.stdout) == ([2, 4], OTHERS["ops/helper.py"], "def custom_kernel", 0)
    assert text.startswith(HEADER)
    assert text.endswith(ENTRY.partition("annotations\n")[2])
    assert OTHERS["csrc/twice.cpp"] in text
    assert "stream" not in text.lower()


def test_a_lone_file_is_exported_as_it_is_under_our_directives_alone():
    kernel = "from task import input_t\n\ndef custom_kernel(data: input_t): ...\n"
    assert render(Source(files={"kernel.py": "#!POPCORN leaderboard old\n" + kernel}), VENUE) == HEADER + kernel
    assert render(Source(files={"kernel.py": kernel}), None) == kernel


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"kernel.py": "\n# see UpStream\n"}, "kernel.py has it on line 2"),
        ({"kernel.py": "", "op.cu": "#include <iostream>"}, "op.cu has it on line 1"),
        ({"kernel.py": "", "streamk.h": ""}, "a name in this export"),
        ({"kernel.py": "import utils", "utils.py": ""}, "its own module named utils"),
        ({"kernel.py": "import warpkit\n" + "#" * 999_000}, "accepts 1,000,000"),
    ],
)
def test_what_the_venue_would_refuse_is_refused(files, message):
    with pytest.raises(UsageError, match=message):
        render(Source(files=files), VENUE)


def test_a_leaderboards_name_cannot_add_code():
    with pytest.raises(UsageError, match="cannot be the name"):
        render(Source(files={"kernel.py": ""}), Venue(name="gpumode", leaderboard="a\nimport os"))


@pytest.mark.parametrize("problem", ["nvfp4-gemv", "mxfp4-mm"])
@pytest.mark.parametrize("kind", ["cpu", "cuda", "hip"])
def test_the_shipped_contest_kernels_keep_the_venues_rules(problem, kind):
    exports = [render(source, VENUE) for source in shipped(problem, kind).values()]
    assert exports
    assert all(ast.parse(text).body for text in exports)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["'", '"', "'''", '"""', "\\", "\n", "\r", "\0", "\f", "µ", "a"])).map("".join))
def test_any_text_survives_bundling_with_its_lines(text):
    assert ast.literal_eval(literal(text)) == text
    assert literal(text).count("\n") == text.count("\n")


def test_a_task_that_times_a_graph_takes_knobs_but_no_launches_of_the_kits():
    venue = VENUE.model_copy(update={"details": {"graph": True}})
    assert "def choose" in render(Source(files={"kernel.py": "import warpkit\nwarpkit.choose\n"}), venue)
    with pytest.raises(UsageError, match="times a CUDA graph"):
        render(Source(files={"kernel.py": "import warpkit\nwarpkit.cuda\n"}), venue)
