import gc
import weakref
from textwrap import dedent

import torch

from warpwright.evaluator.layout import describe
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
