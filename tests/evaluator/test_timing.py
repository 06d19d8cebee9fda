import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpwright.evaluator.failure import CandidateFailure
from warpwright.evaluator.timing import Activity, Sample, attribute

# A call is kernels that follow each other: the idle time before each, its duration and its stream.
calls = st.lists(
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 500), st.integers(1, 3)), min_size=1, max_size=4),
    min_size=1,
    max_size=4,
)
quick = settings(derandomize=True, max_examples=60, deadline=None)


def record(calls):
    """An honest trace, its samples, and each call's true span."""
    trace, spans, now = [], [], 0

    def run(name, stream, duration, idle=1):
        nonlocal now
        trace.append(Activity(name, stream, now + idle, duration, {}))
        now += idle + duration

    run("spin_kernel", 0, 1)
    for kernels in calls:
        run("reduce_kernel", 0, 70, idle=300)
        run("spin_kernel", 0, 250)
        start = now + kernels[0][0]
        for idle, duration, stream in kernels:
            run("work", stream, duration, idle)
        spans.append(now - start)
        run("spin_kernel", 0, 1)
        run("spin_kernel", 0, 1)
    return trace, [Sample(1000, 10, True, 0, 10, 10) for _ in calls], spans


@quick
@given(calls, st.randoms())
def test_a_call_takes_from_its_first_activity_to_its_last(calls, random):
    trace, samples, spans = record(calls)
    random.shuffle(trace)
    attribute(trace, samples)
    assert [sample.time_us for sample in samples] == spans


@quick
@given(calls, st.data())
def test_dropping_an_activity_is_refused_or_gains_only_the_allowed_gap(calls, data):
    trace, samples, spans = record(calls)
    dropped = trace.pop(data.draw(st.integers(1, len(trace) - 1)))
    if dropped.name == "work":
        attribute(trace, samples)
        assert all(sample.time_us >= span - 15 for sample, span in zip(samples, spans, strict=True))
    else:
        with pytest.raises(CandidateFailure, match="tampered"):
            attribute(trace, samples)


@quick
@given(calls, st.data())
def test_work_during_a_flush_is_refused(calls, data):
    trace, samples, _ = record(calls)
    flush = data.draw(st.sampled_from([activity for activity in trace if activity.name == "reduce_kernel"]))
    with pytest.raises(CandidateFailure, match="outside a call"):
        attribute([*trace, Activity("early", 2, flush.start_us + 5, 3, {})], samples)
