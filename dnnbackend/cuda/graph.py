"""Expresses a problem as a cuDNN operation graph."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from dnnbackend.cuda.descriptor import Descriptor
from dnnbackend.cuda.enums import DATA_TYPES, Kind, NanPropagation, PointwiseMode
from dnnbackend.cuda.handle import Handle
from dnnbackend.cuda.operands import strides_of
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType, accumulator
from dnnbackend.runtime.spec import Shape


def operand_ids(problem: Problem) -> dict[str, int]:
    """Each operand's unique id, which links a graph's tensor to a variant pack's address."""
    return {name: number for number, name in enumerate(problem.operands, 1)}


class Graph:
    """Collects operations, in the order that they run."""

    def __init__(self, handle: Handle, problem: Problem) -> None:
        self._handle = handle
        self._problem = problem
        self._compute_dtype = accumulator(problem.dtype)
        self._operations: list[Descriptor] = []
        self._spare_ids = itertools.count(len(problem.operands) + 1)
        self.compute_type = DATA_TYPES[self._compute_dtype]

    def describe(self, kind: Kind, **attributes: Any) -> Descriptor:
        return Descriptor(self._handle.cudnn, kind, **attributes)

    def operand(self, name: str, shape: Shape | None = None) -> Descriptor:
        spec, number = self._problem.operands[name], operand_ids(self._problem)[name]
        return self._tensor(number, shape or spec.shape, spec.dtype, virtual=False)

    def intermediate(self, shape: Shape) -> Descriptor:
        return self._tensor(next(self._spare_ids), shape, self._compute_dtype, virtual=True)

    def _tensor(self, number: int, shape: Shape, dtype: DType, virtual: bool) -> Descriptor:
        return self.describe(
            Kind.TENSOR,
            TENSOR_UNIQUE_ID=number,
            TENSOR_DATA_TYPE=DATA_TYPES[dtype],
            TENSOR_DIMENSIONS=shape,
            TENSOR_STRIDES=strides_of(shape, self._problem),
            TENSOR_BYTE_ALIGNMENT=self._handle.device.alignment,
            TENSOR_IS_VIRTUAL=virtual,
        )

    def add(self, kind: Kind, **attributes: Any) -> None:
        self._operations.append(self.describe(kind, **attributes))

    def add_pointwise(
        self, mode: PointwiseMode, x: Descriptor, y: Descriptor, /, **attributes: Any
    ) -> None:
        function = self.describe(
            Kind.POINTWISE,
            POINTWISE_MODE=mode,
            POINTWISE_MATH_PREC=self.compute_type,
            POINTWISE_NAN_PROPAGATION=NanPropagation.PROPAGATE_NAN,
        )
        self.add(
            Kind.OPERATION_POINTWISE,
            OPERATION_POINTWISE_PW_DESCRIPTOR=function,
            OPERATION_POINTWISE_XDESC=x,
            OPERATION_POINTWISE_YDESC=y,
            **attributes,
        )

    def finish(self) -> Descriptor:
        return self.describe(
            Kind.OPERATIONGRAPH,
            OPERATIONGRAPH_OPS=self._operations,
            OPERATIONGRAPH_HANDLE=self._handle,
        )


# Adds a problem's operations to a graph, given the values of the scales that are not 1.
Build = Callable[[Graph, Any, Mapping[str, float]], None]


def operation_graph(
    handle: Handle, build: Build, problem: Problem, scales: Mapping[str, float]
) -> Descriptor:
    build(graph := Graph(handle, problem), problem, scales)
    return graph.finish()
