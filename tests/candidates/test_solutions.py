"""Each venue's solution is evaluated as it is, and goes back out in a venue's format."""

import json
import re

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from warpwright.candidates import kernelbench, solution_json
from warpwright.candidates.definition import allocator
from warpwright.candidates.files import read, read_source
from warpwright.candidates.formats import FORMATS
from warpwright.errors import UsageError
from warpwright.records import Source, Venue

RETURNS = "import torch\n{0}\n\ndef run(x, factor):\n    return torch.cat([scaled(x, factor), x]), x.sum(1)\n"
HELPER = "def scaled(x, factor):\n    return x * factor\n"
# It adds to its outputs, which SOL-ExecBench clears.
FILLS = (
    "import torch\n\ndef run(x, factor, twice, sums):\n    twice += torch.cat([x * factor, x])\n    sums += x.sum(1)\n"
)
NATIVE = {
    "kernel.h": "void work(const float* x, float factor, float* twice, float* sums, long rows);\n",
    "kernel.cpp": """#include "kernel.h"
void work(const float* x, float factor, float* twice, float* sums, long rows) {
  for (long i = 0; i < rows * 64; i++) twice[i] = x[i] * factor, twice[rows * 64 + i] = x[i], sums[i / 64] += x[i];
}
""",
}
PYBIND = """#include <torch/extension.h>
#include "kernel.h"
static void fill(torch::Tensor x, float factor, torch::Tensor twice, torch::Tensor sums) {}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &fill); }
"""
# The same extension without PyTorch's headers, which take most of a minute to compile.
EXTENSION = """#include <Python.h>
#include "kernel.h"
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
static float* at(PyObject* t) { return (float*)PyLong_AsVoidPtr(PyObject_CallMethod(t, "data_ptr", nullptr)); }
static PyObject* run(PyObject*, PyObject* arguments) {
  PyObject *x, *twice, *sums;
  float factor;
  if (!PyArg_ParseTuple(arguments, "OfOO", &x, &factor, &twice, &sums)) return nullptr;
  work(at(x), factor, at(twice), at(sums), PyObject_Length(x));
  Py_RETURN_NONE;
}
static PyMethodDef methods[] = {{"run", run, METH_VARARGS}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "solution", nullptr, -1, methods};
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModule_Create(&module); }
"""
TVM = """#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include "kernel.h"
using T = tvm::ffi::TensorView;
void fill(T x, double factor, T twice, T sums) {
  work((float*)x.data_ptr(), factor, (float*)twice.data_ptr(), (float*)sums.data_ptr(), x.size(0));
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, fill);
"""
MODEL_NEW = """import torch

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.own_name = torch.nn.Linear(width, width)

    def forward(self, x):
        return torch.addmm(self.own_name.bias, x, self.own_name.weight.T).tanh_()
"""


def document(files, **spec):
    spec = {"target_hardware": ["LOCAL"], "entry_point": f"{next(iter(files))}::run"} | spec
    sources = [{"path": name, "content": text} for name, text in files.items()]
    return {"name": "mine", "definition": "scale_and_sum", "author": "me", "spec": spec, "sources": sources}


def passes(verdict):
    assert verdict.status == "ok", verdict.message
    return True


@pytest.mark.parametrize(
    ("line", "language"),
    [("from .helper import scaled", {"language": "python"}), ("from helper import scaled", {"languages": ["pytorch"]})],
)
def test_a_python_solution_imports_its_siblings_as_at_its_venue(sol, write, line, language):
    files = {"kernel.py": RETURNS.format(line), "helper.py": HELPER}
    assert passes(sol.evaluate(write({"s.json": document(files, destination_passing_style=False, **language)})))


def test_outputs_are_passed_in_by_default_and_sources_may_lie_beside_the_document(sol, write):
    path = write({"my try/solution.json": document({"main.py": ""}, languages=["pytorch"]), "my try/main.py": FILLS})
    assert passes(sol.evaluate(path))
    assert sol.source(path.parent) == sol.source(path) == read_source(path, sol.path)


def test_a_problems_folder_gives_its_solution_and_never_its_reference(write):
    files = {"p/reference.py": RETURNS.format(""), "p/kernel.py": "def forward(): ...\n"}
    folder = write(files).parent
    assert read(folder).files["kernel.py"] == files["p/kernel.py"]
    first = write({"p/solution_a.json": document({"main.py": FILLS}, languages=["pytorch"])})
    assert read(folder) == read(first)
    write({"p/solution_b.json": first.read_text()})
    with pytest.raises(UsageError, match="several solutions"):
        read(folder)
    submission = write({"q/submission.py": "custom_kernel = abs\n", "q/task.yml": "", "q/utils.py": ""})
    assert read(submission.parent) == read(submission)


