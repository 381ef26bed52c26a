"""The steps that batch norm and group norm share. All work on float32 `(N, C, positions)`."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy

from dnnbackend import Activation, Call, Layout, TensorSpec
from dnnbackend.extend import Slot
from dnnbackend.onednn import activation
from dnnbackend.onednn.descriptors import Binary, Description, Eltwise, PostOp, Sum
from dnnbackend.onednn.enums import Algorithm, Arg, Normalization, Propagation
from dnnbackend.onednn.schedule import Schedule, packed

PARAMETERS = frozenset({"norm_scale", "norm_offset", "wide_parameters"})  # features
_AFFINE = Normalization.USE_SCALE | Normalization.USE_SHIFT
LONGEST_ROW = 1 << 16  # layer norm's code grows with the row, and so does its sums' error
_CACHED_ELEMENTS = 1 << 17


class Norm(NamedTuple):
    """Vectors for `(x - mean) / sqrt(variance + epsilon) * scale + offset`."""

    mean: Slot
    variance: Slot
    scale: Slot
    offset: Slot
    epsilon: float

    @property
    def reads(self) -> dict[Arg, Slot]:
        return dict(zip((Arg.MEAN, Arg.VARIANCE, Arg.SCALE, Arg.SHIFT), self[:4], strict=True))


def planes(slot: Slot, layout: Layout, samples: int | None = None) -> Slot:
    """A packed image with three axes. With `samples=1`, the batch joins its outer axis."""
    samples, channels = samples or slot.shape[0], slot.shape[1]
    if layout == Layout.CHANNELS_FIRST:
        channels *= slot.shape[0] // samples
    shape = samples, channels, slot.size // (samples * channels)
    return slot.as_strided(shape, TensorSpec.packed(shape, slot.dtype, layout).strides)


def layout_for(x: TensorSpec, epsilon: float) -> Layout:
    """`normalise` multiplies out in channels-first, which an infinite gain would not survive."""
    is_last = epsilon < 1e-30 or x.size == x.shape[0] * x.shape[1]
    return Layout.CHANNELS_LAST if is_last else x.layout


def _describe_batch_norm(
    schedule: Schedule, kind: Propagation, x: Slot, epsilon: float, flags: int
) -> Description:
    """oneDNN's kernels for channels-first are plain loops, ten times as slow."""
    x = packed(x, Layout.CHANNELS_LAST, "float32")
    return schedule.describe("batch_normalization_forward", kind, x, x, epsilon, flags)


def describe_layer_norm(
    schedule: Schedule, kind: Propagation, x: Slot, epsilon: float, flags: int = 0
) -> Description:
    x = packed(x)
    return schedule.describe("layer_normalization_forward", kind, x, x, None, epsilon, flags)


def binary(
    schedule: Schedule, algorithm: Algorithm, a: Slot, b: Slot, y: Slot, *post_ops: PostOp
) -> None:
    description = schedule.describe("binary", algorithm, y, b, y, post_ops=post_ops)
    schedule.run(description, {Arg.SRC: a, Arg.SRC_1: b}, {Arg.DST: y})


def normalise(schedule: Schedule, x: Slot, norm: Norm, y: Slot, layout: Layout) -> None:
    if layout == Layout.CHANNELS_LAST:
        kind, flags = Propagation.FORWARD_INFERENCE, _AFFINE | Normalization.USE_GLOBAL_STATS
        description = _describe_batch_norm(schedule, kind, x, norm.epsilon, flags)
        return schedule.run(description, {Arg.SRC: x, **norm.reads}, {Arg.DST: y})
    with schedule.scope():
        mean, variance, scale, offset = (schedule.staged(v).reshape((1, -1)) for v in norm[:4])
        gain, shift = schedule.floats(*mean.shape), schedule.floats(*mean.shape)
        root = Eltwise(Algorithm.ELTWISE_LINEAR, 1, norm.epsilon), Eltwise(Algorithm.ELTWISE_SQRT)
        from_offset = Eltwise(Algorithm.ELTWISE_LINEAR, -1), Binary(Algorithm.BINARY_ADD, offset)
        binary(schedule, Algorithm.BINARY_MAX, variance, variance, shift, *root)
        binary(schedule, Algorithm.BINARY_DIV, scale, shift, gain)
        binary(schedule, Algorithm.BINARY_MUL, mean, gain, shift, *from_offset)
        gain, shift = gain.reshape((1, -1, 1)), shift.reshape((1, -1, 1))
        binary(schedule, Algorithm.BINARY_MUL, x, gain, y, Binary(Algorithm.BINARY_ADD, shift))


def finish(schedule: Schedule, y: Slot, side: Slot | None, function: Activation) -> None:
    """Batch norm's own ReLU loses NaN, and it fuses nothing else."""
    if side is not None:
        binary(schedule, Algorithm.BINARY_ADD, y, schedule.staged(side, y.layout), y)
    if function:
        activation.apply(schedule, function, y, y)


def variance_from(_: Call, inv_std: Any, variance: Any) -> None:
    """oneDNN saves the variance instead. This one goes with an epsilon of 0."""
    variance[...] = 1 / numpy.square(inv_std, dtype=numpy.float64)


