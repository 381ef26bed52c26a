"""One interface to DNN primitives, with the same answer on every device."""

from dnnbackend.config import Config
from dnnbackend.errors import (
    BackendUnavailableError,
    CaptureError,
    ConfigError,
    DnnError,
    InvalidArgumentError,
    LibraryError,
    OutOfMemoryError,
    UnsupportedError,
)
from dnnbackend.ops.activation import Activation, ActivationMode
from dnnbackend.ops.batch_norm import BatchNorm
from dnnbackend.ops.convolution import ConvolutionDescriptor
from dnnbackend.ops.dropout import DropoutState
from dnnbackend.ops.features import Feature
from dnnbackend.ops.lrn import LrnDescriptor, LrnMode
from dnnbackend.ops.padding import PadMode
from dnnbackend.ops.pooling import PoolingDescriptor, PoolingMode
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.reduce import ReduceOperation
from dnnbackend.ops.resize import ResizeMode
from dnnbackend.ops.rnn_descriptor import RnnCell, RnnDescriptor
from dnnbackend.ops.tensor import ElementwiseOperation
from dnnbackend.planning.bound import BoundCall
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.profiling import ProfileResult
from dnnbackend.planning.runner import Call, Runner, Trait
from dnnbackend.planning.tuning_store import TuningStore, TuningStoreWarning
from dnnbackend.programs.program import Program
from dnnbackend.registry import device_count, get_backend, list_backends, register_backend
from dnnbackend.runtime.allocator import Allocator, CachingAllocator
from dnnbackend.runtime.device import Device
from dnnbackend.runtime.graph import Graph
from dnnbackend.runtime.memory import DeviceMemory
from dnnbackend.runtime.spec import Layout, TensorSpec
from dnnbackend.runtime.stream import Event, Stream
from dnnbackend.runtime.tensor import Tensor
from dnnbackend.support import DnnSupport

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "ActivationMode",
    "Allocator",
    "BackendUnavailableError",
    "BatchNorm",
    "BoundCall",
    "CachingAllocator",
    "Call",
    "CaptureError",
    "Config",
    "ConfigError",
    "ConvolutionDescriptor",
    "Device",
    "DeviceMemory",
    "DnnError",
    "DnnSupport",
    "DropoutState",
    "ElementwiseOperation",
    "Event",
    "Feature",
    "Graph",
    "InvalidArgumentError",
    "Layout",
    "LibraryError",
    "LrnDescriptor",
    "LrnMode",
    "OutOfMemoryError",
    "PadMode",
    "Plan",
    "PoolingDescriptor",
    "PoolingMode",
    "Problem",
    "ProfileResult",
    "Program",
    "ReduceOperation",
    "ResizeMode",
    "RnnCell",
    "RnnDescriptor",
    "Runner",
    "Stream",
    "Tensor",
    "TensorSpec",
    "Trait",
    "TuningStore",
    "TuningStoreWarning",
    "UnsupportedError",
    "device_count",
    "get_backend",
    "list_backends",
    "register_backend",
]
