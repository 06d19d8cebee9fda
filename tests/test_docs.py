"""The manual cannot drift from the program.

- Each `$ ` line of a `console` block is run, in a folder of its page's own whose store holds a search of nvfp4-gemv on
  the CPU. `ID` stands for that search's best, and a `python` block that begins `# NAME.py` is saved there first.
- Each `warpwright` command of a `sh` or unmarked block must parse.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest
import typer

from warpwright.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)


def pages(condition=lambda page: True):
    return pytest.mark.parametrize("page", list(filter(condition, PAGES)), ids=lambda page: page.stem)


def blocks(page, *languages):
    return [text for language, text in FENCE.findall(page.read_text()) if language in languages]


def lines(page, *languages):
    return [line.strip() for text in blocks(page, *languages) for line in text.replace("\\\n", " ").splitlines()]


def prose(page):
    return FENCE.sub("", page.read_text())


def long_options(name):
    return {option for parameter in COMMANDS[name].params for option in parameter.opts if option.startswith("--")}


def invocations(line):
    """The arguments of each `warpwright` command in a line of shell."""
    words = shlex.shlex(line, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    for _, group in groupby(words, lambda word: set(word) <= set("|&;<>()")):
        command = [word for word in group if not re.match(r"[A-Z_]+=", word)]
        if command[:1] == ["warpwright"]:
            yield command[1:]


def test_every_command_and_option_is_documented():
    manual = "\n".join(page.read_text() for page in PAGES)
    wanted = {f"warpwright {name}" for name in COMMANDS} | set().union(*map(long_options, COMMANDS))
    assert sorted(words for words in wanted if not re.search(rf"{words}(?![\w-])", manual)) == []


@pages()
def test_commands_parse(page):
    typed = [line[2:] for line in lines(page, "console") if line.startswith("$ ")] + lines(page, "sh", "bash", "")
    for line in (line for line in typed if "warpwright " in line):
        for name, *arguments in invocations(line):
            if not {name, *arguments} & {"--help", "-h"}:
                assert name in COMMANDS, line
                COMMANDS[name].make_context(name, arguments)
    for name, rest in re.findall(r"`warpwright ([a-z]+)([^`]*)`", prose(page)):
        assert name in COMMANDS
        assert set(re.findall(r"--[\w-]+", rest)) <= {"--help", *long_options(name)}, name


@pages()
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], link


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    programs = tmp_path_factory.mktemp("bin")
    for name, arguments in (("python", ""), ("warpwright", "-m warpwright")):
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (programs / name).chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OPENAI_", "WARPWRIGHT_"))}
    environment |= {"PATH": f"{programs}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}

    def run(line, folder):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 600}
        done = subprocess.run(["bash", "-o", "pipefail", "-c", line], cwd=folder, env=environment, **options)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        return done.stdout

    return run


@pytest.fixture(scope="module")
def searched(shell, tmp_path_factory):
    """A folder with a store, and the ID of its best."""
    folder = tmp_path_factory.mktemp("searched")
    return folder, json.loads(shell("warpwright search nvfp4-gemv --target cpu --max-time 1s --json", folder))["best"]


@pages(lambda page: blocks(page, "console"))
def test_console_blocks_run(page, shell, searched, tmp_path):
    folder, best = searched
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for text in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", text):
            (tmp_path / name[1]).write_text(text)
    typed = [line[2:] for line in lines(page, "console") if line.startswith("$ ")]
    assert typed, "a console block marks its commands with `$ `"
    for line in typed:
        shell(re.sub(r"\bID\b", best, line), tmp_path)
