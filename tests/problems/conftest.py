import textwrap

import pytest

from warpwright.problems import load


@pytest.fixture
def problem_file(tmp_path):
    """Write a problem file from the expressions for its inputs and its reference, and load it."""

    def write(inputs="torch.randn(n, device=device),", reference="2 * data[0]", extra="", shapes='[{"n": 4096}]'):
        path = tmp_path / "tiny.py"
        path.write_text(
            "import torch\n"
            "from warpwright.problems.base import constant, writable\n"
            f"SHAPES = {shapes}\n"
            f"def inputs(device, n): return {inputs}\n"
            f"def reference(data): return {reference}\n"
            f"{textwrap.dedent(extra)}\n"
        )
        return load(str(path))

    return write
