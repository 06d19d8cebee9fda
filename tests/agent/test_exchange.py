import pytest
from scripted import HOPPER, ScriptedEvaluator, kernel, rewrite, source

from warpwright.agent import exchange
from warpwright.agent.settings import Steering
from warpwright.errors import UsageError

PROBLEM = "nvfp4-gemv"


@pytest.fixture
def evaluator():
    return ScriptedEvaluator(hardware=HOPPER, name=PROBLEM)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my prompts"


@pytest.fixture
def ask(store, evaluator, folder, events):
    def ask(count, fresh=False, **steering):
        arguments = (PROBLEM, None, None, folder, count, Steering(**steering), events.append)
        return exchange.ask(store, evaluator.open, *arguments, fresh=fresh)

    return ask


@pytest.fixture
def tell(store, evaluator, folder, events):
    return lambda on=evaluator, **options: exchange.tell(store, on.open, folder, events.append, **options)


def answer(prompt, text):
    prompt.with_name(prompt.name.replace(".prompt.", ".reply.")).write_bytes(text.encode())


def test_rounds_of_ask_and_tell_repair_tune_and_keep_the_records(ask, tell, store, evaluator):
    first = ask(3, starter_only=True)
    answer(first.prompts[0], "\ufeff" + rewrite("1 / 0").replace("\n", "\r\n"))
    answer(first.prompts[1], rewrite("30 / k['a']", "KNOBS = {'a': [1, 2]}\nTUNED = {}"))
    second = tell(then_ask=2)
    assert evaluator.opened == 2
    assert [c.origin for c in store.candidates.lineage(second.best)] == ["shipped", "rewrite", "tuned"]
    repair, patch = (path.read_text() for path in second.prompts)
    assert "ZeroDivisionError" in repair and "(1,): {'a': 2}" in patch
    answer(second.prompts[0], rewrite(9))
    answer(first.prompts[2], rewrite(70))  # a late reply
    best = store.candidates.get(tell().best)
    assert [c.origin for c in store.candidates.lineage(best.id)] == ["shipped", "rewrite", "repair"]
    assert store.calls.transcript(best.call) == ([{"role": "user", "content": repair}], rewrite(9))
    assert len(store.runs.all()) == 1


def test_ask_needs_an_evaluator_only_for_a_start_without_a_verdict(ask, evaluator):
    first = ask(2)
    again, alone = ask(2), ask(1, starter_only=True)
    assert evaluator.opened == 1
    assert first.run == again.run != alone.run
    assert len({path.read_text() for path in first.prompts + again.prompts}) == 4
    assert "Diagnosis:" in alone.prompts[0].read_text()
    assert kernel(7).strip() in ask(1, starts={"mine": source(7)}).prompts[0].read_text()
    assert evaluator.opened == 2


def test_a_reply_is_told_once_unless_it_was_unusable(ask, tell, store, evaluator):
    [prompt] = ask(1).prompts
    answer(prompt, "pasted the wrong thing")
    tell()
    answer(prompt, rewrite(9))
    assert store.candidates.get(tell().best).score_us == pytest.approx(9)
    with pytest.raises(UsageError, match="no new reply"):
        tell()
    assert evaluator.opened == 3


def test_replies_wait_in_the_store_for_the_right_machine(ask, tell, store):
    answer(ask(1).prompts[0], rewrite(9))
    with pytest.raises(UsageError, match="on Test GPU, and this machine has Test CPU"):
        tell(ScriptedEvaluator(name=PROBLEM))
    assert store.candidates.get(tell().best).score_us == pytest.approx(9)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [("mine.reply.md", b"x", "answers no prompt"), (None, b"\xff\xfe", "UTF-8"), (None, b"x" * 2_000_000, "at most")],
    ids=["misnamed", "binary", "huge"],
)
def test_a_bad_reply_file_is_named(ask, tell, name, content, words):
    [prompt] = ask(1).prompts
    path = prompt.with_name(name or prompt.name.replace(".prompt.", ".reply."))
    path.write_bytes(content)
    with pytest.raises(UsageError, match=f"{path.name}.*{words}"):
        tell()


def test_advice_that_is_not_utf8_can_still_be_written_to_a_prompt():
    assert Steering(advice="caf\udce9 é").advice.encode() == "caf? é".encode()
