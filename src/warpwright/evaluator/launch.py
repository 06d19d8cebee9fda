"""Starts a judge with no keys in its environment. Run as a module, it does so at the far end of an ssh connection."""

import os
import re
import sys

from warpwright.evaluator import sandbox

SERVER = [sys.executable, "-P", "-m", "warpwright.evaluator.server"]

_SETTING = re.compile(
    r"HOME|USER|LOGNAME|TMPDIR|TZ|HF_HOME|XDG_CACHE_HOME|PYTHON.*|"
    r"(WARPWRIGHT|FLASHINFER|CUDA|CUBLAS|CUDNN|NVIDIA|TORCH|PYTORCH|TRITON|HIP|HSA|ROCM|OMP|MKL|LD|LC)_.*"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)


def environment() -> dict[str, str]:
    """What a candidate may see, and the settings of the libraries that a problem's own code may use."""
    kept = {name: value for name, value in os.environ.items() if _SETTING.fullmatch(name) and not _SECRET.search(name)}
    # Idle threads of the judge's must not spin on the cores that a CPU kernel is timed on.
    return kept | sandbox.environment() | {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}


if __name__ == "__main__":
    os.execve(sys.executable, SERVER, environment())
