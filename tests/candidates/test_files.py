import os

import pytest

from warpwright.agent.knobs import with_tuned
from warpwright.candidates.files import MAX_BYTES, MAX_FILES, read_source
from warpwright.candidates.shipped_kernels import is_shipped, shipped
from warpwright.errors import UsageError
from warpwright.problems import BUILT_IN
from warpwright.records import Source

KERNEL = "def custom_kernel(data):\n    return data  # µs\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.mark.parametrize("saved", [KERNEL, "\ufeff" + KERNEL, KERNEL.replace("\n", "\r\n"), KERNEL.replace("\n", "\r")])
def test_a_file_is_the_same_candidate_however_it_was_saved(tmp_path, saved):
    write(tmp_path, {"my kernels/try 2.py": saved})
    assert read_source(tmp_path / "my kernels/try 2.py").files == {"kernel.py": KERNEL}
    assert read_source(tmp_path / "my kernels").files == {"kernel.py": KERNEL}


def test_a_folder_keeps_its_layout_without_hidden_files_and_caches(tmp_path):
    kept = {"helper.py": "A = 1\n", "csrc/op.cu": "// op\n"}
    skipped = {".env": "KEY=1", ".git/config": "", "__pycache__/helper.pyc": b"\xff", "warpkit.py": "old"}
    assert (
        read_source(write(tmp_path, {"submission.py": KERNEL} | kept | skipped)).files == {"kernel.py": KERNEL} | kept
    )


def test_a_folders_entry_is_the_file_that_defines_the_kernel(tmp_path):
    files = {"a.py": "", "b.py": KERNEL, "setup.py": ""}
    assert read_source(write(tmp_path, files)).files == {"a.py": "", "kernel.py": KERNEL, "setup.py": ""}


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ({}, "gone.py", "no file or folder"),
        ({"main.rs": ""}, "main.rs", "not a .py file"),
        ({"main.cpp": "int main;"}, "main.cpp", "has no binding"),
        ({"k.py": KERNEL.encode("utf-16")}, "k.py", "not UTF-8"),
        ({"k.py": "#" * (MAX_BYTES + 1)}, "k.py", "too large"),
        ({"a.py": "", "b.py": ""}, ".", "no entry"),
        ({f"{n}.h": "" for n in range(MAX_FILES + 1)}, ".", "too many files"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, files, name, message):
    with pytest.raises(UsageError, match=message):
        read_source(write(tmp_path, files) / name)


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "kernel.py")
    with pytest.raises(UsageError, match="not a regular file"):
        read_source(tmp_path)


@pytest.mark.parametrize("problem", BUILT_IN)
def test_every_target_has_a_starter_and_only_kernels_that_suit_it(problem):
    for kind, suffixes in {"cpu": ("_cpu",), "cuda": ("_gpu", "_cuda"), "hip": ("_gpu", "_hip")}.items():
        names = list(shipped(problem, kind))
        assert names[0].startswith("starter")
        assert all(name.endswith(suffixes) for name in names)


def test_a_users_problem_has_no_shipped_kernels():
    assert shipped("../shipped/nvfp4-gemv", "cpu") == {}


def test_a_shipped_kernel_is_still_ours_when_tuned_but_not_when_code_is_added():
    ours = shipped("nvfp4-gemv", "cpu")["fast_cpu"]
    tuned = with_tuned(ours, {(64, 256, 1): {"rows": 4}, None: {"rows": 1}})
    assert is_shipped(ours)
    assert is_shipped(tuned)
    assert not is_shipped(with_tuned(ours, {None: {"rows": '1; system("id")'}}))
    assert not is_shipped(Source(files={"kernel.py": tuned.files["kernel.py"].replace("'rows': 4", "'rows': id(1)")}))
    assert not is_shipped(Source(files={"kernel.py": ours.files["kernel.py"] + "import os\n"}))
    assert not is_shipped(Source(files=ours.files | {"torch.py": ""}))
