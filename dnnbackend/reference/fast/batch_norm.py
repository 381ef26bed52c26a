"""Batch norm in a few passes over blocks: first the reductions, then one that writes the result."""

import math
from collections.abc import Callable
from typing import Any

import numpy

from dnnbackend.ops.batch_norm import BatchNormProblem, parameter_shape
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.reference.fast.blocks import Block, each_block, map_blocks, part
from dnnbackend.reference.formulas.activation import apply, slope
from dnnbackend.reference.formulas.batch_norm import running_statistics, wider
from dnnbackend.runtime.dtypes import Array, accumulator, store

_LONG_RUN = 128
_SHORT_ROW = 64


class _Passes:
    """The state of one launch. Parameters are reshaped to broadcast over the data."""

    def __init__(self, problem: BatchNormProblem, call: Call) -> None:
        self.problem, self.call, self.dtype = problem, call, accumulator(problem.dtype)
        self.shape = parameter_shape(problem.scale, problem.x)
        self.arrays = {name: numpy.asarray(getattr(call, name)) for name in problem.operands}
        for name in self.arrays.keys() & problem.PARAMETERS:
            self.arrays[name] = self.arrays[name].reshape(self.shape)

    def read(self, name: str, block: Block) -> Array:
        return part(self.arrays[name], block).astype(self.dtype, copy=False)

    def total(self, a: Array, b: Array | None = None) -> Array:
        """Sums `a`, or `a * b`, over the elements that share a parameter."""
        total = self._total_as_typed(a, b)
        if numpy.isfinite(total).all():
            return total
        return self._total_as_typed(a.astype(wider(a)), b)  # a partial sum may have overflowed

    def _total_as_typed(self, a: Array, b: Array | None) -> Array:
        inner = 1 + self.problem.scale.rank
        run, kept = math.prod(a.shape[inner:]), (1, *a.shape[1:inner], *self.shape[inner:])
        if run >= _LONG_RUN and a.flags.c_contiguous:
            # BLAS keeps many partial sums along a contiguous run, so it needs no wider type.
            rows = a.reshape(len(a), -1, run)
            other = numpy.ones(run, a.dtype) if b is None else b.reshape(rows.shape)
            return numpy.asarray(numpy.vecdot(rows, other).sum(0, wider(a)).reshape(kept))
        if a.ndim > inner and a.shape[-1] <= _SHORT_ROW:  # widen only the sums of the rows
            terms = (a.sum(-1) if b is None else numpy.einsum("...i,...i", a, b))[..., None]
        else:
            terms = a if b is None else a * b
        return numpy.asarray(terms.sum((0, *range(inner, a.ndim)), wider(a), keepdims=True))

    def sums(self, factors: Callable[[Block], tuple[Array, Array | None]]) -> tuple[Array, Array]:
        """Sums `a` and `a * b` over all blocks, where `factors(block)` gives `a` and maybe `b`."""

        def totals(block: Block) -> tuple[Block, Array, Array | int]:
            a, b = factors(block)
            return block, self.total(a), 0 if b is None else self.total(a, b)

        firsts, products = numpy.zeros((2, *self.shape))
        for block, first, product in map_blocks(totals, self.problem.x):
            part(firsts, block)[...] += first
            part(products, block)[...] += product
        return firsts, products

    def statistics(self) -> tuple[Array, Array]:
        """The batch's mean and biased variance. The second pass corrects the mean's rounding."""
        count = self.problem.count
        guess = (self.sums(lambda b: (self.read("x", b), None))[0] / count).astype(self.dtype)

        def centred_twice(block: Block) -> tuple[Array, Array]:
            centred = self.read("x", block) - part(guess, block)
            return centred, centred

        shift, squares = (each / count for each in self.sums(centred_twice))
        shift = numpy.where(numpy.isfinite(guess), shift, 0)
        return (guess + shift).astype(self.dtype), numpy.maximum(squares - shift**2, 0)

    def inv_std(self, variance: Array) -> Array:
        return numpy.asarray(1 / numpy.sqrt(variance + self.problem.epsilon), self.dtype)

    def before_activation(self, block: Block, mean: Array, gain: Array) -> Array:
        z: Array = self.read("x", block) - part(mean, block)
        z *= part(gain, block)
        z += self.read("offset", block)
        if "side_input" in self.arrays:
            z += self.read("side_input", block)
        return z

    def write(self, block: Any = ..., **results: Array) -> None:
        for name, values in results.items():
            store(self.arrays[name][block], values)

    def normalise(self, mean: Array, inv_std: Array) -> None:
        gain = self.arrays["scale"] * inv_std

        def write_y(block: Block) -> None:
            z = self.before_activation(block, mean, gain)
            self.write(block, y=apply(self.problem.activation, z))

        each_block(write_y, self.problem.x)

    def inference(self) -> None:
        self.normalise(self.arrays["mean"], self.inv_std(self.arrays["variance"]))

    def training(self) -> None:
        mean, variance = self.statistics()
        self.normalise(mean, inv_std := self.inv_std(variance))
        self.write(saved_mean=mean, saved_inv_std=inv_std)
        if self.problem.updated:
            old = self.arrays["mean"], self.arrays["variance"]
            self.write(**running_statistics(self.problem, self.call.factor, old, (mean, variance)))

    def backward(self) -> None:
        problem, given = self.problem, self.arrays
        if "saved_mean" in given:
            mean, inv_std = given["saved_mean"], given["saved_inv_std"]
        else:
            mean, variance = (
                (given["mean"], given["variance"]) if problem.frozen else self.statistics()
            )
            inv_std = self.inv_std(variance)
        gain = given["scale"] * inv_std

        def gradient_and_centred(block: Block) -> tuple[Array, Array]:
            dz = self.read("dy", block)
            if problem.activation:
                dz = dz * slope(problem.activation, self.before_activation(block, mean, gain))
            return dz, self.read("x", block) - part(mean, block)

        doffset, products = self.sums(gradient_and_centred)
        dscale = products * inv_std
        shift = numpy.asarray(doffset / problem.count, self.dtype)
        tilt = numpy.asarray(dscale * inv_std / problem.count, self.dtype)

        def write_dx(block: Block) -> None:
            dz, centred = gradient_and_centred(block)
            unscaled = dz
            if not problem.frozen:  # dz - (centred * tilt + shift), computed in place
                centred *= part(tilt, block)
                centred += part(shift, block)
                unscaled = numpy.subtract(dz, centred, out=centred)
            numpy.multiply(unscaled, part(gain, block), out=given["dx"][block])
            if "dside" in given:
                self.write(block, dside=dz)

        each_block(write_dx, problem.x)
        self.write(dscale=dscale, doffset=doffset)


def batch_norm(problem: BatchNormProblem) -> Launch:
    return lambda call: getattr(_Passes(problem, call), problem.kind)()
