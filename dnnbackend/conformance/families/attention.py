"""Checks of attention."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
import ml_dtypes
import numpy

from dnnbackend.conformance.bounds.attention import backward_bound, forward_bound
from dnnbackend.conformance.case import ANY_DATA, Case, Data, stored_shape
from dnnbackend.conformance.registry import Checks, register_checks
from dnnbackend.conformance.scope import THIN
from dnnbackend.ops import attention as ops
from dnnbackend.ops.attention import AttentionProblem
from dnnbackend.ops.features import Feature
from dnnbackend.ops.operation import Operation
from dnnbackend.runtime.dtypes import Array, DType, accumulator, bool_
from dnnbackend.runtime.spec import Layout, Shape, TensorSpec

if TYPE_CHECKING:
    from numpy.random import Generator

    from dnnbackend.conformance.strategies.builder import CaseBuilder

_LENGTHS = (1, 5, 16, 70, 33, 2, 64, 131, 8, 17, 40, 0)  # some cross blocks of 64 and 128
_FEATURES = (8, 16, 64, 1, 32, 5, 40, 8, 64, 128, 19, 264)  # vendors' kernels need multiples of 8


def _heads_inside(shape: Shape, dtype: DType) -> TensorSpec:
    """A view of `(N, T, heads, features)`, which is how a linear layer leaves it."""
    _, heads, length, features = shape
    step = heads * features
    return TensorSpec(shape, dtype, (max(length, 1) * step, features, step, 1))


def _operand(d: CaseBuilder, shape: Shape, writable: bool = False) -> TensorSpec:
    if d.style == "strided":
        return d.tensor(shape, writable=writable)
    if d.style != Layout.CHANNELS_FIRST and Feature.STRIDED not in d.scope.without:
        return _heads_inside(shape, d.dtype) if d.pick(True, True, False) else d.parameter(shape)
    return d.parameter(shape)


def _draw_mask(d: CaseBuilder, scores: Shape) -> TensorSpec:
    shape = [d.pick(size, size, 1) for size in scores][d.pick(0, 0, 0, 0, 2, 2, 1, 3, 4) :]
    dtypes = [d.dtype, accumulator(d.dtype), *[bool_] * 2 * (str(bool_) not in d.scope.without)]
    dtype = d.pick(*dtypes)
    return d.tensor(shape, dtype) if d.style == "strided" else TensorSpec(shape, dtype)


def _draw_forward(d: CaseBuilder) -> AttentionProblem:
    batch, key_heads = min(d.batch(), 2), d.pick(1, 2, 2, 3)
    heads = key_heads * (d.pick(2, 3) if d.has(ops.SHARED_HEADS, 3) else 1)
    length = d.pick(*_LENGTHS)
    keys = d.pick(*_LENGTHS) if d.flag() else length
    if d.has(THIN, 8):
        length, keys = d.shuffled(d.pick(1, 2, 3), d.pick(257, 769, 2050))
    features = d.pick(*_FEATURES)
    values = d.pick(*_FEATURES) if d.sometimes(3) else features
    if max(features, values) > 64 and max(length, keys) > 64:  # to keep the case quick
        batch, heads, key_heads = min(batch, 1), heads // key_heads, 1
    return ops.attention(
        _operand(d, (batch, heads, length, features)),
        _operand(d, (batch, key_heads, keys, features)),
        _operand(d, (batch, key_heads, keys, values)),
        _draw_mask(d, (batch, heads, length, keys)) if d.has(ops.MASK) else None,
        d.has(ops.CAUSAL),
        d.pick(None, None, None, None, 0.01, 0.01, 1.0, 8.0, -0.25, 0.0),
    )


def _draw(operation: Operation[Any], d: CaseBuilder) -> Case:
    f = _draw_forward(d)
    if operation is ops.ATTENTION_BACKWARD:
        y, dy = _operand(d, f.y.shape, writable=True), _operand(d, f.y.shape)
        reserve = None if d.sometimes(3) else d.parameter(y.shape[:3], accumulator(d.dtype))
        learnt = f.mask is not None and f.mask.dtype != bool_ and d.has(ops.MASK_GRADIENT)
        problem = operation.describe(
            f.q, f.k, f.v, y, dy, f.mask, reserve, f.causal, f.scale, learnt
        )
    else:
        problem = operation.describe(f.q, f.k, f.v, f.mask, f.causal, f.scale)
    heads = {"y", "dq", "dk", "dv"}
    outputs = [name for name in problem.output_names if name in heads]
    specs = {name: _operand(d, problem.operands[name].shape, writable=True) for name in outputs}
    return d.case(problem.with_outputs(specs), (*ANY_DATA, Data.NORMAL, Data.WIDE))


def _fixed(operation: Operation[Any], dtype: DType) -> Iterator[Case]:
    def stated(
        q: TensorSpec, k: TensorSpec, mask: TensorSpec | None, causal: bool, scale: float | None
    ) -> AttentionProblem:
        training = ops.attention_training(q, k, k, mask, causal, scale)
        if operation is ops.ATTENTION_BACKWARD:
            reserve, learnt = training.log_sum, mask is not None and mask.dtype != bool_
            return ops.attention_backward(q, k, k, q, q, mask, reserve, causal, scale, learnt)
        if operation is ops.ATTENTION:
            return ops.attention(q, k, k, mask, causal, scale)
        return training

    x = TensorSpec((2, 2, 16, 16), dtype)
    yield Case(stated(x, x, None, False, None))
    yield Case(stated(x, x, None, False, 8.0))  # scores whose exponentials overflow
    yield Case(stated(x, x, None, True, None), data=Data.NON_FINITE)
    q, k = _heads_inside((1, 4, 70, 16), dtype), _heads_inside((1, 2, 133, 16), dtype)
    yield Case(stated(q, k, TensorSpec((70, 133), bool_), True, None))
    yield Case(stated(k, k, None, True, None))
    for seed in range(2):  # hidden by -inf, and by the lowest number
        yield Case(stated(x, x, TensorSpec((2, 1, 16, 16), dtype), False, None), seed=seed)


def _mask_values(spec: TensorSpec, seed: int, rng: Generator) -> Array:
    """Hides some keys at random, a run of them as padding does, and now and then all."""
    shape = stored_shape(spec)
    kept = rng.random(shape) < 0.8
    if shape and shape[-1] > 1:
        keys = numpy.arange(shape[-1])[:: rng.choice([1, -1])]
        kept &= keys >= rng.integers(shape[-1], size=(*shape[:-1], 1))
    # One query that sees nothing but the lowest number leaves little to check in `dk` and `dv`.
    if len(shape) > 1 and seed % 4 < 2:
        kept &= rng.random((*shape[:-1], 1)) < 0.8
    if spec.dtype == bool_:
        return kept
    hidden = ml_dtypes.finfo(spec.dtype).min if seed % 2 else -numpy.inf
    return numpy.where(kept, rng.normal(0, 2, shape), float(hidden))


def _adjust(case: Case, arrays: dict[str, Array], rng: Generator) -> None:
    specs = case.problem.operands
    if "mask" in arrays:
        arrays["mask"][...] = _mask_values(specs["mask"], case.seed, rng)
    if case.data == Data.NON_FINITE and case.problem.kind != "backward":
        for name in "k", "v":  # `q` has its share already
            shape = stored_shape(specs[name])
            spoilt = rng.random(shape) * numpy.prod(shape) < 1
            numpy.copyto(arrays[name], numpy.array(numpy.nan, specs[name].dtype), where=spoilt)


def _register(operation: Operation[Any]) -> None:
    is_backward = operation is ops.ATTENTION_BACKWARD
    checks = Checks(
        partial(_draw, operation),
        backward_bound if is_backward else forward_bound,
        partial(_fixed, operation),
        terms=lambda problem: 8 * problem.q.shape[3],  # so one query in eight has a NaN
        forward=partial(attrs.evolve, kind="training") if is_backward else None,
        ranges={"mask": (0, 1)},
        adjust=_adjust,
        infinities=False,
    )
    register_checks(operation, checks)


_register(ops.ATTENTION)
_register(ops.ATTENTION_TRAINING)
_register(ops.ATTENTION_BACKWARD)
