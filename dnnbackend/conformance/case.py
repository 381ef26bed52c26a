"""A problem together with the data to run it on."""

import copy
import math
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import attrs
import ml_dtypes
import numpy

from dnnbackend.conformance.registry import checks_for
from dnnbackend.ops.problem import Problem
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import FLOATS, Array, DType, bool_, store
from dnnbackend.runtime.spec import TensorSpec


class Data(StrEnum):
    """The kinds of random data that a case may run on."""

    NORMAL = "normal"
    INTEGERS = "integers"  # so small that sums are exact in any order, and full of ties
    NON_FINITE = "non_finite"  # normal, with NaN and infinities in the first operand
    LARGE_MEAN = "large_mean"  # the first operand lies far from zero, with a small spread
    WIDE = "wide"  # the first operand has halves, where the kinks are, and sizes up to thousands


FINITE = (Data.NORMAL, Data.INTEGERS, Data.NORMAL)  # to draw from, so a repeat is a weight
ANY_DATA = (*FINITE, Data.NON_FINITE)


@attrs.frozen
class Case:
    """A problem, with its launch values and the recipe for its random data."""

    problem: Problem
    values: Mapping[str, Any] = attrs.field(factory=dict)  # the launch values
    data: Data = Data.NORMAL
    seed: int = 0
    reuses: str | None = None  # the input that the first output is written over

    def __repr__(self) -> str:
        return (
            f"{self.problem} on {self.data} data, values={dict(self.values)}, "
            f"seed={self.seed}, reuses={self.reuses}"
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # hypothesis would spell out every field of every spec

    def arrays(self) -> dict[str, Array]:
        """The contents of every operand that is read."""
        problem, rng = self.problem, numpy.random.default_rng(self.seed)
        names = dict.fromkeys((*problem.input_names, *problem.updated))
        arrays = {name: self._array(name, problem.operands[name], rng) for name in names}
        if adjust := checks_for(problem.op.name).adjust:
            adjust(self, arrays, rng)
        # A backward pass gets the forward's real results. With a reserve, the backend's own
        # forward pass supplies them later.
        if (forward := forward_of(problem)) is not None and problem.op.reserve is None:
            others = [name for name in forward.input_names if name not in arrays]
            inputs = {name: self._array(name, forward.operands[name], rng) for name in others}
            values = {n: v for n, v in self.values.items() if n in forward.SCALES + forward.VALUES}
            results = evaluate(forward, {**arrays, **inputs, **forward.launch_values(values)})
            for name in arrays.keys() & results.keys():
                store(arrays[name], results[name])
        return arrays

    def fresh_values(self) -> dict[str, Any]:
        """The launch values, with a dropout state that has not advanced."""
        return {name: copy.copy(value) for name, value in self.values.items()}

    def _array(self, name: str, spec: TensorSpec, rng: numpy.random.Generator) -> Array:
        shape = stored_shape(spec)
        values: Array
        checks = checks_for(self.problem.op.name)
        if name in checks.ranges:
            values = rng.uniform(*checks.ranges[name], shape)
        elif spec.dtype == bool_:
            values = rng.integers(0, 2, shape)
        elif spec.dtype not in FLOATS:
            limits = numpy.iinfo(spec.dtype)
            reach = 3 if self.data == Data.INTEGERS else limits.max + 1
            values = rng.integers(max(-reach, limits.min), reach, shape)
        elif self.data == Data.INTEGERS:
            values = _small_integers(rng, shape, terms(self.problem), spec.dtype)
        else:
            values = rng.normal(0, 2, shape)
        if (
            self.data == Data.NON_FINITE
            and spec.dtype in FLOATS
            and name == self.problem.input_names[0]
        ):
            odd = [numpy.nan, numpy.inf, -numpy.inf] if checks.infinities else [numpy.nan]
            share = min(0.3, 1 / terms(self.problem))
            values = numpy.where(rng.random(shape) < share, rng.choice(odd, shape), values)
        if self.data == Data.LARGE_MEAN and name == self.problem.input_names[0]:
            values += 1000 if spec.dtype.itemsize > 2 else 50
        if self.data == Data.WIDE and name == self.problem.input_names[0]:
            spread = values * 2 ** rng.uniform(-8, 9, shape)
            values = numpy.where(rng.random(shape) < 0.5, numpy.round(2 * values) / 2, spread)
        array = numpy.empty(spec.shape, spec.dtype)
        store(array, numpy.asarray(values))
        return array


def stored_shape(spec: TensorSpec) -> list[int]:
    """Along an axis of stride 0 there is only one element."""
    return [n if step else min(n, 1) for n, step in zip(spec.shape, spec.strides, strict=True)]


def forward_of(problem: Problem) -> Problem | None:
    """The forward problem whose results a backward one takes as inputs."""
    forward = checks_for(problem.op.name).forward
    return forward(problem) if forward else None


def terms(problem: Problem) -> int:
    """The most terms that one output element sums."""
    return checks_for(problem.op.name).terms(problem)


def typical_image(dtype: DType) -> TensorSpec:
    """The input of most families' typical case."""
    return TensorSpec((2, 8, 8, 8), dtype)


def exact_limit(dtype: DType) -> int:
    """Every integer up to this is exact in the type."""
    return int(2 ** (ml_dtypes.finfo(dtype).nmant + 1)) if dtype in FLOATS else 2**31


def _small_integers(
    rng: numpy.random.Generator, shape: list[int], count: int, dtype: DType
) -> Array:
    """With enough zeros among them that a sum of `count` products stays exact in the type."""
    density = min(1, math.sqrt(exact_limit(dtype) / (6 * count)))
    values = rng.choice([-2, -1, 1, 2], shape)
    return numpy.where(rng.random(shape) < density * 0.9, values, 0)