def _gradients_of_planes(
    schedule: Schedule, x: Slot, dy: Slot, norm: Norm, results: tuple[Slot, ...], frozen: bool
) -> None:
    """`dx = dy * gain + (x - mean) * tilt + shift`. This is faster than changing the layout."""

    def sums(_: Call, centred: Any, dy: Any, variance: Any, scale: Any, *outputs: Any) -> None:
        terms, dscale, doffset = outputs
        inv_std = 1 / numpy.sqrt(variance.astype(numpy.float64) + norm.epsilon)
        plain = numpy.vecdot(dy, numpy.ones_like(dy[0, 0])).sum(0, numpy.float64)
        weighted = numpy.vecdot(dy, centred).sum(0, numpy.float64) * inv_std
        dscale[...], doffset[...], terms[0] = weighted, plain, (gain := scale * inv_std)
        gain /= -count
        terms[1], terms[2] = gain * inv_std * weighted, gain * plain

    (dx, *totals), count = results, x.size // x.shape[1]
    terms, mean = schedule.floats(3, x.shape[1]), schedule.staged(norm.mean)
    gain, tilt, shift = (terms[n].reshape((1, -1, 1)) for n in range(3))
    binary(schedule, Algorithm.BINARY_SUB, x, mean.reshape(gain.shape), dx)
    schedule.in_numpy(sums, dx, dy, norm.variance, norm.scale, terms, *totals)
    if frozen:
        return binary(schedule, Algorithm.BINARY_MUL, dy, gain, dx)
    binary(schedule, Algorithm.BINARY_MUL, dx, tilt, dx, Binary(Algorithm.BINARY_ADD, shift))
    binary(schedule, Algorithm.BINARY_MUL, dy, gain, dx, Sum())


def gradients(
    schedule: Schedule, x: Slot, dy: Slot, norm: Norm, results: tuple[Slot, ...], frozen: bool
) -> None:
    """`results` are `dx`, `dscale` and `doffset`."""
    if not x.spec.is_packed(Layout.CHANNELS_LAST):
        return _gradients_of_planes(schedule, x, dy, norm, results, frozen)
    flags = _AFFINE | (Normalization.USE_GLOBAL_STATS if frozen else 0)
    forward = _describe_batch_norm(schedule, Propagation.FORWARD_TRAINING, x, norm.epsilon, flags)
    image = packed(x, Layout.CHANNELS_LAST, "float32")
    arguments = Propagation.BACKWARD, image, image, image, norm.epsilon, flags
    description = schedule.describe("batch_normalization_backward", *arguments, forward)
    reads = {Arg.SRC: x, Arg.DIFF_DST: dy, **norm.reads, Arg.SHIFT: None}
    roles = Arg.DIFF_SRC, Arg.DIFF_SCALE, Arg.DIFF_SHIFT
    schedule.run(description, reads, dict(zip(roles, results, strict=True)))


class Moments(NamedTuple):
    """The mean and variance of each stretch of each channel."""

    table: Slot  # (2, N, C, stretches)
    shares: Any  # of the positions, for each stretch

    def pooled(self, table: Any, axis: int) -> tuple[Any, Any]:
        """Over the stretches and one more axis of the means, which is kept with a size of 1."""
        if table.shape[-1] == table.shape[axis + 1] == 1:
            return table[0, ..., 0], table[1, ..., 0]
        table, axes = table.astype(numpy.float64), (axis, -1)
        means, variances, weights = table[0], table[1], self.shares / table.shape[axis + 1]
        mean = numpy.add.reduce(means * weights, axes, keepdims=True)
        means -= mean
        variances += means * means
        return mean[..., 0], numpy.add.reduce(variances * weights, axes, keepdims=True)[..., 0]


def _stretches(x: Slot) -> Iterator[slice]:
    """Short enough to stay in the cache, and for oneDNN's sums, which go term by term."""
    cached, accurate = _CACHED_ELEMENTS // x.shape[1], 12 * math.isqrt(x.shape[2])
    length = min(max(cached, 256), max(accurate, 512))
    return (slice(at, min(at + length, x.shape[2])) for at in range(0, x.shape[2], length))


def moments(schedule: Schedule, x: Slot, layout: Layout, spare: Slot | None) -> Moments:
    """oneDNN finds them only as it normalises, so it may overwrite `spare`, a tensor like `x`."""
    (samples, channels, positions), kind = x.shape, Propagation.FORWARD_TRAINING
    if layout == Layout.CHANNELS_FIRST:
        length = next(n for n in range(min(positions, LONGEST_ROW), 0, -1) if not positions % n)
        count, x = positions // length, x.reshape((-1, length))
        table = schedule.floats(2, x.shape[0])
        description = describe_layer_norm(schedule, kind, x, 1)
        with schedule.scope():
            y = spare.reshape(x.shape) if spare else schedule.floats(*x.shape)
            writes = {Arg.DST: y, Arg.MEAN: table[0], Arg.VARIANCE: table[1]}
            schedule.run(description, {Arg.SRC: x}, writes)
        return Moments(table.reshape((2, samples, channels, count)), numpy.full(count, 1 / count))

    @functools.cache
    def described(spec: TensorSpec) -> Description:
        return _describe_batch_norm(schedule, kind, Slot(x.source, 0, spec, 1), 1, 0)

    stretches = list(_stretches(x))
    table = schedule.floats(2, samples, len(stretches), channels)
    for n, at in numpy.ndindex(samples, len(stretches)):
        part = x[n : n + 1, :, stretches[at]]
        with schedule.scope():
            y = schedule.temporary_like(part, layout)
            writes = {Arg.DST: y, Arg.MEAN: table[0, n, at], Arg.VARIANCE: table[1, n, at]}
            schedule.run(described(part.spec), {Arg.SRC: part}, writes)
    shares = numpy.array([each.stop - each.start for each in stretches]) / positions
    return Moments(table.permute((0, 1, 3, 2)), shares)