def test_a_solution_cannot_take_in_hidden_files_or_files_from_elsewhere(write):
    path = write({"p/s.json": document({"main.py": FILLS, ".env": ""}, language="python"), "p/.env": "KEY=1"})
    with pytest.raises(UsageError, match="is hidden"):
        read(path)
    folder = write({"q/kernel.py": "custom_kernel = abs\n"}).parent
    (folder / "same.py").symlink_to("kernel.py")
    assert read(folder).files.keys() == {"kernel.py", "same.py"}
    (folder / "notes.txt").symlink_to(path)
    with pytest.raises(UsageError, match=r"notes\.txt is a link that leads out"):
        read(folder)


def test_a_binding_a_header_and_a_kernel_are_built_as_one_extension(sol, write):
    assert passes(sol.evaluate(write({"s.json": document({"main.cpp": EXTENSION} | NATIVE, languages=["cuda_cpp"])})))


def test_a_folder_with_a_binding_goes_back_out_as_it_came(sol, write):
    files = {"main.cpp": PYBIND} | NATIVE
    folder = write({f"op/{name}": text for name, text in files.items()}).parent
    for render in (solution_json.flashinfer, solution_json.sol):
        exported = json.loads(render(sol.order(sol.source(folder))).text)
        assert {source["path"]: source["content"] for source in exported["sources"]} == files
        assert exported["spec"]["entry_point"] == "main.cpp::run"
        assert (exported["spec"]["binding"], exported["spec"]["destination_passing_style"]) == ("torch", True)


def test_tvm_ffi_is_the_default_binding_and_sol_has_none_such(sol, write):
    pytest.importorskip("tvm_ffi")
    path = write({"s.json": document({"main.cc": TVM} | NATIVE, language="cpp")})
    assert passes(sol.evaluate(path))
    with pytest.raises(UsageError, match="does not let Python build an extension"):
        solution_json.sol(sol.order(sol.source(path)))


@pytest.mark.parametrize("render", [solution_json.flashinfer, solution_json.sol])
def test_a_candidate_of_several_files_is_a_solution_for_both_venues(sol, write, render):
    entry = RETURNS.format("import warpkit\nfrom ops.helper import scaled")
    entry += "\ndef custom_kernel(data):\n    assert warpkit.choose({'a': [1]}, {0: {'a': 2}}, 0) == {'a': 2}\n"
    source = Source(
        files={"kernel.py": entry + "    return run(*data)\n", "ops/helper.py": HELPER, "ops/__init__.py": ""}
    )
    draft = render(sol.order(source, "my solution.json"))
    assert passes(sol.evaluate(write({"out.json": draft.text})))
    assert all(source["content"] for source in json.loads(draft.text)["sources"])
    assert "import warpwright" not in draft.text and "nvrtc" not in draft.text
    assert "'my solution.json'" in draft.command


def test_an_edited_adapter_is_exported_with_its_edit(sol, write):
    source = sol.source(write({"s.json": document({"main.py": FILLS}, language="python")}))
    edited = Source(files=source.files | {"kernel.py": source.files["kernel.py"] + "EDIT = 1\n"})
    assert "custom_kernel" not in solution_json.flashinfer(sol.order(source)).text
    assert "EDIT = 1" in solution_json.flashinfer(sol.order(edited)).text


def test_a_model_new_draws_the_same_weights_and_is_exported_unchanged(linear, write):
    path = write({"level_1_problem_1_sample_0_kernel.py": MODEL_NEW})
    assert passes(linear.evaluate(path))
    assert kernelbench.render(linear.order(read_source(path))).text == MODEL_NEW


def test_a_candidate_becomes_a_model_new_that_runs_from_a_string(linear, write):
    source = Source(files={"kernel.py": "\ndef custom_kernel(data):\n    return data[0].layer(data[1]).tanh_()\n"})
    draft = kernelbench.render(linear.order(source))
    assert passes(linear.evaluate(write({"new.py": draft.text})))
    exec(draft.text, names := {})
    assert names["ModelNew"](4)(torch.ones(2, 4)).shape == (2, 4)
    assert not re.search(r"\b(try|except|pass)\b", draft.text)  # the venue's static check refuses these
    assert "neither a Triton kernel nor a CUDA extension" in draft.notes[0]


def test_a_submission_may_import_task_and_a_missing_library_is_named(layer, write):
    verdict = layer.evaluate(write({"submission.py": "from task import input_t\nfrom aiter import dtypes\n"}))
    assert verdict.status == "compile_error" and "No module named 'aiter'" in verdict.message


def test_a_kernel_that_keeps_its_work_by_the_inputs_identity_never_ranks(layer, write):
    text = """seen = {}
def custom_kernel(data):
    x, weights, factor, out = data
    key = id(data), x.shape
    if seen.get("key") != key:
        seen.update(key=key, scaled=x * factor)
    return seen["scaled"] @ weights["w"], x.sum(1)
"""
    assert layer.evaluate(write({"submission.py": text})).status == "wrong"


@pytest.mark.parametrize(
    ("files", "destinations"),
    [
        ({"main.py": FILLS}, True),
        ({"main.py": RETURNS.format("")}, False),
        ({"a.cu": 'void go(int) {} // m.def("old", &x);\nPYBIND11_MODULE(x, m) { m.def("go", &go); }'}, True),
        ({"a.cu": 'Tensor f(int); void g(); PYBIND11_MODULE(x, m) { m.def("g", g).def("run", f); }'}, False),
    ],
)
def test_bare_files_show_their_passing_style(write, files, destinations):
    assert read(write(files)).spec.destinations == destinations


