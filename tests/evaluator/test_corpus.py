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
