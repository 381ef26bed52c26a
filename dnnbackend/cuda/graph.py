"""Expresses a problem as a cuDNN operation graph."""

import ctypes
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from dnnbackend.cuda.descriptor import Descriptor
from dnnbackend.cuda.enums import DATA_TYPES, Kind, NanPropagation, PointwiseMode
from dnnbackend.cuda.handle import Handle
from dnnbackend.cuda.operands import scalar, strides_of
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType, accumulator
from dnnbackend.runtime.regions import Regions
from dnnbackend.runtime.spec import Shape, TensorSpec


class Graph:
    """Collects operations, in the order that they run.

    A unique id links each tensor to its address in a variant pack. The operands' count from 1.

    Attributes:
        constants: By id, the scalars that cuDNN reads from the host.
        offsets: By id, where each temporary tensor lies in `temporaries`.
    """

    def __init__(self, handle: Handle, problem: Problem) -> None:
        self._handle = handle
        self._problem = problem
        self._compute_dtype = accumulator(problem.dtype)
        self._operations: list[Descriptor] = []
        self.operand_ids = {name: number for number, name in enumerate(problem.operands, 1)}
        self._spare_ids = itertools.count(len(problem.operands) + 1)
        self.compute_type = DATA_TYPES[self._compute_dtype]
        self.constants: dict[int, ctypes.c_float | ctypes.c_double] = {}
        self.offsets: dict[int, int] = {}
        self.temporaries = Regions()

    def describe(self, kind: Kind, **attributes: Any) -> Descriptor:
        return Descriptor(self._handle.cudnn, kind, **attributes)

    def operand(
        self, name: str, shape: Shape | None = None, strides: Shape | None = None
    ) -> Descriptor:
        """By default it is packed, in the problem's layout."""
        spec, number = self._problem.operands[name], self.operand_ids[name]
        return self._tensor(number, shape or spec.shape, strides, spec.dtype)

    def intermediate(
        self, shape: Shape, strides: Shape | None = None, dtype: DType | None = None
    ) -> Descriptor:
        """A tensor that is never stored. By default it has the type that the graph computes in."""
        dtype = self._compute_dtype if dtype is None else dtype
        return self._tensor(next(self._spare_ids), shape, strides, dtype, TENSOR_IS_VIRTUAL=True)

    def temporary(self, shape: Shape) -> Descriptor:
        """A row-major tensor in scratch, in the type that the graph computes in."""
        spec, number = TensorSpec(shape, self._compute_dtype), next(self._spare_ids)
        self.offsets[number] = self.temporaries.add(spec).offset
        return self._tensor(number, shape, spec.strides, spec.dtype)

    def constant(self, value: float, rank: int) -> Descriptor:
        number, ones = next(self._spare_ids), (1,) * rank
        self.constants[number] = scalar(value, self._problem.dtype)
        return self._tensor(number, ones, ones, self._compute_dtype, TENSOR_IS_BY_VALUE=True)

    def _tensor(
        self, number: int, shape: Shape, strides: Shape | None, dtype: DType, **attributes: bool
    ) -> Descriptor:
        return self.describe(
            Kind.TENSOR,
            TENSOR_UNIQUE_ID=number,
            TENSOR_DATA_TYPE=DATA_TYPES[dtype],
            TENSOR_DIMENSIONS=shape,
            TENSOR_STRIDES=strides or strides_of(shape, self._problem),
            TENSOR_BYTE_ALIGNMENT=self._handle.device.alignment,
            **attributes,
        )

    def add(self, kind: Kind, **attributes: Any) -> None:
        self._operations.append(self.describe(kind, **attributes))

    def add_pointwise(
        self,
        mode: PointwiseMode,
        x: Descriptor,
        y: Descriptor,
        /,
        settings: Mapping[str, Any] | None = None,
        **attributes: Any,
    ) -> None:
        """`settings` are the function's attributes, and `attributes` the operation's."""
        usual = {
            "POINTWISE_MODE": mode,
            "POINTWISE_MATH_PREC": self.compute_type,
            "POINTWISE_NAN_PROPAGATION": NanPropagation.PROPAGATE_NAN,
        }
        self.add(
            Kind.OPERATION_POINTWISE,
            OPERATION_POINTWISE_PW_DESCRIPTOR=self.describe(
                Kind.POINTWISE, **{**usual, **(settings or {})}
            ),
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


def built(handle: Handle, build: Build, problem: Problem, scales: Mapping[str, float]) -> Graph:
    build(graph := Graph(handle, problem), problem, scales)
    return graph
