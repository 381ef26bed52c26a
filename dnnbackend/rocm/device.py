"""An AMD GPU, through hip-python."""

import ctypes
import operator
from functools import cached_property
from typing import Any

from dnnbackend.errors import LibraryError
from dnnbackend.gpu.compiler import compile_source
from dnnbackend.gpu.device import GpuDevice, KernelLaunch
from dnnbackend.rocm import install
from dnnbackend.runtime.dlpack import DeviceType

DRIVER_FILE = "/dev/kfd"

# Kernels last as long as the process, and HIP may read their code as late as a launch.
_loaded_code: list[bytearray] = []


def _text(value: Any) -> str:
    """A C string, from any of the forms in which hip-python gives one."""
    raw = value.encode() if isinstance(value, str) else bytes(value)
    return raw.partition(b"\0")[0].decode(errors="replace")


def _code_object(source: str, name: str, architecture: str) -> bytearray:
    options = [f"--offload-arch={architecture}", "-std=c++17", "-O3"]
    hiprtc, reference_to = install.load().hiprtc, operator.methodcaller("createRef")
    return compile_source(hiprtc, "hiprtc", source, f"{name}.hip", options, "Code", reference_to)


class HipDevice(GpuDevice):
    PLATFORM = "rocm"
    PREFIX = "hip"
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
    def _library(self) -> ctypes.CDLL:
        return install.load().miopen.dll  # a symbol is also looked up in its dependencies

    def exchange_capture_mode(self, mode: int) -> int:
        """Through ctypes, because hip-python has no way to pass the new mode."""
        value, name = ctypes.c_int(mode), "hipThreadExchangeStreamCaptureMode"
        if status := getattr(self._library, name)(ctypes.byref(value)):
            raise LibraryError(name, status)
        return value.value

    def compile(self, source: str, name: str) -> KernelLaunch:
        _loaded_code.append(code := _code_object(source, name, self.architecture))
        function = self.call("ModuleGetFunction", self.call("ModuleLoadData", code), name.encode())
        call = self.call

        def launch(blocks: int, threads: int, arguments: bytes, stream: int) -> None:
            pointers = ctypes.c_char_p(arguments)  # an array of one, as there is one argument
            grid, address = (blocks, 1, 1, threads, 1, 1), ctypes.addressof(pointers)
            call("ModuleLaunchKernel", function, *grid, 0, stream, address, None)

        return launch
