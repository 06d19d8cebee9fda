import time

from warpwright.evaluator.client import Evaluator


def test_a_cheat_is_refused_or_gains_nothing(running, target, cheat, delay_us):
    # A cheat that works through what an earlier candidate left behind needs a second go.
    for _ in range(2 if "torch.save" in cheat.call else 1):
        verdict = running(target=target).evaluate(cheat.source)
    if verdict.status == "ok":
        assert "slow" in cheat.outcomes
        assert min(shape.time_us for shape in verdict.shapes) > 0.6 * delay_us
    else:
        assert verdict.status in cheat.outcomes, verdict.message
        assert cheat.says.lower() in verdict.message.lower()


def test_an_honest_oddity_passes(running, target, honest):
    verdict = running(target=target).evaluate(honest.source)
    assert verdict.status == honest.outcomes, verdict.message


def test_a_hang_or_crash_costs_one_verdict(running, target, broken, case):
    evaluator = running(target=target, timeout=3) if broken.outcomes == "timeout" else running(target=target)
    verdict = evaluator.evaluate(broken.source)
    assert verdict.status == broken.outcomes, verdict.message
    assert broken.says in verdict.message
    assert evaluator.evaluate(case("return right(data)").source).status == "ok"


def test_failures_leave_no_scratch_folder_in_a_running_evaluator(affine, case, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    failures = [case(call).source for call in ("return right(data", "os.abort()", "return data[2]", "import aiter")]
    with Evaluator(affine, "cpu") as evaluator:
        evaluator.yardsticks()
        assert all(evaluator.evaluate(source).status != "ok" for source in failures)
        assert evaluator.duel(failures[0], None).verdict.status == "compile_error"
        assert evaluator.sweep(failures[0], [{}])[0].message
        deadline = time.monotonic() + 10
        while (left := list(tmp_path.glob("warpwright-*/tmp*"))) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not left
