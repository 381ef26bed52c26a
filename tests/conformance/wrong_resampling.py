"""Wrong backends for resizing, adaptive pooling and transposed convolution."""

import attrs
import numpy as np

import dnnbackend as dnn
from dnnbackend.ops.resampling import Taps
from dnnbackend.ops.resize import RESIZE
from dnnbackend.reference.formulas.resize import weighted_sums
from tests.conformance.wrong_backends import wrong

ANY_RESIZE = {*dnn.Feature, *RESIZE.features}

# Resizing


def with_taps(t, taps_for):
    [source], [result] = t.problem.input_names, t.problem.output_names
    return {result: weighted_sums(t.problem, taps_for, getattr(t, source))}


def copying(t, position):
    def taps_for(old, new):
        return Taps(np.arange(new), position(np.arange(new), old, new), np.ones(new))

    return with_taps(t, taps_for) if t.problem.mode == "nearest" else t.right()


def interpolating(t, place, keeps_zeros=False):
    def taps_for(old, new):
        at = np.clip(place(np.arange(new), *t.problem.grid(old, new)), 0, old - 1).astype(float)
        below = at.astype(int)
        sources = np.r_[below, np.minimum(below + 1, old - 1)]
        weights = np.r_[1 - (at - below), at - below]
        kept = (weights > 0) | keeps_zeros
        return Taps(np.tile(np.arange(new), 2)[kept], sources[kept], weights[kept])

    return with_taps(t, taps_for) if t.problem.mode == "linear" else t.right()


@wrong("resize", handles=ANY_RESIZE)
def nearest_by_centres(t):
    return copying(t, lambda p, old, new: (2 * p + 1) * old // (2 * new))


@wrong("resize_backward", handles=ANY_RESIZE)
def nearest_gradient_in_exact_arithmetic(t):
    return copying(t, lambda p, old, new: p * old // new)


@wrong("resize", handles=ANY_RESIZE)
def ignored_align_corners(t):
    return t.right(attrs.evolve(t.problem, align_corners=False))


@wrong("resize", handles=ANY_RESIZE)
def positions_in_float32(t):
    return interpolating(t, lambda p, start, step, unit: np.float32((start + p * step) / unit))


@wrong("resize", handles=ANY_RESIZE)
def nan_through_a_weight_of_zero(t):
    return interpolating(t, lambda p, start, step, unit: (start + p * step) / unit, True)


@wrong("resize_backward", handles=ANY_RESIZE)
def gradient_loses_the_clamped_border(t):
    def taps_for(old, new):
        taps, (start, step, _) = t.problem.taps(old, new), t.problem.grid(old, new)
        return taps._replace(weights=taps.weights * (start + taps.targets * step >= 0))

    return with_taps(t, taps_for) if t.problem.mode == "linear" else t.right()


# Adaptive pooling


@wrong("adaptive_pool")
def windows_that_never_overlap(t):
    if t.problem.mode == "max" or t.x.shape[2] < t.problem.y.shape[2]:
        return t.right()
    old, new = t.problem.sizes[0]
    starts = np.arange(new) * old // new
    means = [part.mean(2) for part in np.split(t.x, starts[1:], 2)]
    x = np.stack(means, 2)
    return t.right(attrs.evolve(t.problem, x=t.problem.x.like(x.shape)), x=x)


@wrong("adaptive_pool")
def global_sum_in_16_bits(t):
    if t.problem.mode == "max" or t.problem.dtype != "float16" or t.problem.y.shape[2:] != (1, 1):
        return t.right()
    shares = (t.x / t.x[0, 0].size).reshape(*t.x.shape[:2], -1).astype(np.float16)
    return {"y": shares.cumsum(2)[..., -1:, None]}


@wrong("adaptive_pool")
def adaptive_maximum_skips_nan(t):
    return (
        t.right(x=np.where(np.isnan(t.x), -np.inf, t.x)) if t.problem.mode == "max" else t.right()
    )


@wrong("adaptive_pool_training")
def index_of_the_last_maximum(t):
    later = np.arange(t.x[0, 0].size).reshape(t.x.shape[2:]) * 2.0**-40
    return t.right(x=t.x + later) | {"y": t.right()["y"]}


@wrong("adaptive_pool_backward")
def overlapping_gradients_overwrite(t):
    if t.problem.indices is None:
        return t.right()
    dx = np.zeros((*t.x.shape[:2], t.x[0, 0].size))
    flat = (*dx.shape[:2], -1)
    np.put_along_axis(dx, np.asarray(t.indices).reshape(flat), t.dy.reshape(flat), 2)
    return {"dx": dx.reshape(t.x.shape)}


# Transposed convolution


@wrong("convolve_transposed")
def output_padding_holds_only_the_bias(t):
    y, plain = t.right()["y"], t.problem.plain
    reach = (t.w.shape[-1] - 1) * plain.conv.dilation[-1] + 1
    size = (t.x.shape[-1] - 1) * plain.conv.stride[-1] + reach - sum(plain.conv.padding[-1])
    y[..., size:] = t.right(x=0 * t.x)["y"][..., size:]
    return {"y": y}


@wrong("convolve_transposed")
def convolution_with_a_flipped_filter(t):
    return t.with_setting("conv", flip_filter=not t.problem.conv.flip_filter)


@wrong("convolve_transposed_training")
def reserve_without_the_bias(t):
    return t.right(bias=None) | {"y": t.right()["y"]}


@wrong("convolve_transposed_backward")
def bias_gradient_skips_the_activation(t):
    plain = attrs.evolve(t.problem, activation=dnn.Activation("identity"))
    return t.right() | {name: each for name, each in t.right(plain).items() if name == "dbias"}
