import builtins
import importlib.machinery
import pathlib
import sys
import types
import typing
import uuid


class Private:
    """Imports a folder's modules under a name of their own, so that they meet no others of the same names."""

    def __init__(self, folder: pathlib.Path, kit: "Private | None" = None) -> None:
        """With `kit`, that one's `warpkit` is used, and with it what it has compiled."""
        self._name = f"_kernel_{uuid.uuid4().hex}"
        roots = [folder, folder / "solution"]
        owners = {path.relative_to(root).parts[0]: self for root in roots for path in root.rglob("*.py")}
        self._owners = {name.removesuffix(".py"): owner for name, owner in owners.items()}
        if kit and "warpkit" in self._owners:
            self._owners["warpkit"] = kit
        sys.modules[self._name] = types.ModuleType(self._name)
        sys.modules[self._name].__path__ = [str(root) for root in roots]
        sys.meta_path.insert(0, self)

    def load(self, module: str) -> typing.Any:
        return importlib.import_module(f"{self._name}.{module}")

    def close(self) -> None:
        sys.meta_path.remove(self)
        for name in [name for name in list(sys.modules) if name.startswith(self._name)]:
            del sys.modules[name]

    def find_spec(self, name: str, path: typing.Any = None, target: object = None) -> typing.Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name.startswith(self._name) else None
        if spec and spec.loader:
            vars(spec.loader)["create_module"] = self._create
        return spec

    def _create(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        module = types.ModuleType(spec.name)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        return module

    def _import(
        self,
        name: str,
        globals: typing.Any = None,
        locals: typing.Any = None,
        fromlist: typing.Any = (),
        level: int = 0,
    ) -> typing.Any:
        top = name.partition(".")[0]
        if level or top not in self._owners:
            return __import__(name, globals, locals, fromlist, level)
        found = __import__(f"{self._owners[top]._name}.{name}", fromlist=fromlist)
        return found if fromlist else self._owners[top].load(top)
