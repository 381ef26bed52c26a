"""The simulator's C interface for its own tests, which thus hold for any hip-python or none."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_size_t, c_void_p

import numpy as np

NON_BLOCKING = 1
HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3
NOT_READY = 600


class CallError(Exception):
    """A call failed. The message is the error's name or the compiler's log."""


@functools.cache
def runtime() -> ctypes.CDLL:
    library = ctypes.CDLL("libamdhip64.so")
    library.hipGetErrorName.restype = c_char_p
    return library


def call(name: str, *arguments: object) -> None:
    if status := getattr(runtime(), name)(*arguments):
        raise CallError(runtime().hipGetErrorName(status).decode())


def create(name: str, *arguments: object) -> c_void_p:
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def new_stream(flags: int = NON_BLOCKING) -> c_void_p:
    return create("hipStreamCreateWithFlags", flags)


def allocate(size: int) -> c_void_p:
    return create("hipMalloc", c_size_t(size))


def fill(pointer: c_void_p, byte: int, size: int, stream: c_void_p | None) -> None:
    call("hipMemsetAsync", pointer, byte, c_size_t(size), stream)


def upload(array: np.ndarray) -> c_void_p:
    pointer = allocate(array.nbytes)
    call("hipMemcpy", pointer, array.ctypes, c_size_t(array.nbytes), HOST_TO_DEVICE)
    return pointer


def download(
    pointer: c_void_p, count: int = 1, dtype: str = "u1", stream: c_void_p | None = None
) -> list[float]:
    array = np.empty(count, dtype)
    size = c_size_t(array.nbytes)
    call("hipMemcpyWithStream", array.ctypes, pointer, size, DEVICE_TO_HOST, stream)
    return array.tolist()


def compile_source(source: str, *options: str) -> bytes:
    program = create("hiprtcCreateProgram", source.encode(), b"test.cu", 0, None, None)
    strings = (c_char_p * len(options))(*(option.encode() for option in options))
    failed = runtime().hiprtcCompileProgram(program, len(options), strings)
    getter = "hiprtcGetProgramLog" if failed else "hiprtcGetCode"
    size = c_size_t()
    call(f"{getter}Size", program, byref(size))
    result = ctypes.create_string_buffer(size.value)
    call(getter, program, result)
    call("hiprtcDestroyProgram", byref(program))
    if failed:
        raise CallError(result.raw.decode())
    return result.raw


@functools.cache
def kernel(source: str, *options: str) -> c_void_p:
    """Load the function named `kernel`."""
    module = create("hipModuleLoadData", compile_source(source, *options))
    return create("hipModuleGetFunction", module, b"kernel")


def launch(
    function: c_void_p,
    *arguments: ctypes._SimpleCData | ctypes.Structure,
    blocks: int = 1,
    threads: int = 1,
    stream: c_void_p | None = None,
) -> None:
    pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    call("hipModuleLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, None)
