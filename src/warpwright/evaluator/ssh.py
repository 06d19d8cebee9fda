"""Judges on one other machine, reached through the user's own `ssh` and its configuration."""

import os
import re
import shlex
from dataclasses import dataclass
from typing import Self

from warpwright.errors import MachineError, UsageError
from warpwright.evaluator import launch, parcel
from warpwright.evaluator.link import Pipe

SCHEME = "ssh://"

# No part can begin an option, or mean anything to the shells that `ssh` and a ProxyCommand hand it to.
_ADDRESS = re.compile(
    r"(?:(?P<user>\w[\w.-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<v6>[0-9a-f:.]+)\])(?::(?P<port>\d{1,5}))?"
    r"(?:/|(?P<python>/(?:~/)?[\w./+@ -]+))?(?:\?target=(?P<target>\w+))?",
    re.ASCII | re.IGNORECASE,
)
_OPTIONS = {
    "BatchMode": "yes",  # no command waits for input
    "ConnectTimeout": "20",
    "ServerAliveInterval": "10",
    "ServerAliveCountMax": "3",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "ClearAllForwardings": "yes",
    "RemoteCommand": "none",
}
_SSH_FAILED = 255


def is_ssh(target: str | None) -> bool:
    return (target or "").lower().startswith("ssh:")


@dataclass(frozen=True)
class Machine:
    host: str
    user: str | None
    port: str | None
    python: str
    target: str | None  # what to evaluate on, there

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = _ADDRESS.fullmatch(text[len(SCHEME) :]) if text.lower().startswith(SCHEME) else None
        if not parts or not 0 < int(parts["port"] or 22) < 65536:
            raise UsageError(
                f"{text[:200]!r} is not of the form ssh://[USER@]HOST[:PORT][/PATH/TO/python][?target=cpu]"
            )
        python = re.sub("^/~/", "./", parts["python"] or "python3")  # a command starts in the user's home
        return cls(parts["host"] or parts["v6"], parts["user"], parts["port"], python, parts["target"])

    def command(self) -> list[str]:
        options = _OPTIONS | {"User": self.user, "Port": self.port}
        given = [f"-o{name}={value}" for name, value in options.items() if value]
        return ["ssh", "-T", *given, "--", self.host, shlex.join([self.python, "-P", "-m", launch.__name__])]

    def connect(self) -> Pipe:
        try:
            return _Connection(self)
        except FileNotFoundError:
            raise MachineError("ssh:// targets need the `ssh` command: install OpenSSH's client") from None


class _Connection(Pipe):
    remote = True

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        # An agent or a ProxyCommand may need any other variable. SendEnv must not find the model's key.
        super().__init__(machine.command(), {k: v for k, v in os.environ.items() if not k.startswith("OPENAI_")})
        self.keep_alive()

    def overhear(self, line: str) -> None:
        if self.answered:  # what comes earlier is told by `explain`, if it matters
            super().overhear(line)

    def explain(self, code: int | None, complaint: str) -> str:
        host, python = self._machine.host, self._machine.python
        said = f" ({complaint})" if complaint else ""
        if self.answered:
            return f"the connection was closed{said}"
        if code == _SSH_FAILED:
            return f"cannot log in to {host}{said}: `ssh {host} true` must work, and ask nothing"
        return (
            f"{python} on {host} cannot start Warpwright{said}: install Warpwright {parcel.version()} there, on Python "
            f"3.11 or newer, and if that is not python3, name it as in ssh://{host}/~/venv/bin/python"
        )
