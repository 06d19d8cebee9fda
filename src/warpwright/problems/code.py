"""Run a problem's Python files as modules that nothing else can import."""

import ast
import builtins
import contextlib
import linecache
import secrets
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from warpwright.errors import UsageError


@dataclass(frozen=True)
class Script:
    place: str  # what an error calls it
    text: str


@contextlib.contextmanager
def blamed(what: str, *scripts: Script) -> Iterator[None]:
    """Turn an exception in a problem's code into one line that points into its file."""
    try:
        yield
    except (torch.OutOfMemoryError, UsageError):
        raise
    except (Exception, SystemExit) as error:
        spots = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        spots += [(str(error.filename), error.lineno)] if isinstance(error, SyntaxError) else []
        ours = [f"{place}:{line}" for place, line in spots if any(place == script.place for script in scripts)]
        cause = str(error.msg if isinstance(error, SyntaxError) else error).strip().partition("\n")[0]
        where = ours[-1] if ours else scripts[0].place
        raise UsageError(f"{where}: {what} raised {type(error).__name__}: {cause}") from error


def _parsed(script: Script) -> Iterator[ast.AST]:
    with blamed("loading it", script):
        return ast.walk(ast.parse(script.text, script.place))


class Modules:
    """Scripts that import each other by name. Venues reuse those names, so they never reach `sys.modules`."""

    def __init__(
        self,
        scripts: Mapping[str, Script],
        rewrite: Callable[[ast.Module], ast.Module] = lambda tree: tree,
        **names: Any,
    ) -> None:
        """`rewrite` changes each script before it runs, and `names` are added to its builtins."""
        self._scripts, self._rewrite = scripts, rewrite
        self._builtins = vars(builtins) | names | {"__import__": self._import}
        self._loaded: dict[str, types.ModuleType] = {}

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if name in self._scripts and not level:
            return self[name]
        return builtins.__import__(name, globals, locals, fromlist, level)

    def __getitem__(self, name: str) -> types.ModuleType:
        if name not in self._loaded:
            script = self._scripts[name]
            module = self._loaded[name] = types.ModuleType(f"warpwright_problem_{secrets.token_hex(6)}")
            vars(module).update(__file__=script.place, __builtins__=self._builtins)
            # Triton and TorchScript read a function's source, which may be in no file.
            linecache.cache[script.place] = (len(script.text), None, script.text.splitlines(True), script.place)
            # Dataclasses look their module up while they are defined. Afterwards it must not be importable, so that
            # cloudpickle sends its classes by value to a process that cannot read the file.
            sys.modules[module.__name__] = module
            try:
                with blamed("loading it", script):
                    tree = ast.fix_missing_locations(self._rewrite(ast.parse(script.text, script.place)))
                    exec(compile(tree, script.place, "exec"), vars(module))
            finally:
                del sys.modules[module.__name__]
        return self._loaded[name]

    def only_pytorch(self) -> bool:
        """Whether no script imports a library that could launch kernels of its own."""
        nodes = [node for script in self._scripts.values() for node in _parsed(script)]
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [f"{node.module}.{a.name}" for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names]
        harmless = {"torch", "numpy", "einops", *sys.stdlib_module_names, *self._scripts} - {"ctypes"}
        return all(name.partition(".")[0] in harmless and "cpp_extension" not in name for name in names)

    def function(self, module: str, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] | None = vars(self[module]).get(name)
        if not callable(function):
            raise UsageError(f"{self._scripts[module].place}: does not define {name}")
        return function
