"""The `module` export: a `torch.library` operation that uses the kernel only on calls that were verified."""

import keyword
import shlex
from typing import Any

from warpwright.candidates.adapters import MODEL_ADAPTER, WEIGHT_ADAPTER
from warpwright.candidates.bundle import embedded, standalone, table
from warpwright.candidates.order import Draft, Order, identifier
from warpwright.candidates.references import reference_files
from warpwright.errors import UsageError
from warpwright.records import ENTRY, Source, digest

_FILE = '''"""{title}. It is candidate {id}, made for {architecture}.

The kernel serves the calls in VERIFIED. Other shapes, strides, dtypes, scalars and devices go to the reference, as do
calls that need a gradient. `uses_kernel` tells which. Call each shape once before capturing a graph.
"""

{helpers}

KERNEL = {kernel}

REFERENCE = {reference}

# The inputs and outputs of each call. A tensor is (dtype, size, stride), and for an input its offset in bytes.
VERIFIED = [
{verified}]

{start}(
    "{name}_{version}",
    unpack(KERNEL),
    unpack(REFERENCE),
    architecture={architecture!r},
    any_stream={any_stream},
    inputs={inputs!r},
    output={output!r},
    verified=VERIFIED,{more}
)
op = _operation.op  # takes the tensors and scalars as one flat list of arguments
forget = _operation.forget


{interface}'''
_FUNCTION = """def {name}({arguments}):
    return _operation({data})


def uses_kernel({arguments}):
    return _operation.uses_kernel({data})
"""
_MODEL_START = """Model = Private(unpack(REFERENCE)).load("_problem").Model
_operation = ModelOperation"""
_MODEL = '''class ModelNew(Model):
    """Has the constructor and the state of the problem's Model."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self._built_from = _positional(Model, arguments, keywords)

    def forward(self, *inputs, **keywords):
        data = None if keywords else _operation.data(self, inputs)
        return super().forward(*inputs, **keywords) if data is None else _operation(data)

    def uses_kernel(self, *inputs):
        data = _operation.data(self, inputs)
        return data is not None and _operation.uses_kernel(data)
'''
_TAKEN = {"op", "forget", "uses_kernel", "unpack", "Private", "Operation", "KERNEL", "REFERENCE", "VERIFIED"}

# Calls the module as a model would: after another layer with other weights, and on a GPU from a captured graph.
_PROBE = '''import exported
import torch

CAPTURE = {capture}
_graphs, _other_layers, _trained = {{}}, {{}}, []


def _call(leaves):
    data = exported._nest(list(leaves), exported._operation._inputs)
    if not exported._operation.uses_kernel(data):
        raise RuntimeError("the module would not use the kernel: the problem's shapes or scalars differ between calls")
    return exported._operation(data)


def _rehearse(leaves, kinds, blank):
    """A call that leaves the real inputs as they are."""
    copies = list(leaves)
    for index, (leaf, kind) in enumerate(zip(leaves, kinds)):
        if kind in ("writable", blank):
            storage = leaf.untyped_storage().clone()
            storage = storage.fill_(0) if kind == blank else storage
            copies[index] = leaf.new_empty(0).set_(storage, leaf.storage_offset(), leaf.shape, leaf.stride())
    _call(copies)
    return copies


def custom_kernel(data):
    kinds, leaves = exported._operation._kinds, exported._leaves(data, exported._operation._inputs)
    weights = tuple(leaf.shape for leaf, kind in zip(leaves, kinds) if kind == "constant")
    if weights and weights not in _other_layers and not _trained:
        _other_layers[weights] = _rehearse(leaves, kinds, "constant")
    if not CAPTURE:
        return _call(leaves)
    key = tuple((x.data_ptr(), x.shape, x.stride()) if torch.is_tensor(x) else repr(x) for x in leaves)
    if key not in _graphs:
        _rehearse(leaves, kinds, None)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            _graphs[key] = graph, _call(leaves), leaves  # repacked constants last as long as the originals
    graph, output, _ = _graphs[key]
    graph.replay()
    return output
'''
# A model gets trained weights first: as they are drawn, a norm's are ones and zeros, which a kernel can leave out.
_MODEL_PROBE = """

_flat = custom_kernel


def custom_kernel(data):
    given, *inputs = data
    if not _trained:
        model = exported.ModelNew(*given.init_inputs).to(next(filter(torch.is_tensor, inputs)).device, torch.float32)
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.3 * (float(weight.abs().mean()) or 1))
        if not model.uses_kernel(*inputs):
            raise RuntimeError("the module would not use the kernel: its model differs from the problem's")
        writable = [kind == "writable" for kind in exported._operation._inputs[1:]]
        model(*[value.clone() if copy else value for value, copy in zip(inputs, writable)])
        if not model.uses_kernel(*inputs):
            raise RuntimeError("the kernel is right only for the weights that the venue draws")
        _trained.append(model)
    return _flat((exported._weights(given), *inputs))
"""
_TRAINING = (
    "This model acts otherwise after eval(), and the kernel was verified in training mode: it serves that mode alone, "
    "and need not update running statistics."
)
_NO_CAPTURE = "The module uses the kernel on the default stream only, and the reference on others and in a CUDA graph"


