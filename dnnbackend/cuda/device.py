"""An NVIDIA GPU through cuda-bindings, with NVRTC to compile our own kernels."""

import ctypes
import importlib
import struct
import threading
from typing import Any

from dnnbackend.binding import Library, as_pointer
from dnnbackend.cuda import overlap
from dnnbackend.cuda.loader import INSTALL_ADVICE
from dnnbackend.errors import BackendUnavailableError, LibraryError
from dnnbackend.gpu.compiler import Compiler, checked_call
from dnnbackend.gpu.device import GpuDevice, KernelLaunch
from dnnbackend.locks import cached_property
from dnnbackend.runtime.dlpack import DeviceType

AMPERE, HOPPER = 80, 90  # compute capabilities

_PORTABLE_CLUSTER = 8  # blocks
_DRIVER = "libcuda.so.1"
_DRIVER_ADVICE = (
    "CUDA 13 needs NVIDIA's driver 580 or later. Check that `nvidia-smi` lists the GPU, "
    "and that CUDA_VISIBLE_DEVICES does not hide it."
)

# A `CUlaunchConfig`, and a `CUlaunchAttribute` that allows programmatic stream serialization.
_LAUNCH_CONFIG = struct.Struct("7IPPI4x")
_MAY_START_EARLY = (ctypes.c_int64 * 9)(6, 1)


def _binding(name: str) -> Any:
    return importlib.import_module(f"cuda.bindings.{name}")


def nvrtc_compiler(architecture: str) -> Compiler:
    """Compiles to machine code, which unlike PTX loads on a driver that is older than NVRTC."""
    return overlap.CheckingCompiler(
        binding=_binding("nvrtc"),
        prefix="nvrtc",
        file_name="kernel.cu",
        # Without the last, NVRTC 13.0 takes a generic lambda in a template for a host function.
        options=(f"--gpu-architecture={architecture}", "--std=c++17", "-default-device"),
        product="CUBIN",
        libraries=("libnvrtc.so",),
    )


def compile_cubin(source: str, architecture: str) -> bytes:
    return nvrtc_compiler(architecture).compile(source)


def _require_driver() -> None:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError as error:
        raise BackendUnavailableError(f"found no cuda GPU: {error}. {_DRIVER_ADVICE}") from error


def _driver_error(function: str, status: int) -> LibraryError:
    return LibraryError(function, status, _binding("driver").CUresult(status).name)


class _ThreadState(threading.local):
    has_context = False


class CudaDevice(GpuDevice):
    """An NVIDIA GPU: the cuda backend's `support.device`. See `Device` for its methods.

    `CudaDevice.open(ordinal)` returns the one object for a GPU, or raises
    `BackendUnavailableError`.

    Attributes:
        capability: The compute capability as `10 * major + minor`, such as 90.
        multiprocessors: The number of streaming multiprocessors.
        shared_bytes: The most shared memory that a block can have.
    """

    PLATFORM = "cuda"
    PREFIX = "cuda"
    LAUNCH = "cuLaunchKernel"
    ARGUMENT_BYTES = 32764
    dlpack_types = (DeviceType.CUDA, DeviceType.CUDA_MANAGED)

    def __init__(self, runtime: Any, ordinal: int) -> None:
        self._thread = _ThreadState()
        super().__init__(runtime, ordinal)
        properties = self.call("GetDeviceProperties", ordinal)
        self.capability: int = 10 * properties.major + properties.minor
        self.multiprocessors: int = properties.multiProcessorCount
        self.shared_bytes: int = properties.sharedMemPerBlockOptin
        self.largest_cluster = _PORTABLE_CLUSTER if self.capability >= HOPPER else 1

    @property
    def architecture(self) -> str:
        """The target that kernels are compiled for, such as "sm_80"."""
        suffix = "a" if self.capability == HOPPER else ""  # for its warpgroup products
        return f"sm_{self.capability}{suffix}"

    @classmethod
    def load_runtime(cls) -> Any:
        try:
            importlib.import_module("cuda.bindings")
            _require_driver()  # before the modules that are slow to import
            runtime, nvrtc = _binding("runtime"), _binding("nvrtc")
        except ImportError as error:
            message = f"cannot import cuda-bindings: {error}. {INSTALL_ADVICE}"
            raise BackendUnavailableError(message) from error
        try:
            nvrtc.nvrtcVersion()
        except RuntimeError as error:
            message = f"cannot load NVRTC: {error}\n{INSTALL_ADVICE}"
            raise BackendUnavailableError(message) from error
        return runtime

    @classmethod
    def driver_advice(cls) -> str:
        return _DRIVER_ADVICE

    def model_name(self) -> str:
        name: bytes = self.call("GetDeviceProperties", self.ordinal).name
        return name.partition(b"\0")[0].decode()

    def exchange_capture_mode(self, mode: int) -> int:
        return int(self._call("ThreadExchangeStreamCaptureMode", self._capture_modes(mode)))

    def holds(self, pointer: int) -> bool:
        attributes = self.call("PointerGetAttributes", pointer)
        return bool(attributes.type) and attributes.device == self.ordinal

    def ensure_context(self) -> None:
        """Makes the context current. The runtime API does so on demand, but not the driver API."""
        if not self._thread.has_context:
            self.call("SetDevice", self.ordinal)
            self._thread.has_context = True

    @cached_property
    def driver(self) -> Library:
        return Library(ctypes.CDLL(_DRIVER), {}, _driver_error)

    @cached_property
    def _compiler(self) -> Compiler:
        return nvrtc_compiler(self.architecture)

    def _launcher(self, source: str, name: str) -> KernelLaunch:
        waiting = overlap.adapted(source, name) if self.capability >= HOPPER else None
        if waiting is None:
            return super()._launcher(source, name)
        function = as_pointer(self.bound(self.compile)(waiting, name))
        launch_kernel, pack = self.driver.bare("cuLaunchKernelEx"), _LAUNCH_CONFIG.pack
        attribute = ctypes.addressof(_MAY_START_EARLY)

        def launch(
            blocks: int, threads: int, argument: bytes, stream: int, shared: int = 0
        ) -> None:
            self.ensure_context()
            config = pack(blocks, 1, 1, threads, 1, 1, shared, stream, attribute, 1)
            pointers = ctypes.byref(ctypes.c_char_p(argument))
            if status := launch_kernel(config, function, pointers, None):
                raise self.driver.error("cuLaunchKernelEx", status)

        return launch

    def _load_module(self, code: bytes) -> Any:
        self.ensure_context()
        return checked_call(_binding("driver"), "cuModuleLoadData", code)

    def _function(self, module: Any, name: str) -> int:
        self.ensure_context()
        driver = _binding("driver")
        function = checked_call(driver, "cuModuleGetFunction", module, name.encode())
        # A kernel must opt in to more than 48 KiB of shared memory. That reserves none.
        attributes = driver.CUfunction_attribute
        static = attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        room = self.shared_bytes - checked_call(driver, "cuFuncGetAttribute", static, function)
        dynamic = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked_call(driver, "cuFuncSetAttribute", function, dynamic, room)
        return int(function)
