"""The backend for NVIDIA GPUs, on cuDNN 9. Importing it loads no GPU library."""

from dnnbackend.cuda.device import CudaDevice
from dnnbackend.cuda.support import CudnnSupport

__all__ = ["CudaDevice", "CudnnSupport"]
