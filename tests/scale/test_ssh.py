import getpass
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from drill import KEY, Search, below, end, free_port, gone, listening, until
from hypothesis import given, settings
from hypothesis import strategies as st

from warpwright import api
from warpwright.errors import MachineError, UsageError
from warpwright.evaluator import parcel
from warpwright.evaluator.ssh import Machine

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not SSHD:
        pytest.skip("needs sshd, from Debian's openssh-server")
    folder, port = tmp_path_factory.mktemp("ssh"), free_port()
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # Debian's service makes it, and sshd will not run as root without
    imports = os.pathsep.join(map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))))
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        "StrictModes no\nUsePAM no\nPasswordAuthentication no\nAcceptEnv OPENAI_*\n"
        f"SetEnv RENTAL_API_KEY={KEY} PYTHONPATH={imports}\n"
        'ForceCommand printf "Welcome!"; eval "$SSH_ORIGINAL_COMMAND"\n'
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host rented\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {folder}/user\n"
        f"IdentityAgent none\nUserKnownHostsFile {folder}/known\nSendEnv OPENAI_*\n"
    )
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n')
    (folder / "ssh").chmod(0o755)
    process = psutil.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", folder / "log"])
    try:
        until(lambda: listening(port))
        yield SimpleNamespace(process=process, folder=folder, target=f"ssh://rented{sys.executable}?target=cpu")
    finally:
        end(process)


@pytest.fixture
def sshd(server, monkeypatch):
    """`ssh` is the real one, reading the test's configuration in place of the user's."""
    monkeypatch.setenv("PATH", f"{server.folder}:{os.environ['PATH']}")
    return server


def session(judge):
    """The sshd process that holds the judge's connection."""
    return next(parent for parent in judge.parents() if parent.name().startswith("sshd"))


def test_a_search_survives_a_dropped_connection(sshd, tmp_path):
    with Search(tmp_path, 3, "--target", sshd.target) as search:
        search.answering.set()
        search.until(lambda: below(sshd.process, "sleep"))
        [judge] = below(sshd.process, "warpwright.evaluator.server")
        family = [judge, *judge.children(recursive=True)]
        assert KEY not in str([judge.environ(), judge.parent().environ().get("OPENAI_API_KEY")])
        search.problem.write_text("")  # so the next judge can have only the copy that is sent
        session(judge).kill()
        until(lambda: all(map(gone, family)))
        search.finish()
    assert "Lost rented" in search.notes and "Evaluating on rented again" in search.notes
    until(lambda: not below(sshd.process, "warpwright"))


def start(target, tmp_path):
    return api.ask("ue8m0-pack", tmp_path / "prompts", 1, None, api.Where(target=target), db=tmp_path / "s.db")


def test_another_version_is_refused(sshd, tmp_path, monkeypatch):
    monkeypatch.setattr(parcel, "version", lambda: "0.0.1+abc")
    with pytest.raises(UsageError, match=r"other machine has Warpwright .* and this one 0\.0\.1\+abc"):
        start(sshd.target, tmp_path)


def test_a_machine_without_warpwright_says_what_to_install(sshd, tmp_path):
    with pytest.raises(MachineError, match=r"no such/python on rented cannot start Warpwright .* install Warpwright"):
        start("ssh://rented/no such/python", tmp_path)


def test_a_refused_login_is_one_error(sshd, tmp_path, capfd):
    with pytest.raises(MachineError, match=r"cannot log in to rented .*Connection refused"):
        start(f"ssh://rented:{free_port()}", tmp_path)
    assert capfd.readouterr() == ("", "")


def test_an_address_names_user_port_python_and_target():
    assert Machine.parse("ssh://me@[::1]:2222/~/my env/bin/python?target=h100") == Machine(
        "::1", "me", "2222", "./my env/bin/python", "h100"
    )
    assert Machine.parse("ssh://Box-1.example/") == Machine("Box-1.example", None, None, "python3", None)


@pytest.mark.parametrize(
    "rest",
    ["", "-oProxyCommand=x", "-l@box", "box;x", "box x", "box\n", "$(x)", "box:0", "box:99999", "me:pw@box", "box/`x`"],
)
def test_an_address_that_could_mean_anything_else_is_refused(rest):
    with pytest.raises(UsageError, match="is not of the form"):
        Machine.parse(f"ssh://{rest}")


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"-@:/~ '\";$%=\n", "box", "22", "-o", "?target=cpu"]), max_size=7).map("".join))
def test_no_address_becomes_an_option_or_shell_code(rest):
    try:
        machine = Machine.parse(f"ssh://box{rest}")
    except UsageError:
        return
    *options, dashes, host, command = machine.command()
    assert dashes == "--" and not set(host + "".join(options)) & set(" '\";$%\n")
    assert shlex.split(command) == [machine.python, "-P", "-m", "warpwright.evaluator.launch"]
    assert not machine.python.startswith("-")
