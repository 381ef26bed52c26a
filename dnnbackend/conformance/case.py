"""A problem together with the data to run it on."""

import copy
import math
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import attrs
import ml_dtypes
import numpy

from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.batch_norm import BatchNormProblem
from dnnbackend.ops.lrn import LrnProblem
from dnnbackend.ops.pooling import PoolingProblem
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import FLOATS, Array, DType, store
from dnnbackend.runtime.spec import TensorSpec


class Data(StrEnum):
    NORMAL = "normal"
    INTEGERS = "integers"  # so small that sums are exact in any order, and full of ties
    NON_FINITE = "non_finite"  # normal, with NaN and infinities in the first operand
    LARGE_MEAN = "large_mean"  # the first operand lies far from zero, with a small spread


@attrs.frozen
class Case:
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
        if isinstance(problem, RnnProblem):
            return self._tamed(problem, arrays, rng)
        if (forward := forward_of(problem)) is not None:
            # What a backward pass takes from the forward must be the forward's.
            results = evaluate(forward, {**arrays, **forward.launch_values({})})
            for name in arrays.keys() & results.keys():
                store(arrays[name], results[name])
        return arrays

    def fresh_values(self) -> dict[str, Any]:
        """The launch values, with a dropout state that has not advanced."""
        return {name: copy.copy(value) for name, value in self.values.items()}

    def _tamed(
        self, problem: RnnProblem, arrays: dict[str, Array], rng: numpy.random.Generator
    ) -> dict[str, Array]:
        """Keeps a recurrence from blowing up, and poisons what lies past each length."""
        for name, array in arrays.items():
            if self.data == Data.NORMAL:
                store(array, array.astype(float) / 2)
            elif name != "params":
                store(array, numpy.sign(array.astype(float)))
        for part in problem.rnn.unpack(arrays["params"]):
            inputs = part.shape[1] if part.ndim == 2 else 4
            if self.data == Data.NORMAL:
                store(part, part.astype(float) / math.sqrt(2 * inputs))
            else:
                store(
                    part, numpy.sign(part.astype(float)) * (rng.random(part.shape) < 0.8 / inputs)
                )
        if (lengths := self.values.get("lengths")) is not None:
            past = numpy.arange(problem.x.shape[0])[:, None] >= numpy.array(lengths)
            for name in arrays.keys() & {"x", "dy"}:
                arrays[name][past] = numpy.nan
        return arrays

    def _array(self, name: str, spec: TensorSpec, rng: numpy.random.Generator) -> Array:
        # Along an axis of stride 0 there is only one element.
        shape = [
            min(n, 1) if not step else n for n, step in zip(spec.shape, spec.strides, strict=True)
        ]
        values: Array
        if name == "variance":
            values = rng.uniform(0.25, 2, shape)
        elif name == "scales":
            values = rng.uniform(0.001, 0.002, shape)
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
            # In a sum, an infinity turns to NaN or not with the order of the terms.
            odd = (
                [numpy.nan] if hasattr(self.problem, "conv") else [numpy.nan, numpy.inf, -numpy.inf]
            )
            share = min(0.3, 1 / terms(self.problem))
            values = numpy.where(rng.random(shape) < share, rng.choice(odd, shape), values)
        if self.data == Data.LARGE_MEAN and name == self.problem.input_names[0]:
            values += 1000 if spec.dtype.itemsize > 2 else 50
        array = numpy.empty(spec.shape, spec.dtype)
        store(array, numpy.asarray(values))
        return array


def forward_of(problem: Problem) -> Problem | None:
    """The forward problem whose results a backward one takes as inputs."""
    match problem:
        case ActivationProblem(kind="backward") | LrnProblem(kind="backward"):
            return attrs.evolve(problem, kind="forward")
        case PoolingProblem(kind="backward"):
            return attrs.evolve(problem, kind="training")
        case BatchNormProblem(kind="backward"):
            kind = "inference" if problem.frozen else "training"
            saved = problem.scale
            return attrs.evolve(
                problem, kind=kind, y=problem.x, saved_mean=saved, saved_inv_std=saved
            )
        case RnnProblem(kind="backward"):
            h, c = problem.dh0, problem.dc0
            return attrs.evolve(problem, kind="training", h=h, c=c, origin=None)
    return None


def terms(problem: Problem) -> int:
    """The most terms that one output element sums."""
    match problem.signature.method:
        case "convolve" | "fused_convolve" | "convolve_quantized":
            return math.prod(problem.operands["w"].shape[1:])
        case "convolve_backward_data":
            w = problem.operands["w"]
            return w.size // problem.operands["dx"].shape[1]
        case "convolve_backward_filter" | "convolve_backward_bias":
            dy = problem.operands["dy"]
            return dy.size // dy.shape[1] + 1
        case "rnn_forward" | "rnn_backward":
            return 1  # see `Case._tamed`
        case _:
            return max(problem.flops // max(problem.outputs[0].size, 1), 1)


def exact_limit(dtype: DType) -> int:
    """Every integer up to this is exact in the type."""
    return int(2 ** (ml_dtypes.finfo(dtype).nmant + 1)) if dtype in FLOATS else 2**31


def _small_integers(
    rng: numpy.random.Generator, shape: list[int], count: int, dtype: DType
) -> Array:
    """Thinned with zeros where `count` products would otherwise outgrow the type."""
    density = min(1, math.sqrt(exact_limit(dtype) / (6 * count)))
    values = rng.choice([-2, -1, 1, 2], shape) * (rng.random(shape) < density * 0.9)
    return numpy.asarray(values)