def render(order: Order, checked: bool) -> Draft:
    """`checked` is whether the draft will be evaluated: only then can it be known that a graph captures the kernel."""
    if not order.brief.forms:
        raise UsageError(f"a module needs a kernel that was verified on its device, and {order.id} was not")
    if order.hardware.kind == "cpu":
        return _draft(order, any_stream=True)
    if checked:
        cautious = _draft(order, any_stream=False, note=f"{_NO_CAPTURE}, where the kernel failed.")
        return _draft(order, any_stream=True, fallback=cautious)
    if order.mentions(r"<<<|LaunchKernel|CUDAGraph|default_stream|cublas"):
        return _draft(order, any_stream=False, note=f"{_NO_CAPTURE}, where the kernel was not tried.")
    return _draft(order, any_stream=True)


def _draft(order: Order, *, any_stream: bool, note: str = "", fallback: Draft | None = None) -> Draft:
    name = identifier(order.brief.name)
    calls = [{part: _split(form[part], order) for part in ("inputs", "output")} for form in order.brief.forms]
    inputs, output = ({repr(call[part][0]): call[part][0] for call in calls} for part in ("inputs", "output"))
    if len(inputs) > 1 or len(output) > 1:
        raise UsageError(
            f"an operation has one signature, and the tensors of {order.brief.name} vary in number or kind"
        )
    if not all(any("tensor" in leaf for leaf in calls[0][part][1]) for part in ("inputs", "output")):
        raise UsageError(f"an operation takes and returns tensors, and {order.brief.name} does not")
    rows = (f"    ({_leaves(call['inputs'][1], True)},\n     {_leaves(call['output'][1], False)}),\n" for call in calls)
    model = order.brief.forms[0]["inputs"].get("tuple", [{}])[0].get("model")
    helpers = embedded("unpack", "private", "operation", *["model"] * bool(model))
    [like], [result], files = inputs.values(), output.values(), standalone(order.source, order.brief.venue)
    shadows = keyword.iskeyword(name) or name in _TAKEN or f"import {name}\n" in helpers or f"{name}(" in helpers
    name = f"{name}_op" if shadows else name
    if model:
        files |= {ENTRY: WEIGHT_ADAPTER} if files[ENTRY] == MODEL_ADAPTER else {}
        settings = {"model": "Model", "arguments": model["arguments"], "any_mode": model["any_mode"]}
        more = "".join(f"\n    {key}={value}," for key, value in settings.items())
        kind = {"title": "A PyTorch module: `ModelNew`", "start": _MODEL_START, "more": more, "interface": _MODEL}
    else:
        arguments, data = ("*inputs", "inputs") if order.takes_tuple else ("data", "data")
        title, interface = f"A PyTorch operation: `{name}({arguments})`", _FUNCTION
        interface = interface.format(name=name, arguments=arguments, data=data)
        kind = {"title": title, "start": "_operation = Operation", "more": "", "interface": interface}
    fields = {
        "name": name,
        "id": order.id,
        "architecture": order.hardware.arch,
        "kernel": table(files),
        "reference": table(reference_files(order.brief)),
        "verified": "".join(dict.fromkeys(rows)),
        "any_stream": any_stream,
        "inputs": like,
        "output": result,
        **kind,
    }
    text = _FILE.format(**fields, helpers=helpers, version=digest(fields)[:8])
    calling = _PROBE.format(capture=fallback is not None) + _MODEL_PROBE * bool(model)
    probe = Source(files={ENTRY: calling, "exported.py": text})
    usable = order.path.stem.isidentifier()
    command = f"from {order.path.stem if usable else 'MODULE'} import {'ModelNew' if model else name}"
    notes = [note] if note else []
    notes += [_TRAINING] if model and not model["any_mode"] else []
    notes += [] if usable else [f"Python cannot import {shlex.quote(order.path.name)} by that name: rename it."]
    return Draft(text, command, notes, probe, fallback)


def _split(form: dict[str, Any], order: Order) -> tuple[Any, list[dict[str, Any]]]:
    """A form's nesting, with the kind of each leaf in its place, and the leaves."""
    if "object" in form:
        raise UsageError(
            f"an operation takes tensors and scalars and returns tensors, and {order.brief.name} has a {form['object']}"
        )
    if "tensor" in form or "scalar" in form:
        return form.get("role") or form["scalar"], [form]
    [(kind, items)] = (pair for pair in form.items() if pair[0] != "model")
    parts = [_split(item, order) for item in (items.values() if kind == "dict" else items)]
    likes = [like for like, _ in parts]
    like = dict(zip(items, likes, strict=True)) if kind == "dict" else tuple(likes) if kind == "tuple" else likes
    return like, [leaf for _, leaves in parts for leaf in leaves]


def _leaves(leaves: list[dict[str, Any]], offsets: bool) -> str:
    def text(leaf: dict[str, Any]) -> str:
        if "scalar" in leaf:
            return repr(leaf["value"])
        offset = f", {int(leaf['offset'])}" * offsets
        return f"(torch.{identifier(leaf['tensor'])}, {tuple(leaf['size'])}, {tuple(leaf['stride'])}{offset})"

    return f"[{', '.join(map(text, leaves))}]"
