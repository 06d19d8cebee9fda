import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import source

from warpwright.agent import knobs
from warpwright.agent.tuner import Effort, tune
from warpwright.records import Source, Trial

EFFORT = Effort(configurations=48, batch=8, seconds=60)


def declared(space, table="{}", time_us=1):
    return source(time_us, f"KNOBS = {space}\nTUNED = {table}  # é\n")


def test_a_small_space_is_swept_whole_and_each_shape_gets_its_winner(evaluator):
    original = declared(
        {"a": [1, 2, 3], "b": ["x", "y"]}, time_us="9 / (k['a'] != 3) - 4 * (k['a'] == n) - (k['b'] == 'y')"
    )
    tuning = tune(original, evaluator.sweep, EFFORT)
    assert knobs.tuned(tuning.source) == {(1,): {"a": 1, "b": "y"}, (2,): {"a": 2, "b": "y"}}
    assert tuning.summary == "6 of 6 configurations tried, 2 failed"


def test_a_large_space_is_sampled_without_repeats_and_gets_close(evaluator):
    space = {name: [1, 2, 3, 4, 5, 6] for name in "abcd"}
    original = declared(space, time_us="10 + sum((v - 2 - n) ** 2 for v in k.values())")
    tuning = tune(original, evaluator.sweep, EFFORT)
    tried = [tuple(config.values()) for batch in evaluator.swept for config in batch]
    assert len(tried) == len(set(tried)) <= 49
    assert evaluator.evaluate(tuning.source).score_us < 13 < 25 < evaluator.evaluate(original).score_us


def test_a_gain_within_the_noise_changes_nothing(evaluator):
    assert tune(declared({"a": [1, 2]}, time_us="1000 - k['a']"), evaluator.sweep, EFFORT).source is None


def test_a_deadline_ends_it_after_one_batch(evaluator):
    tune(declared({"a": list(range(40))}), evaluator.sweep, EFFORT, deadline=0)
    assert len(evaluator.swept) == 1


@pytest.mark.parametrize("key", ["print('x')", "[1]", "torch.Size([1])", "1e999", "(" * 500, "1}\nimport os\n{1", None])
def test_a_key_that_is_no_plain_literal_is_never_written(key):
    def sweep(_, configurations):
        return [Trial(knobs=c, times_us=[1.0 if c else 9.0], keys=[key]) for c in configurations]

    assert tune(declared({"a": [1, 2]}), sweep, EFFORT).source is None


@pytest.mark.parametrize("text", ["KNOBS = make()\nTUNED = {}", "KNOBS = {'a': [1, 2]}", "KNOBS = {", "KNOBS = 3\0"])
def test_knobs_that_cannot_be_read_or_written_are_no_knobs(text):
    assert knobs.space(Source(files={"kernel.py": text})) == {}


scalars = st.integers() | st.booleans() | st.text(max_size=5) | st.floats(allow_nan=False, allow_infinity=False)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.dictionaries(st.tuples(scalars, scalars), st.dictionaries(st.text(max_size=3), scalars), max_size=3))
def test_writing_a_table_changes_nothing_else(table):
    original = Source(files={"kernel.py": "# é\x0c\r\nKNOBS = {}\né = 1; TUNED: dict = {}  # é\nx = 1\n"})
    written = knobs.with_tuned(original, table)
    assert knobs.tuned(written) == table
    assert knobs.with_tuned(written, {}) == original


def test_inherited_values_do_not_hide_a_changed_knob():
    table = {(1,): {"kept": 2, "changed": 2, "gone": 2}, (2,): {"changed": 1}}
    parent = declared({"kept": [1, 2], "changed": [1, 2], "gone": [1, 2]}, table)
    child = declared({"kept": [1, 2], "changed": [8, 2, 1], "new": [1, 2]}, table | {(3,): {"new": 2}})
    assert knobs.tuned(knobs.without_stale_tuning(child, [parent])) == {(1,): {"kept": 2}, (3,): {"new": 2}}
    assert knobs.without_stale_tuning(parent, [parent]) == parent
