import ctypes
import subprocess
from importlib.resources import files

import pytest

from warpwright.evaluator import driver, floor


def test_our_structures_and_numbers_are_those_of_rocms_header():
    allocation, access = driver.Allocation, driver.Access
    facts = {
        "sizeof(hipMemAllocationProp)": ctypes.sizeof(allocation),
        "offsetof(hipMemAllocationProp, requestedHandleType)": allocation.handle_type.offset,
        "offsetof(hipMemAllocationProp, location.type)": allocation.location_type.offset,
        "offsetof(hipMemAllocationProp, location.id)": allocation.device.offset,
        "sizeof(hipMemAccessDesc)": ctypes.sizeof(access),
        "offsetof(hipMemAccessDesc, flags)": access.flags.offset,
        "sizeof(hipMemGenericAllocationHandle_t)": 8,
        "hipMemAllocationTypePinned": driver.PINNED,
        "hipMemHandleTypePosixFileDescriptor": driver.AS_DESCRIPTOR,
        "hipMemLocationTypeDevice": driver.ON_DEVICE,
        "hipMemAllocationGranularityRecommended": driver.RECOMMENDED,
        "hipMemAccessFlagsProtReadWrite": driver.READ_WRITE,
        "hipErrorOutOfMemory": driver.OUT_OF_MEMORY,
    }
    text = "#include <cstddef>\n#include <hip/hip_runtime_api.h>\n"
    text += "".join(f"static_assert({theirs} == {ours});\n" for theirs, ours in facts.items())
    headers = files("triton") / "backends/amd/include"
    command = ["c++", "-std=c++17", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", f"-I{headers}", "-x", "c++", "-"]
    result = subprocess.run(command, input=text, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("where", ["mi355x", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_floors_reader_for_amd_loads_sixteen_bytes_at_once(running, where):
    source, _ = floor.readers("hip")
    call = "\nfloor = custom_kernel\ndef custom_kernel(data):\n    floor(data[0].flatten().view(torch.uint8))\n"
    text = source.files["kernel.py"] + call + '    return data[0].abs() @ data[1]["weight"] + data[1]["bias"]\n'
    verdict = running(target=where).evaluate(source.model_copy(update={"files": {"kernel.py": text}}))
    assert verdict.status in ("ok", "compiled"), verdict.message
    assert any("load_dwordx4" in name or ".128" in name for name in verdict.binaries[0].instructions)
