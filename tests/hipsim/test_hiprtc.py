"""Kernels compiled at run time: the language, the log, launches and modules."""

import ctypes
import os
from ctypes import c_double, c_int8, c_void_p

import numpy as np
import pytest

from . import calls, control
from .calls import CallError, allocate, call, create, download, launch, upload

BLOCK_SUMS = """
struct Scale { signed char sign; double factor; };

template <typename T> __device__ __forceinline__ T scaled(T x, Scale scale) {
  return x * scale.sign * scale.factor;
}

extern "C" __global__ void __launch_bounds__(64) kernel(const _Float16 *x, Scale scale, float *y) {
  __shared__ float sums[64];
  sums[threadIdx.x] = x[blockIdx.x * blockDim.x + threadIdx.x];
  for (unsigned step = 32; step > 0; step /= 2) {
    __syncthreads();
    if (threadIdx.x < step) sums[threadIdx.x] += sums[threadIdx.x + step];
  }
  if (threadIdx.x == 0) y[gridDim.x - 1 - blockIdx.x] = scaled(sums[0], scale);
}
"""


class Scale(ctypes.Structure):
    _fields_ = (("sign", c_int8), ("factor", c_double))


@pytest.mark.parametrize("form", ["pointers", "hip-python's buffer"])
def test_barriers_shared_memory_and_structs(form):
    x, y = np.arange(192, dtype="f2"), allocate(12)
    function, arguments = calls.kernel(BLOCK_SUMS), (upload(x), Scale(-1, 0.5), y)
    if form == "pointers":
        launch(function, *arguments, blocks=3, threads=64)
    else:
        hip = pytest.importorskip("hip").hip
        handle = hip.ihipModuleSymbol_t.fromObj(function)
        (status,) = hip.hipModuleLaunchKernel(handle, 3, 1, 1, 64, 1, 1, 0, None, None, arguments)
        assert status == hip.hipError_t.hipSuccess
    assert download(y, 3, "f4") == list(x.astype("f4").reshape(3, 64).sum(1)[::-1] * -0.5)


@pytest.mark.parametrize(("kind", "suffix", "dtype"), [("float", "f", "f4"), ("double", "", "f8")])
def test_mathematics(kind, suffix, dtype):
    x = 1.75
    unary = ("exp", "log", "log1p", "expm1", "tanh", "sqrt", "fabs", "rint")
    expected = {f"{name}{suffix}(x)": getattr(np, name)(x) for name in unary} | {
        f"rsqrt{suffix}(x)": x**-0.5,
        f"pow{suffix}(x, x)": x**x,
        f"fmin{suffix}(x, -x)": -x,
        f"fmax{suffix}(x, -x)": x,
        f"fma{suffix}(x, x, x)": x * x + x,
        "__uint_as_float(__float_as_uint(x) ^ 0x80000000u)": -x,
    }
    body = "".join(f"*y++ = {expression};" for expression in expected)
    source = f'extern "C" __global__ void kernel(T *y) {{ T x = *y; {body} }}'
    y = upload(np.full(len(expected), x, dtype))
    launch(calls.kernel(source, f"-DT={kind}"), y)
    tolerance = 4 * np.finfo(dtype).eps
    np.testing.assert_allclose(download(y, len(expected), dtype), [*expected.values()], tolerance)


def test_the_cache_tells_options_apart():
    source, x = 'extern "C" __global__ void kernel(char *x) { *x = VALUE; }', allocate(1)
    for value in (1, 2):
        launch(calls.kernel(source, f"-DVALUE={value}"), x)
        assert download(x) == [value]


@pytest.mark.parametrize(
    ("source", "log"),
    [
        ("\n__global__ void kernel() { oops; }", "test.cu:2:.*undeclared identifier 'oops'"),
        ("void host(); __global__ void kernel() { host(); }", "__host__ function"),
        ("__device__ void gone(); __global__ void kernel() { gone(); }", "undefined symbol"),
    ],
)
def test_errors_are_in_the_log(source, log):
    with pytest.raises(CallError, match=log):
        calls.compile_source(source)


@pytest.mark.parametrize(("blocks", "threads"), [(0, 64), (1, 65), (1 << 26, 64)])
def test_impossible_launches_are_refused(blocks, threads):
    arguments = (c_void_p(), Scale(), c_void_p())
    with pytest.raises(CallError, match="InvalidConfiguration"):
        launch(calls.kernel(BLOCK_SUMS), *arguments, blocks=blocks, threads=threads)


def test_modules_are_counted_and_hold_no_files():
    code = calls.compile_source(BLOCK_SUMS)
    files, live = len(os.listdir("/proc/self/fd")), control.counters().live_modules
    modules = [create("hipModuleLoadData", code) for _ in range(2000)]
    assert control.counters().live_modules == live + 2000
    assert len(os.listdir("/proc/self/fd")) <= files
    for module in modules:
        call("hipModuleUnload", module)
    assert control.counters().live_modules == live
