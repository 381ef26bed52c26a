"""An AMD GPU, through hip-python."""

import ctypes
import operator
from typing import Any

from dnnbackend.errors import LibraryError
from dnnbackend.gpu.compiler import compile_source
from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.library import Library
from dnnbackend.locks import cached_property
from dnnbackend.rocm import install
from dnnbackend.runtime.dlpack import DeviceType

DRIVER_FILE = "/dev/kfd"

_SIGNATURES = {"hipThreadExchangeStreamCaptureMode": [ctypes.POINTER(ctypes.c_int)]}

# Kernels last as long as the process, and HIP may read their code as late as a launch.
_loaded_code: list[bytearray] = []


def _text(value: Any) -> str:
    """A C string, from any of the forms in which hip-python gives one."""
    raw = value.encode() if isinstance(value, str) else bytes(value)
    return raw.partition(b"\0")[0].decode(errors="replace")


def code_object(hiprtc: Any, source: str, name: str, architecture: str) -> bytearray:
    options = [f"--offload-arch={architecture}", "-std=c++17", "-O3"]
    reference_to = operator.methodcaller("createRef")
    return compile_source(hiprtc, "hiprtc", source, f"{name}.hip", options, "Code", reference_to)


class HipDevice(GpuDevice):
    """An AMD GPU, driven through HIP. Get one from `support.device` or `HipDevice.open`."""

    PLATFORM = "rocm"
    PREFIX = "hip"
    LAUNCH = "hipModuleLaunchKernel"
    dlpack_types = (DeviceType.ROCM,)

    @classmethod
    def load_runtime(cls) -> Any:
        return install.load().hip

    def driver_advice(self) -> str:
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

    def compile(self, source: str, name: str) -> int:
        code = code_object(install.load().hiprtc, source, name, self.architecture)
        _loaded_code.append(code)
        return int(self.call("ModuleGetFunction", self.call("ModuleLoadData", code), name.encode()))
