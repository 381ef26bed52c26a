"""`CaseBuilder`, and the strategies for sizes, strides and activations that it draws from."""

from collections.abc import Sequence
from typing import Any, TypeVar

import attrs
from hypothesis import strategies as st

from dnnbackend.conformance.case import ANY_DATA, Case, Data
from dnnbackend.conformance.scope import CHANNEL_COUNTS, EVERYTHING, RANKS, THIN, THIN_SIZES, Scope
from dnnbackend.ops.activation import Activation, ActivationMode
from dnnbackend.ops.batch_norm import parameter_dtype
from dnnbackend.ops.features import Feature
from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec

_Choice = TypeVar("_Choice")

# In each list the simplest comes first, since a failure shrinks toward it.
batches = st.sampled_from([1, 2, 3, 2, 3, 2, 5, 2, 3, 0])
channel_counts = st.sampled_from(CHANNEL_COUNTS)
epsilons = st.sampled_from([1e-5, 0.1, 1e-8])
spatial_ranks = st.sampled_from([2, 2, 2, 1, 3])


def sometimes(one_in: int) -> st.SearchStrategy[bool]:
    return st.sampled_from([False] * (one_in - 1) + [True])


@st.composite
def strided_specs(draw: st.DrawFn, shape: Shape, dtype: DType, writable: bool) -> TensorSpec:
    """Permuted, with gaps, reversed, unaligned and, for an input, broadcast."""
    strides, step = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        factor = draw(st.sampled_from([1, 1, 1, 2, -1] if writable else [1, 1, 1, 2, -1, 0]))
        strides[axis] = step * factor
        step *= max(shape[axis], 1) * max(abs(factor), 1)
    return TensorSpec(shape, dtype, strides, aligned=not draw(sometimes(3)))


@st.composite
def activations(draw: st.DrawFn) -> Activation:
    """Any mode, with its default or other parameters."""
    mode = draw(st.sampled_from([ActivationMode.RELU, *ActivationMode]))
    default = Activation(mode)
    if mode != ActivationMode.POWER and not draw(st.booleans()):
        return default
    choices = {"alpha": [0.25, 2.0], "beta": [0.5, -1.5], "gamma": [2.0, 3.0, 0.5]}
    used = [name for name in choices if getattr(default, name) or mode == ActivationMode.POWER]
    return Activation(mode, **{name: draw(st.sampled_from(choices[name])) for name in used})


optional_activations = st.sampled_from([None, Activation("relu")]) | activations()


@st.composite
def images(draw: st.DrawFn, ranks: st.SearchStrategy[int] = spatial_ranks) -> Shape:
    """Small shapes `(N, C, *spatial)`."""
    sizes = [draw(st.sampled_from([1, 4, 5, 3, 8, 2, 7, 6])) for _ in range(draw(ranks))]
    return (draw(batches), draw(channel_counts), *sizes)


