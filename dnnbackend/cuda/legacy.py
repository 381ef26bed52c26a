"""The descriptors of cuDNN's legacy API, which has a function for each operation."""

import ctypes
from collections.abc import Callable
from typing import Any

from dnnbackend.binding import Owned
from dnnbackend.cuda.bindings import Cudnn
from dnnbackend.cuda.enums import DATA_TYPES
from dnnbackend.cuda.operands import scalar, strides_of
from dnnbackend.gpu.arguments import c_ints
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Launch, Runner
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec, packed_strides


def descriptor(cudnn: Cudnn, kind: str) -> Owned:
    """A blank descriptor of a kind such as "Pooling"."""
    create, destroy = (getattr(cudnn, f"cudnn{v}{kind}Descriptor") for v in ("Create", "Destroy"))
    return Owned(f"cudnn {kind.lower()} descriptor", create, destroy)


def array(cudnn: Cudnn, spec: TensorSpec) -> Owned:
    return _tensor(cudnn, spec.dtype, spec.shape, packed_strides(spec.shape, Layout.CHANNELS_FIRST))


def tensor(cudnn: Cudnn, problem: Problem, name: str, shape: Shape | None = None) -> Owned:
    """Describes a packed operand. `shape` may add axes of size 1 to its own."""
    spec = problem.operands[name]
    shape = shape or spec.shape
    return _tensor(cudnn, spec.dtype, shape, strides_of(shape, problem))


def _tensor(cudnn: Cudnn, dtype: DType, shape: Shape, strides: Shape) -> Owned:
    result, axes = descriptor(cudnn, "Tensor"), (len(shape), c_ints(shape), c_ints(strides))
    cudnn.cudnnSetTensorNdDescriptor(result, DATA_TYPES[dtype], *axes)
    return result


def runner(prepare: Callable[[], tuple[Launch, int]], **properties: Any) -> Runner:
    """A runner whose scratch size is known only once `prepare` returns it with the launch."""

    def prepared() -> Runner:
        launch, scratch_bytes = prepare()
        return Runner("cudnn", launch, scratch_bytes=scratch_bytes, **properties)

    return Runner("cudnn", prepare=prepared, **properties)


def overwriting(data: DType) -> tuple[Any, Any]:
    """Pointers to `alpha` = 1 and `beta` = 0, with which a result overwrites its tensor."""
    return ctypes.byref(scalar(1, data)), ctypes.byref(scalar(0, data))
