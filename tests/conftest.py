import shutil
import subprocess
from functools import cache

import pytest


@cache
def has_gpu():
    """Asked of the driver, so that collecting tests does not import torch."""
    return (
        bool(shutil.which("nvidia-smi"))
        and b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")
