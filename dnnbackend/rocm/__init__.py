"""The backend for AMD GPUs, on MIOpen. Importing it loads no GPU library."""

from dnnbackend.rocm.device import HipDevice
from dnnbackend.rocm.support import MIOpenSupport

__all__ = ["HipDevice", "MIOpenSupport"]
