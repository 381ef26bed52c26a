"""Types, sizes, strides and activations: what the cases of every family draw from."""

from collections.abc import Sequence
from typing import Any

import attrs
from hypothesis import strategies as st

from dnnbackend.conformance.case import Case, Data
from dnnbackend.ops import batch_norm
from dnnbackend.ops.activation import Activation, ActivationMode
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import (
    DType,
    bfloat16,
    float16,
    float32,
    float64,
)
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec, packed_strides

floats = st.sampled_from([float32, float16, bfloat16, float64])
batches = st.sampled_from([1, 2, 3, 1, 2, 3, 2, 5, 2, 0])
# Multiples of 8 reach vectorised and tensor-core kernels.
channel_counts = st.sampled_from([1, 2, 3, 8, 5, 16, 4])
scales = st.sampled_from([1.0, 1.0, 0.5, -2.0, 0.01])
epsilons = st.sampled_from([1e-5, 1e-3, 1e-8])


def sometimes(one_in: int) -> st.SearchStrategy[bool]:
    return st.sampled_from([False] * (one_in - 1) + [True])


@st.composite
def strided_specs(draw: st.DrawFn, shape: Shape, dtype: DType, writable: bool) -> TensorSpec:
    """Permuted, with gaps, reversed, unaligned and, for an input, broadcast."""
    strides, step = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        factor = draw(st.sampled_from([1, 1, 1, 2, -1] + [0] * (not writable)))
        strides[axis] = step * factor
        step *= max(shape[axis], 1) * max(abs(factor), 1)
    return TensorSpec(shape, dtype, strides, aligned=not draw(sometimes(3)))


class Placer:
    """Gives one case's operands their strides: all in one layout, or each its own way."""

    def __init__(self, draw: st.DrawFn) -> None:
        self.draw = draw
        self.style = draw(st.sampled_from([*Layout, *Layout, "mixed", "strided"]))

    def __call__(self, shape: Sequence[int], dtype: DType, writable: bool = False) -> TensorSpec:
        if self.style == "strided" and self.draw(st.booleans()):
            return self.draw(strided_specs(tuple(shape), dtype, writable))
        layout = (
            self.style if isinstance(self.style, Layout) else self.draw(st.sampled_from(Layout))
        )
        return TensorSpec(shape, dtype, packed_strides(shape, layout))

    def parameter(self, shape: Sequence[int], dtype: DType) -> TensorSpec:
        return self(shape, dtype, True) if self.style == "strided" else TensorSpec(shape, dtype)

    def optional(self, shape: Sequence[int], dtype: DType) -> TensorSpec | None:
        return self(shape, dtype) if self.draw(st.booleans()) else None

    def case(self, problem: Problem, finite: bool = False, **values: Any) -> Case:
        """Places the outputs too, sometimes over an input, and draws the data."""
        draw, first = self.draw, problem.outputs[0]
        if not isinstance(self.style, Layout):
            outputs = zip(problem.output_names, problem.outputs, strict=True)
            problem = problem.with_outputs({n: self(s.shape, s.dtype, True) for n, s in outputs})
        reusable = [
            name
            for name, spec in problem.operands.items()
            if name in problem.signature.reusable
            and (spec.shape, spec.dtype) == (first.shape, first.dtype)
            and not spec.overlaps_itself()
        ]
        in_place = bool(reusable) and draw(sometimes(4))
        reuses = draw(st.sampled_from(reusable)) if in_place else None
        if reuses:
            output = {problem.output_names[0]: problem.operands[reuses]}
            problem = attrs.evolve(problem.with_outputs(output), in_place=True)
        kinds = [Data.NORMAL, Data.INTEGERS, Data.NORMAL] + [Data.NON_FINITE] * (not finite)
        return Case(
            problem, values, draw(st.sampled_from(kinds)), draw(st.integers(0, 999)), reuses
        )


@st.composite
def activations(draw: st.DrawFn) -> Activation:
    mode = draw(st.sampled_from([ActivationMode.RELU, *ActivationMode]))
    default = Activation(mode)
    if draw(st.booleans()) and mode != ActivationMode.POWER:
        return default
    choices = {"alpha": [0.25, 2.0], "beta": [0.5, -1.5], "gamma": [2.0, 3.0, 0.5]}
    used = [name for name in choices if getattr(default, name) or mode == ActivationMode.POWER]
    return Activation(mode, **{name: draw(st.sampled_from(choices[name])) for name in used})


optional_activations = st.sampled_from([None, Activation("relu")]) | activations()
spatial_ranks = st.sampled_from([2, 2, 2, 1, 3])


@st.composite
def images(draw: st.DrawFn, ranks: st.SearchStrategy[int] = spatial_ranks) -> Shape:
    sizes = [draw(st.integers(1, 8)) for _ in range(draw(ranks))]
    return (draw(batches), draw(channel_counts), *sizes)


any_shapes = images(st.integers(0, 3)) | st.lists(st.integers(1, 9), max_size=2).map(tuple)


def norm_parameters(place: Placer, shape: Shape, dtype: DType) -> list[TensorSpec]:
    """Scale, offset, mean and variance."""
    each = shape[1:] if place.draw(sometimes(4)) else shape[1:2]
    return [place.parameter(each, batch_norm.parameter_dtype(dtype)) for _ in range(4)]
