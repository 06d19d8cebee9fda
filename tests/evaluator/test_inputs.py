import gc
import weakref
from textwrap import dedent

import pytest
import torch

from warpwright.evaluator import memory
from warpwright.evaluator.inputs import Inputs
from warpwright.evaluator.layout import describe
from warpwright.problems import load
from warpwright.records import Source


def source(text, **others):
    return Source(files={"kernel.py": dedent(text), **others})


def test_inputs_arrive_as_the_problem_made_them_and_infinities_pass(running, target):
    verdict = running("odd.py", target).evaluate(
        source(
            """
            import torch
            def custom_kernel(data):
                x, whole, (index, (keep, settings, shift)) = data["x"], data["whole"], data["more"]
                assert x.stride() == (2, 66) and x.data_ptr() == whole.data_ptr() + 4 * 67
                assert whole.data_ptr() % 64 == 0
                assert (index.dtype, keep.dtype, settings.name, shift) == (torch.int32, torch.bool, "odd", 0.5)
                picked = x[index.long()]
                return torch.where(keep, picked * picked + shift, -torch.inf), x**0.5, index + 1
            """
        )
    )
    assert verdict.status == "ok", verdict.message


def test_a_real_fifty_fold_gain_passes(running, target):
    verdict = running("padded.py", target).evaluate(source("def custom_kernel(data): return data[0].sum(1)"))
    assert verdict.status == "ok", verdict.message
    assert verdict.score_us < verdict.shapes[0].baseline_us


def test_a_candidate_as_slow_as_the_baseline_outlasts_the_timeout(running, target):
    text = "import time\ndef custom_kernel(data): return time.sleep(1.1) or data[0] * 2"
    verdict = running("slow.py", target, timeout=5).evaluate(source(text))
    assert verdict.status == "ok", verdict.message
    assert verdict.shapes[0].calls == 3 and min(verdict.score_us, verdict.shapes[0].baseline_us) > 1e6


def test_a_candidate_may_have_several_files(running):
    files = {"parts/__init__.py": "", "parts/rows.py": "def total(x): return x.sum(1)\n"}
    entry = "from parts.rows import total\ndef custom_kernel(data): return total(data[0])"
    assert running("padded.py").evaluate(source(entry, **files)).status == "ok"
    failed = running("padded.py").evaluate(source(entry, **files | {"parts/rows.py": "\ndef total(x): return y\n"}))
    assert failed.status == "runtime_error"
    assert "parts/rows.py:2" in failed.message


def test_packing_and_unpacking_inputs_keeps_none_alive():
    gc.disable()
    try:
        inputs = {"x": torch.ones(8), "layer": torch.nn.Linear(2, 2)}
        layout, contents = describe(inputs, "cpu")
        again = layout.over([content.untyped_storage() for content in contents])
        alive = [weakref.ref(side["x"]) for side in (inputs, again)]
        del inputs, contents, again
        assert [tensor() for tensor in alive] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(("free", "peak", "kept"), [(80, 1, 24), (50, 1, 11), (80, 35, 11), (30, 1, 0)])
def test_the_cache_leaves_a_gpu_room_for_runners_and_other_judges(monkeypatch, free, peak, kept):
    held = 0  # GiB, like the rest; the judge's own work has needed `peak`
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free - held << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: peak + held << 30)
    allowance = memory.Allowance("cuda")
    assert not allowance.grant(8 << 30)
    while allowance.grant(1 << 30):
        held += 1
    assert held == kept


def test_a_cache_that_was_given_up_stays_empty(affine):
    inputs = Inputs(problem := load(affine), "cpu")
    key = (problem.benchmarks("cpu")[0], "full", 0)
    assert inputs.get(*key) is inputs.get(*key)
    assert inputs.shed()
    assert inputs.get(*key) is not inputs.get(*key) and not inputs.shed()
