import ctypes

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from warpwright.candidates import warpkit

TENSOR = torch.zeros(8)
# An argument, and the bytes that the kernel must get for it.
arguments = st.one_of(
    st.integers(-(2**31), 2**31 - 1).map(lambda n: (n, bytes(ctypes.c_int(n)))),
    st.floats(width=32, allow_nan=False).map(lambda x: (x, bytes(ctypes.c_float(x)))),
    st.integers(0, 7).map(lambda i: (TENSOR[i:], bytes(ctypes.c_void_p(TENSOR.data_ptr() + 4 * i)))),
    st.binary(min_size=1, max_size=40).map(lambda b: ((ctypes.c_char * len(b)).from_buffer_copy(b), b)),
    st.just((None, bytes(8))),
)
Driver = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_size_t, *[ctypes.c_uint] * 7, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(arguments, max_size=12))
def test_a_launch_hands_the_driver_its_sizes_and_each_arguments_bytes(pairs):
    got = []

    def driver(*call):
        *sizes, table, extra = call
        addresses = (ctypes.c_size_t * len(pairs)).from_address(table)
        got.extend([sizes, extra, [ctypes.string_at(a, len(b)) for a, (_, b) in zip(addresses, pairs, strict=True)]])
        return 9

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(warpkit, "_queue", lambda: 1 << 40)
        callback = Driver(driver)
        entry = ctypes.cast(callback, ctypes.CDLL(None)._FuncPtr)  # without argument types, like a library's function
        values = [value for value, _ in pairs]
        assert warpkit._launch(entry, ctypes.c_void_p(1 << 41), (numpy.int64(5), 3), 128, values, 64) == 9
    assert got == [[1 << 41, 5, 3, 1, 128, 1, 1, 64, 1 << 40], 0, [expected for _, expected in pairs]]


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="the source is CUDA")
def test_a_refused_launch_names_the_drivers_error():
    launch = warpkit.cuda('extern "C" __global__ void put(int* to, int value) { *to = value; }', "put")
    launch(1, 1, out := torch.zeros(1, dtype=torch.int32, device="cuda"), -7)
    assert out.item() == -7
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        launch(1, 4096, out, 1)
