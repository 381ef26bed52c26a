"""The stand-in for rocBLAS holds its callers to the real library's rules."""

from ctypes import byref, c_float

import numpy as np
import pytest

from . import control
from .calls import CallError, allocate, call, create, download, new_stream, upload

NOT_TRANSPOSED, F32 = 111, 151
TERMS = 1000

is_rocm_7 = control.release() != "6.4"


def dot(handle, x, result):
    one, zero = byref(c_float(1)), byref(c_float(0))
    factors = x, F32, 1, x, F32, TERMS
    sizes = NOT_TRANSPOSED, NOT_TRANSPOSED, 1, 1, TERMS
    call(
        "rocblas_gemm_ex", handle, *sizes, one, *factors, zero, *(result, F32, 1) * 2, F32, 0, 0, 0
    )


@pytest.fixture
def operands():
    return upload(np.random.default_rng(0).normal(size=TERMS).astype("f4")), allocate(4)


def test_leaving_a_destroyed_stream_asks_hip_about_it(capfd):
    handle, stream = create("rocblas_create_handle"), new_stream()
    call("rocblas_set_stream", handle, stream)
    call("hipStreamDestroy", stream)
    call("rocblas_set_stream", handle, None)
    assert "is not a live stream" in capfd.readouterr().err
    assert bool(control.clear_fault()) == is_rocm_7


@pytest.mark.parametrize("mode", [None, 0, 1])
def test_atomics_change_the_last_bits(monkeypatch, operands, mode):
    monkeypatch.delenv("ROCBLAS_DEFAULT_ATOMICS_MODE", raising=False)
    handle, results = create("rocblas_create_handle"), set()
    if mode is not None:
        call("rocblas_set_atomics_mode", handle, mode)
    for _ in range(40):
        dot(handle, *operands)
        results.update(download(operands[1], 1, "f4"))
    allowed = not is_rocm_7 if mode is None else mode
    assert len(results) == (2 if allowed else 1)


@pytest.mark.parametrize("waits", [False, True])
def test_streams_share_the_workspace_of_an_old_handle(operands, waits):
    handle, first, second = create("rocblas_create_handle"), new_stream(), new_stream()
    for stream in first, second:
        if waits:
            call("hipStreamSynchronize", first)
        call("rocblas_set_stream", handle, stream)
        dot(handle, *operands)
    if waits or is_rocm_7:
        call("hipStreamSynchronize", second)
    else:
        with pytest.raises(CallError, match="IllegalAddress"):
            call("hipStreamSynchronize", second)
        assert "workspace" in control.clear_fault()
