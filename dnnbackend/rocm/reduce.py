"""MIOpen's reductions. They have no backward pass."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

from dnnbackend.gpu.arguments import queried_size
from dnnbackend.ops.reduce import ReduceOperation, ReduceProblem
from dnnbackend.planning.runner import Call, Runner, Trait
from dnnbackend.rocm import api
from dnnbackend.rocm.api import ONE, ZERO
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import KERNEL_TYPES, describe_array
from dnnbackend.runtime.dtypes import float16
from dnnbackend.runtime.spec import Shape

_OPERATIONS = {
    ReduceOperation.SUM: api.ReduceTensorOp.ADD,
    ReduceOperation.MEAN: api.ReduceTensorOp.AVG,
    ReduceOperation.MAX: api.ReduceTensorOp.MAX,
    ReduceOperation.MIN: api.ReduceTensorOp.MIN,
}
_MAX_RANK = 6
_MOST_FOR_ONE_BLOCK = 1024  # a longer reduction keeps its parts in the type of x


def _shapes(problem: ReduceProblem) -> tuple[Shape, Shape]:
    """Those of x and y, with neighbours of one kind merged: MIOpen compiles for each rank."""
    axes = [(size, at in problem.axes) for at, size in enumerate(problem.x.shape) if size > 1]
    x, y = [], []
    for is_reduced, run in itertools.groupby(axes, lambda axis: axis[1]):
        x.append(math.prod(size for size, _ in run))
        y.append(1 if is_reduced else x[-1])
    return tuple(x), tuple(y)


def _runner(handle: Handle, problem: ReduceProblem) -> Runner:
    miopen, descriptor = handle.miopen, handle.create("ReduceTensorDescriptor")
    miopen.miopenSetReduceTensorDescriptor(
        *(descriptor, _OPERATIONS[problem.operation], api.DataType.FLOAT),
        *(api.NanPropagation.PROPAGATE_NAN, api.ReduceTensorIndices.NO_INDICES),
        api.IndicesType.MIOPEN_32BIT_INDICES,
    )
    x, y = (describe_array(handle, shape, problem.dtype) for shape in _shapes(problem))
    with handle.planning():
        size = queried_size(miopen.miopenGetReductionWorkspaceSize, handle, descriptor, x, y)

    def enqueue(call: Call) -> None:
        miopen.miopenReduceTensor(
            *(handle, descriptor, None, 0, call.scratch.pointer, size),
            *(ONE, x, call.x.pointer, ZERO, y, call.y.pointer),
        )

    return Runner(
        "miopen",
        prepare=partial(handle.warmed_up, problem, enqueue, size),
        scratch_bytes=size,
        deterministic=True,
        # A maximum starts from the lowest finite number, and a minimum from the highest.
        traits=[Trait.NON_FINITE] if problem.selects else [],
    )


def _fits(problem: ReduceProblem) -> bool:
    # It must have something to reduce, and its buffer instructions count bytes in an int.
    in_range = problem.count > 1 and problem.x.nbytes < 2**31
    narrow_sums = (
        problem.dtype == float16 and not problem.selects and problem.count > _MOST_FOR_ONE_BLOCK
    )
    return in_range and not narrow_sums and len(_shapes(problem)[0]) <= _MAX_RANK


def runners(handle: Handle, problem: ReduceProblem) -> Iterator[Runner]:
    if problem.kind == "forward" and problem.dtype in KERNEL_TYPES and _fits(problem):
        yield _runner(handle, problem)
