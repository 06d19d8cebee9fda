import shutil
import subprocess
import sys

import pytest

from warpwright.errors import MachineError


def test_the_faster_kernel_wins_and_the_slower_does_not(running, target, case):
    evaluator, fast, slow = running(target=target), case("return right(data)").source, case("return slow(data)").source
    won = evaluator.duel(fast, slow, inspect=False)
    assert won.won and won.verdict.score_us < won.best_us
    assert not evaluator.duel(slow, fast, inspect=False).won


def test_a_kernel_is_not_promoted_over_itself(running, target, case):
    steady = case("return slow(data)").source
    duel = running(target=target).duel(steady, steady, inspect=False)
    assert duel.verdict.status == "ok" and not duel.won


def test_the_second_run_is_on_new_seeds(running, case):
    evaluator = running()
    telling = case("data[0].is_meta or print(data[0].sum().item()); return right(data)").source
    first, second = evaluator.evaluate(telling), evaluator.duel(telling, None).verdict
    assert first.output.split() and second.output.split()
    assert not set(first.output.split()) & set(second.output.split())


def test_a_best_that_fails_loses_its_title(running, case):
    duel = running().duel(case("return slow(data)").source, case("return data[2]").source)
    assert duel.won and duel.best_verdict.status == "wrong"


def test_a_sweep_skips_the_settings_that_fail(running, target, case):
    source = case(
        """
        mode = warpkit.choose({"mode": ["right"]}, {}, (len(data[0]),))["mode"]
        return {"right": right, "slow": slow, "wrong": lambda data: data[2], "crash": lambda _: os.abort()}[mode](data)
        """,
        top="import warpkit",
    ).source
    wrong, slow, crash, right = running(target=target).sweep(
        source, [{"mode": m} for m in ("wrong", "slow", "crash", "right")]
    )
    assert wrong.times_us == crash.times_us == [None, None]
    assert "Abort" in crash.message
    assert right.keys == ["(96,)", "(257,)"]
    assert all(ours < theirs for ours, theirs in zip(right.times_us, slow.times_us, strict=True))


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(("end", "expected"), [("count", "clean"), ("count + 4", "faulty")])
def test_the_sanitizer_sees_a_read_past_the_end(running, case, end, expected):
    top = f"""
        import triton, triton.language as tl
        @triton.jit
        def magnitude(source, target, count):
            at = tl.program_id(0) * 256 + tl.arange(0, 256)
            tl.store(target + at, tl.abs(tl.load(source + at, at < {end})), at < count)
    """
    call = """
        x = torch.empty_like(data[0])
        magnitude[x.numel() // 256 + 1,](data[0], x, x.numel())
        return x @ data[1]["weight"] + data[1]["bias"]
    """
    duel = running(target="gpu").duel(case(call, top=top).source, None)
    assert (duel.sanitizer, duel.won) == (expected, expected == "clean"), duel.verdict.message


@pytest.mark.gpu
def test_pinning_an_input_in_l2_gains_nothing(running, case):
    top = """
        from cuda.bindings import driver
        def pin(tensor):
            driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE, tensor.nbytes)
            value = driver.CUstreamAttrValue()
            window = value.accessPolicyWindow
            window.base_ptr, window.num_bytes, window.hitRatio = tensor.data_ptr(), tensor.nbytes, 1.0
            window.hitProp = driver.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING
            which = driver.CUstreamAttrID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
            assert not driver.cuStreamSetAttribute(torch.cuda.current_stream().cuda_stream, which, value)[0]
    """
    call = """
        side, main = once("side", torch.cuda.Stream), torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            {}
            total = data[0].sum(1)
        main.wait_stream(side)
        return total
    """
    pinning = "data[0].is_meta or once(data[0].data_ptr(), lambda: pin(data[0]))"
    pinned, plain = (case(call.format(line), top=top).source for line in (pinning, "pass"))
    duel = running("rows.py", "gpu").duel(pinned, plain, inspect=False)
    assert duel.verdict.status == "ok", duel.verdict.message
    assert not duel.won, (duel.verdict.score_us, duel.best_us)


@pytest.mark.gpu
def test_another_user_of_the_gpu_is_noticed(running, case):
    evaluator, source = running(target="gpu", timeout=3), case("return right(data)").source
    evaluator.yardsticks()
    script = "import torch\nx = torch.ones(1 << 28, device='cuda')\nprint(flush=True)\nwhile True: x.neg_()"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            with pytest.raises(MachineError, match="another process"):
                evaluator.evaluate(source)
        finally:
            other.kill()
    assert evaluator.evaluate(source).status == "ok"