def test_a_solution_is_the_same_however_it_was_saved(write):
    files = {"main.py": "# µs\n" + RETURNS.format("")}
    spec = {"language": "python", "destination_passing_style": False}
    windows = json.dumps(document({n: "\ufeff" + t.replace("\n", "\r\n") for n, t in files.items()}, **spec), indent=1)
    saved = write({"my solutions/A 1.JSON": "\ufeff" + windows.replace("\n", "\r\n")})
    assert read_source(saved) == read_source(write({"a.json": document(files, **spec)}))


GOOD = document({"main.py": FILLS}, language="python")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"spec": ', "JSON"),
        (GOOD | {"sources": []}, "sources"),
        (GOOD | {"sources": [{"content": "x"}]}, r"sources.*0.*path"),
        (GOOD | {"sources": GOOD["sources"] * 2}, r"sources\[1\].path"),
        (document({"../main.py": "x"}, language="python"), r"sources\[0\].path"),
        (document({"main.py": ""}, language="python"), r"sources\[0\].content"),
        (document({"main.py": "x"}), "spec.language"),
        (document({"main.py": "x"}, language="rust"), "spec.language"),
        (document({"main.py": "x"}, language="cuda"), "spec.language"),
        (document({"main.py": "x"}, language="python", entry_point="main.py"), "spec.entry_point"),
        (document({"main.py": "x"}, language="python", entry_point="other.py::run"), "spec.entry_point"),
        (document({"main.py": "x"}, language="python", destination_passing_style="no"), "spec.destination_passing"),
        (document({"main.cpp": PYBIND}, language="cpp"), "main.cpp includes kernel.h, which is missing"),
    ],
)
def test_a_malformed_solution_names_the_file_and_the_field(write, content, message):
    with pytest.raises(UsageError, match=rf"bad\.json.*{message}"):
        read_source(write({"bad.json": content}))


def test_a_binding_alone_names_its_missing_header_but_not_the_toolkits(write):
    text = '#include "cuda_runtime.h"\n#ifdef X\n#include "x.h"\n#endif\n// #include "old.h"\n' + PYBIND
    with pytest.raises(UsageError, match=r"main\.cpp includes kernel\.h, which is missing"):
        read_source(write({"main.cpp": text}))


def test_outputs_cannot_be_passed_in_without_a_definition(write):
    with pytest.raises(UsageError, match="takes its outputs as arguments"):
        read_source(write({"s.json": GOOD}), "ue8m0-pack")


JSON = st.recursive(
    st.none() | st.booleans() | st.sampled_from(["", ".", "a.py", "a.py::f", "a.cu::f", "/", "a/", "\0", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["path", "content"]), inner),
    max_leaves=4,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["path", "content", "entry_point", "language", "binding", "dependencies"]), JSON)
def test_any_value_in_any_field_gives_a_candidate_or_one_clear_error(write, field, value):
    content = document({"a.py": "x", "b.py": "y"}, language="python", destination_passing_style=False)
    (content["sources"][1] if field in ("path", "content") else content["spec"])[field] = value
    try:
        compile(read_source(write({"s.json": content})).files["kernel.py"], "kernel.py", "exec")
    except UsageError as error:
        assert "s.json" in str(error)


def test_an_output_axis_that_no_input_has_comes_from_the_workloads():
    axes = {"n": {"type": "var"}, "m": {"type": "var"}, "edges": {"type": "expr", "expression": "n + 1"}}
    specs = {"inputs": {"x": {"shape": ["edges"]}}, "outputs": {"y": {"shape": ["n", "m"], "dtype": "int8"}}}
    workloads = [{"axes": {"n": 2, "m": 7}}, {"axes": {"n": 4, "m": 5}}]
    venue = Venue(name="sol", leaderboard="d", details={"definition": {"axes": axes} | specs, "workloads": workloads})
    exec(allocator(venue), names := {"torch": torch})
    assert [names["allocate"]((torch.ones(size),))[0].shape for size in (3, 5)] == [(2, 7), (4, 5)]


def test_a_solution_that_uses_the_kit_is_exported_with_it(sol, write):
    source = sol.source(write({"s.json": document({"main.py": "import warpkit\n" + FILLS}, language="python")}))
    assert "def choose" in solution_json.flashinfer(sol.order(source)).text


def test_a_solution_can_go_to_every_other_format(sol, write):
    files = {"kernel.py": RETURNS.format("from helper import scaled"), "helper.py": HELPER}
    path = write({"s.json": document(files, destination_passing_style=False, languages=["pytorch"])})
    for name in ("gpumode", "flashinfer", "kernelbench", "module"):
        draft = FORMATS[name].render(sol.order(sol.source(path)), True)
        assert passes(sol.evaluator.evaluate(draft.probe or sol.source(write({FORMATS[name].file_name: draft.text}))))