class CaseBuilder:
    """Draws the parts of one case. A failure shrinks towards the first of any choices.

    In one case the operands are all in one layout, or in mixed layouts, or have any strides.

    Attributes:
        dtype: The case's type.
        draw: Hypothesis's function, to draw from any other strategy.
    """

    def __init__(self, draw: st.DrawFn, scope: Scope = EVERYTHING) -> None:
        self.draw, self.scope = draw, scope
        self.dtype = self.pick(*scope.dtypes)
        styles = {
            Layout.CHANNELS_FIRST: "",
            Layout.CHANNELS_LAST: Feature.CHANNELS_LAST,
            "mixed": Feature.STRIDED,
            "strided": Feature.STRIDED,
        }
        allowed = [style for style, needs in styles.items() if needs not in scope.without]
        self.style = self.pick(*allowed, *[style for style in allowed if isinstance(style, Layout)])

    def pick(self, *choices: _Choice) -> _Choice:
        """One of the choices. Repeat one to make it more likely."""
        return self.draw(st.sampled_from(choices))

    def flag(self) -> bool:
        return self.draw(st.booleans())

    def sometimes(self, one_in: int) -> bool:
        return self.draw(sometimes(one_in))

    def several(self, choices: Sequence[_Choice], most: int) -> list[_Choice]:
        return self.draw(st.lists(st.sampled_from(choices), max_size=most))

    def shuffled(self, *items: _Choice) -> list[_Choice]:
        return list(self.draw(st.permutations(items)))

    def has(self, option: str, one_in: int = 2) -> bool:
        """Whether to use a feature. Never, once the backend has shown that it lacks it."""
        if option in self.scope.without:
            return False
        if option in self.scope.favoured:
            return self.pick(False, *[True] * (9 if option == THIN else 2))
        return self.draw(sometimes(one_in))

    def batch(self) -> int:
        return self.draw(batches)

    def epsilon(self) -> float:
        return self.draw(epsilons)

    def any_activation(self) -> Activation:
        return self.draw(activations())

    def rank(self, *ranks: int) -> int:
        """A number of spatial axes."""
        ranks = ranks or (2, 2, 2, 1, 3)
        allowed = [rank for rank in ranks if RANKS[rank] not in self.scope.without]
        return self.pick(*allowed) if allowed else ranks[0]

    def scale(self) -> float:
        return self.pick(0.5, -2.0, 0.01) if self.has(Feature.SCALED) else 1.0

    def activation(self) -> Activation | None:
        return None if Feature.ACTIVATION in self.scope.without else self.draw(optional_activations)

    def thin(self, sizes: Sequence[int], lengths: Sequence[int] = THIN_SIZES) -> list[int]:
        """The same sizes; or, now and then, tiny ones with one that is very long."""
        if not (sizes and self.has(THIN, 8)):
            return list(sizes)
        thin = [min(size, 2) if at < 2 else 1 for at, size in enumerate(sizes)]
        thin[self.pick(*range(len(sizes)))] = self.pick(*lengths)
        return thin

    def image(self, *ranks: int) -> Shape:
        """A shape `(N, C, *spatial)`, with one of these numbers of spatial axes. N may be 0."""
        return tuple(self.thin(self.draw(images(st.just(self.rank(*ranks))))))

    def any_shape(self) -> Shape:
        """A shape with 0 to 5 axes."""
        shape = self.image(2, 0, 1, 3)
        return shape[: self.pick(0, 1)] if self.sometimes(8) else shape

    def tensor(self, shape: Sequence[int], dtype: Any = None, writable: bool = False) -> TensorSpec:
        """An operand in the case's style of strides. Unless `writable`, it may be broadcast."""
        dtype = self.dtype if dtype is None else dtype
        if self.style == "strided" and self.draw(st.booleans()):
            return self.draw(strided_specs(tuple(shape), dtype, writable))
        layout = self.style if isinstance(self.style, Layout) else self.pick(*Layout)
        return TensorSpec.packed(shape, dtype, layout)

    def parameter(self, shape: Sequence[int], dtype: Any = None) -> TensorSpec:
        """An operand that is never channels-last."""
        if self.style == "strided":
            return self.tensor(shape, dtype, writable=True)
        return TensorSpec(shape, self.dtype if dtype is None else dtype)

    def norm_parameters(self, shape: Shape) -> list[TensorSpec]:
        """Scale, offset, mean and variance."""
        each = shape[1:] if self.has(Feature.PER_ACTIVATION, 4) else shape[1:2]
        return [self.parameter(each, parameter_dtype(self.dtype)) for _ in range(4)]

    def case(self, problem: Problem, data: Sequence[Data] = ANY_DATA, **values: Any) -> Case:
        """Finishes a case: draws the outputs' strides, in-place use, and the kind of data."""
        first = problem.outputs[0]
        if not isinstance(self.style, Layout):
            outputs = zip(problem.output_names, problem.outputs, strict=True)
            problem = problem.with_outputs(
                {n: self.tensor(s.shape, s.dtype, writable=True) for n, s in outputs}
            )
        reusable = [
            name
            for name, spec in problem.operands.items()
            if name in problem.op.reusable
            and (spec.shape, spec.dtype) == (first.shape, first.dtype)
            and not spec.overlaps_itself()
        ]
        reuses = self.pick(*reusable) if reusable and self.has(Feature.IN_PLACE, 4) else None
        if reuses:
            output = {problem.output_names[0]: problem.operands[reuses]}
            problem = attrs.evolve(problem.with_outputs(output), in_place=True)
        return Case(problem, values, self.pick(*data), self.pick(*range(100)), reuses)
