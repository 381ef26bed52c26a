"""An AMD GPU, through hip-python."""

import ctypes
import operator
from typing import Any

from dnnbackend.binding import Library
from dnnbackend.errors import LibraryError
from dnnbackend.gpu.compiler import Compiler
from dnnbackend.gpu.device import GpuDevice
from dnnbackend.locks import cached_property
from dnnbackend.rocm import install
from dnnbackend.runtime.capture_gate import CaptureGate
from dnnbackend.runtime.dlpack import DeviceType

DRIVER_FILE = "/dev/kfd"

_SIGNATURES = {"hipThreadExchangeStreamCaptureMode": [ctypes.POINTER(ctypes.c_int)]}


def _text(value: Any) -> str:
    """A C string, from any of the forms in which hip-python gives one."""
    raw = value.encode() if isinstance(value, str) else bytes(value)
    return raw.partition(b"\0")[0].decode(errors="replace")


def hiprtc_compiler(binding: Any, architecture: str) -> Compiler:
    return Compiler(
        binding=binding,
        prefix="hiprtc",
        file_name="kernel.hip",
        options=(f"--offload-arch={architecture}", "-std=c++17", "-O3"),
        product="Code",
        libraries=("libhiprtc.so", "libamdhip64.so"),
        variables=("HIPRTC_COMPILE_OPTIONS_APPEND", "AMD_COMGR_DRIVER_OPTIONS_APPEND"),
        reference_to=operator.methodcaller("createRef"),
    )


class HipDevice(GpuDevice):
    """An AMD GPU, driven through HIP. Get one from `support.device` or `HipDevice.open`."""

    PLATFORM = "rocm"
    PREFIX = "hip"
    LAUNCH = "hipModuleLaunchKernel"
    SHARED_GATE = CaptureGate()
    dlpack_types = (DeviceType.ROCM,)

    def __init__(self, runtime: Any, ordinal: int) -> None:
        super().__init__(runtime, ordinal)
        self.multiprocessors = self._properties.multiProcessorCount

    @classmethod
    def load_runtime(cls) -> Any:
        return install.load().hip

    @classmethod
    def driver_advice(cls) -> str:
        return (
            f"Check that rocminfo lists the GPU, that this user may open {DRIVER_FILE} (the groups "
            "render and video), and that HIP_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES hides none."
        )

    @cached_property
    def _properties(self) -> Any:
        try:
            return self.call("GetDeviceProperties", self.ordinal)
        except TypeError:  # before version 10, hip-python fills in the caller's struct
            properties = self.runtime.hipDeviceProp_t()
            self.call("GetDeviceProperties", properties, self.ordinal)
            return properties

    @property
    def architecture(self) -> str:
        """The target that kernels are compiled for, such as "gfx90a:sramecc+:xnack-"."""
        return _text(self._properties.gcnArchName)

    def model_name(self) -> str:
        return _text(self._properties.name) or self.architecture

    @cached_property
    def driver(self) -> Library:
        # A symbol is also looked up in a library's dependencies.
        return Library(install.load().miopen.dll, _SIGNATURES, self._error)

    def _error(self, function: str, status: int) -> LibraryError:
        self.runtime.hipGetLastError()  # clear it, or the next library that checks would see it
        return LibraryError(function, status, self.runtime.hipError_t(status).name)

    def exchange_capture_mode(self, mode: int) -> int:
        """Sets this thread's capture mode, and returns the old one."""
        # Through ctypes, because hip-python has no way to pass the new mode.
        value = ctypes.c_int(mode)
        self.driver.hipThreadExchangeStreamCaptureMode(value)
        return value.value

    @cached_property
    def _compiler(self) -> Compiler:
        return hiprtc_compiler(install.load().hiprtc, self.architecture)

    def _load_module(self, code: bytes) -> Any:
        return self.call("ModuleLoadData", code)

    def _function(self, module: Any, name: str) -> int:
        return int(self.call("ModuleGetFunction", module, name.encode()))
