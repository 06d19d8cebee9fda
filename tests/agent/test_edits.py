import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from warpwright.candidates.edits import MAX_REPLY_CHARS, EditError, apply, labelled
from warpwright.records import Source

TEXT = "import torch\n\nn = 1\nm = 16\n\n\ndef custom_kernel(data):\n    x = data\n    x = data\n    return x * n\n"
PARENT = Source(files={"kernel.py": TEXT})
NEW = "import torch\n\n\ndef custom_kernel(data):\n    return data\n"
quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def edit(search, replacement):
    return f"<<<<<<< SEARCH\n{search}\n=======\n{replacement}\n>>>>>>> REPLACE\n"


def block(text, info="python"):
    return f"```{info}\n{text}```\n"


def entry(reply, parent=PARENT):
    return apply(reply, parent).files["kernel.py"]


@pytest.mark.parametrize(
    "reply",
    [
        block(NEW),
        block(NEW, ""),
        "\ufeff" + block(NEW).replace("\n", "\r\n"),
        "**kernel.py**\n\n" + block(NEW),
        block("x = 1\n") + block(NEW) + block("python kernel.py\n", "sh"),
        block(NEW.replace("data\n", "draft\n")) + "Better:\n" + block(NEW),
        "kernel.py\n" + block(NEW) + "kernel.py\n" + block("# and so on\n"),
        "<think>\n" + block(TEXT + "#\n") + "</think>\n" + block(NEW),
        edit("n = 1", "n = 9") + "</think>\n" + block(NEW),
        "1. The file:\n" + "".join(f"   {line}\n" for line in block(NEW).splitlines()),
    ],
)
def test_the_final_whole_file_is_taken(reply):
    assert entry(reply) == NEW


@pytest.mark.parametrize(
    "reply",
    [
        edit("n = 1", "n = 2"),
        edit("n = 1  ", "n = 2"),
        edit("n = 1", "n = 2").replace("\n", "\r\n"),
        block(edit("n = 1", "n = 2")),
        block("kernel.py\n" + edit("n = 1", "n = 2")),
        edit("n = 1", "n = 3") + edit("n = 3", "n = 2"),
        block("def custom_kernel(data):\n    ...\n") + edit("n = 1", "n = 2"),
    ],
)
def test_an_edit_applies(reply):
    assert entry(reply) == TEXT.replace("n = 1", "n = 2")


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("", "empty"),
        ("I would use shared memory.", "no edit and no code block"),
        (block("x = 1\n"), "no edit and no code block"),
        ("<think>\n" + block(NEW), "still reasoning"),
        ("```python\n" + NEW, "ends inside a code block"),
        (edit("n = 1", "n = 2") + "<<<<<<< SEARCH\nm = 16\n=======\nm", "ends inside an edit"),
        ("<<<<<<< SEARCH\nn = 1\n>>>>>>> REPLACE\n", "exactly one ======="),
        (edit("n = 1", "n = 2") + edit("k = 3", "k = 4"), "edit 2, starting 'k = 3', is not in the source"),
        (edit("    x = data", "    x = 0"), "occurs 2 times"),
        (edit("", "x"), "no SEARCH text"),
        (edit("n = 1", "n = 1  "), "changes nothing"),
        (block(TEXT), "changes nothing"),
        ("other.py\n" + edit("n = 1", "n = 2"), "other.py, which does not exist"),
        ("../up.py\n" + block("x = 1\n"), "not a plain relative file name"),
        ("/etc/x.py\n" + block("x = 1\n"), "not a plain relative file name"),
        pytest.param("x" * (MAX_REPLY_CHARS + 1), "longer than", id="huge"),
    ],
)
def test_an_unusable_reply_says_why(reply, reason):
    with pytest.raises(EditError, match=reason):
        apply(reply, PARENT)


def test_whole_lines_match_before_parts_of_lines():
    parent = Source(files={"kernel.py": "n = 1\nn = 16\n"})
    assert entry(edit("n = 1", "n = 2"), parent) == "n = 2\nn = 16\n"
    assert entry(edit("16", "32"), parent) == "n = 1\nn = 32\n"


def test_an_empty_replacement_removes_the_lines():
    assert entry("<<<<<<< SEARCH\nm = 16\n=======\n>>>>>>> REPLACE") == TEXT.replace("m = 16\n", "")


def test_several_files():
    first = apply("ops.cu\n" + block("// one\n", "cuda") + block(NEW + "open('ops.cu')\n"), PARENT)
    assert first.files["ops.cu"] == "// one\n"
    assert apply(edit("// one", "// two"), first).files == first.files | {"ops.cu": "// two\n"}
    assert apply(block(NEW + "load('ops.cu')\n"), first).files.keys() == {"kernel.py", "ops.cu"}
    assert apply(block(NEW), first).files == {"kernel.py": NEW}


def test_labels_are_read_outside_the_reasoning():
    assert labelled("<think>IDEA: draft</think>\n**IDEA:** wider   loads\n", "IDEA") == "wider loads"
    assert labelled("nothing", "RULE") == ""


line = st.text("ab (*.\\[$#\té", max_size=8).map(str.rstrip)


@quick
@given(st.lists(line, min_size=1, max_size=8), st.lists(line, min_size=1, max_size=4), st.data())
def test_an_edit_replaces_exactly_its_lines(lines, replacement, data):
    lines = [f"{number}:{text};" for number, text in enumerate(lines)]
    start = data.draw(st.integers(0, len(lines) - 1))
    end = data.draw(st.integers(start + 1, len(lines)))
    pad, reply_end, parent_end = (data.draw(st.sampled_from(s)) for s in (["", " \t"], ["\n", "\r\n"], ["\n", "\r\n"]))
    assume(replacement != [""])
    reply = edit("\n".join(text + pad for text in lines[start:end]), "\n".join(replacement)).replace("\n", reply_end)
    parent = Source(files={"kernel.py": parent_end.join([*lines, ""])})
    assert entry(reply, parent) == "\n".join([*lines[:start], *replacement, *lines[end:], ""])


@quick
@given(st.lists(line, max_size=6), st.text("abc .,\n", max_size=40), st.text("abc .,\n", max_size=40))
def test_a_whole_file_survives_any_prose_around_it(lines, before, after):
    text = NEW + "".join(f"{text}\n" for text in lines)
    assert entry(f"{before}\n{block(text)}{after}") == text


@quick
@given(st.data())
def test_a_reply_cut_inside_its_code_never_applies(data):
    reply = data.draw(st.sampled_from([block(NEW), edit("n = 1", "n = 2")]))
    with pytest.raises(EditError):
        apply(reply[: data.draw(st.integers(0, len(reply) - 2))], PARENT)


PIECES = [
    "```",
    "```python",
    "<<<<<<< SEARCH",
    "=======",
    ">>>>>>> REPLACE",
    "<think>",
    "</think>",
    "n = 1",
    "a.py",
    NEW,
]


@quick
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=6), max_size=14))
def test_any_reply_gives_a_changed_source_or_an_edit_error(pieces):
    try:
        assert apply("\n".join(pieces), PARENT) != PARENT
    except EditError as error:
        assert str(error)
