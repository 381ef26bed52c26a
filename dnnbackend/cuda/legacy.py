"""The descriptors of cuDNN's legacy API, which has a function for each operation."""

import ctypes
from typing import Any

from dnnbackend.cuda.bindings import Cudnn
from dnnbackend.cuda.enums import DATA_TYPES
from dnnbackend.cuda.operands import scalar, strides_of
from dnnbackend.gpu.library import Owned, c_ints
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import Shape


def descriptor(cudnn: Cudnn, kind: str) -> Owned:
    """A blank descriptor of a kind such as "Pooling"."""
    create, destroy = (getattr(cudnn, f"cudnn{v}{kind}Descriptor") for v in ("Create", "Destroy"))
    return Owned(f"cudnn {kind.lower()} descriptor", create, destroy)


def tensor(cudnn: Cudnn, problem: Problem, name: str, shape: Shape | None = None) -> Owned:
    """A packed operand, in its own shape or one with more axes of size 1."""
    spec, result = problem.operands[name], descriptor(cudnn, "Tensor")
    shape = shape or spec.shape
    sizes, strides = c_ints(shape), c_ints(strides_of(shape, problem))
    cudnn.cudnnSetTensorNdDescriptor(result, DATA_TYPES[spec.dtype], len(shape), sizes, strides)
    return result


def overwriting(data: DType) -> tuple[Any, Any]:
    """The `alpha` and `beta` with which a result replaces what its tensor held."""
    return ctypes.byref(scalar(1, data)), ctypes.byref(scalar(0, data))
