"""Wrong copies, arithmetic, borders and dilated poolings."""

import numpy as np

from dnnbackend.ops.operation import known_features
from dnnbackend.ops.window import interior
from dnnbackend.reference.formulas.tensor import scaled_pair, summed_to
from tests.conformance.wrong_backends import wrong

EVERYTHING = known_features()


def has(t, feature):
    return feature in t.problem.features


# Copies


@wrong("transform", EVERYTHING)
def int64_copied_through_float64(t):
    return t.right()  # which is given its inputs in float64


@wrong("transform", EVERYTHING)
def bool_from_the_rounded_value(t):
    x = np.asarray(t.call.x)
    return t.right(x=np.rint(t.x) if t.problem.y.dtype == bool else x)


@wrong("transform", EVERYTHING)
def true_is_a_byte_of_ones(t):
    results = t.right(x=np.asarray(t.call.x))
    if t.problem.y.dtype == bool:
        np.asarray(t.call.y).view(np.uint8)[...] = 255 * (results.pop("y") != 0)
    return results


# Arithmetic


@wrong("elementwise", EVERYTHING)
def number_rounded_to_16_bits(t):
    return t.right(number=float(t.problem.dtype.type(t.number))) if has(t, "number") else t.right()


@wrong("elementwise", EVERYTHING)
def number_always_on_the_right(t):
    return t.right(a=t.b, b=None, a_scale=t.b_scale) if t.a is None else t.right()


@wrong("elementwise", EVERYTHING)
def division_guarded_by_an_epsilon(t):
    return t.right(b=t.b + 1e-12) if has(t, "divide") and t.b is not None else t.right()


@wrong("elementwise_backward", EVERYTHING)
def tie_goes_to_the_first_operand(t):
    a, b = scaled_pair(t)
    results = t.right()
    if t.problem.operation in ("min", "max") and "da" in results:
        results["da"] = results["da"] + summed_to(t.a_scale * t.dy * (a == b) / 2, t.a.shape)
    return results


@wrong("elementwise_backward", EVERYTHING)
def broadcast_gradient_is_a_mean(t):
    return {name: total * total.size / t.dy.size for name, total in t.right().items()}


# Borders


@wrong("pad", EVERYTHING)
def reflection_repeats_the_edge(t):
    x = np.asarray(t.call.x)
    if not has(t, "reflect"):
        return t.right(x=x)
    return {"y": np.pad(x, [(0, 0), (0, 0), *t.problem.amounts], "symmetric")}


@wrong("pad_backward", EVERYTHING)
def border_gradient_is_dropped(t):
    return {"dx": t.dy[interior(t.problem.x.shape[2:], t.problem.amounts)]}


# Dilated pooling


@wrong("pool", EVERYTHING)
def dilated_window_has_no_gaps(t):
    return t.with_setting("pooling", window=t.problem.pooling.reach, dilation=1)


@wrong("pool_backward", EVERYTHING)
def gradient_ignores_dilation(t):
    if t.problem.pooling.mode == "max":
        return t.right()
    return t.with_setting("pooling", window=t.problem.pooling.reach, dilation=1)
