import inspect
import threading
import typing
import warnings

import torch

from warpwright.candidates.embedded.operation import Operation, _leaves, _nest

_SETTINGS = (bool, int, float, str, tuple, type(None))
# Far above rounding, TF32's included, and far below the effect of a weight that is left out.
_MAX_RELATIVE_ERROR = 5e-3


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def _positional(model: typing.Any, arguments: typing.Any, keywords: typing.Any) -> list[typing.Any]:
    """A constructor's arguments in one form, however they were passed."""
    bound = inspect.signature(model).bind(*arguments, **keywords)
    bound.apply_defaults()
    return [*bound.args, *bound.kwargs.items()]


def _agree(result: torch.Tensor, expected: torch.Tensor) -> bool:
    result, expected = result.float().nan_to_num(0, 0, 0), expected.float().nan_to_num(0, 0, 0)
    return bool(torch.dist(result.reshape(expected.shape), expected) <= _MAX_RELATIVE_ERROR * expected.norm())


def _lending(model: torch.nn.Module, function: typing.Any) -> typing.Any:
    """Turn a function of `(model, *inputs)` into one of `(weights, *inputs)`. No weights are kept between calls."""
    slots: list[tuple[str, typing.Any, str, torch.Tensor]] = []
    for name, blank in _weights(model).items():
        path, _, key = name.rpartition(".")
        part = model.get_submodule(path)
        slots.append((name, part._parameters if key in part._parameters else part._buffers, key, blank))
    lock = threading.Lock()

    def call(data: typing.Any) -> typing.Any:  # as `torch.func.functional_call`, in a fraction of its time
        with lock:
            try:
                for name, table, key, _ in slots:
                    table[key] = data[0][name]
                return function((model, *data[1:]))
            finally:
                for _, table, key, blank in slots:
                    table[key] = blank

    return call


class ModelOperation(Operation):
    """An operation whose first input stands for a KernelBench model: its parameters and buffers, by name."""

    def __init__(
        self, *names: typing.Any, model: typing.Any, arguments: list[typing.Any], any_mode: bool, **rest: typing.Any
    ) -> None:
        self._model, self._arguments = model, arguments
        example: typing.Any = self._weightless()
        example._built_from = _positional(model, arguments, {})
        ignored = ("_", "training") if any_mode else ("_",)
        self._keys = {
            name: [k for k, value in vars(part).items() if isinstance(value, _SETTINGS) and not k.startswith(ignored)]
            for name, part in example.named_modules()
        }
        self._settings = self._settings_of(example)
        super().__init__(*names, **rest)

    def data(self, model: torch.nn.Module, inputs: tuple[typing.Any, ...]) -> typing.Any:
        """What the operation takes; None for a model or a call that is not of the verified kind."""
        data = (_weights(model), *inputs)
        return data if self._settings_of(model) == self._settings and self._usable_leaves(data) is not None else None

    def _weightless(self) -> torch.nn.Module:
        with torch.device("meta"):
            model = self._model(*self._arguments)
        model.init_inputs = self._arguments
        return typing.cast(torch.nn.Module, model)

    def _settings_of(self, model: torch.nn.Module) -> list[typing.Any]:
        """All but the weights that decides what the model computes."""
        found: list[typing.Any] = [model._built_from]
        for name, part in model.named_modules():
            hooked = len(part._forward_hooks) + len(part._forward_pre_hooks)
            found += [(name, type(part), hooked)] if name else []
            found += [getattr(part, key, None) for key in self._keys.get(name, ())]
        return found

    def _as_reference(self, function: typing.Any) -> typing.Any:
        return _lending(self._weightless(), function)

    def _as_kernel(self, function: typing.Any) -> typing.Any:
        """The venue's weights never change, so a kernel may depend on them. Each new set is tried on the reference."""
        kernel, tried = _lending(self._weightless(), function), False

        def trying(data: typing.Any) -> typing.Any:
            nonlocal tried
            if tried:
                return kernel(data)
            leaves = _leaves(data, self._inputs)
            copies = [leaf.clone() if index in self._writable else leaf for index, leaf in enumerate(leaves)]
            expected, results = self._reference(_nest(copies, self._inputs)), kernel(data)
            tried = all(map(_agree, _leaves(results, self._output), _leaves(expected, self._output)))
            if not tried:
                self._verified.clear()
                self._plans.cache_clear()
                warnings.warn("the kernel is wrong for these weights, so it will not be used", stacklevel=2)
            return results if tried else expected

        return trying
