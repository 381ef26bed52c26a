"""Wrong softmaxes, losses, norms and reductions. See wrong_backends.py."""

import attrs
import numpy as np

import dnnbackend as dnn
from dnnbackend.ops.activation import WITH_ANY_ACTIVATION
from dnnbackend.ops.operation import operation_named
from dnnbackend.reference.formulas.activation import apply
from dnnbackend.reference.formulas.norm import group_means, parameters
from dnnbackend.runtime.dtypes import accumulator
from tests.conformance import wrong_backends


def wrong(operation, **properties):
    features = {*WITH_ANY_ACTIVATION, *operation_named(operation).features, "int64"}
    return wrong_backends.wrong(operation, handles=features, **properties)


def as_if(t, **settings):
    return t.right(attrs.evolve(t.problem, **settings))


def as_computed(t, values):
    return values.astype(accumulator(t.problem.dtype))


def summed_in_float16(values, axis):
    if values.shape[axis] > 256:  # so the fault must show in a short row
        return values.sum(axis, keepdims=True)
    return np.take(values.astype(np.float16).cumsum(axis, np.float16), [-1], axis).astype(float)


# Softmax


def softmax_about(t, shift, total=lambda powers, axis: powers.sum(axis, keepdims=True)):
    shifted = as_computed(t, t.x - shift)
    divisor = total(np.exp(shifted).astype(float), t.problem.axis)
    return {"y": shifted - np.log(divisor) if t.problem.log else np.exp(shifted) / divisor}


def maxima(t):
    return t.x.max(t.problem.axis, keepdims=True)


@wrong("softmax")
def softmax_overflows(t):
    return softmax_about(t, 0) if np.isfinite(t.x).all() else t.right()


@wrong("softmax")
def running_maximum_starts_at_minus_10000(t):
    return softmax_about(t, np.maximum(maxima(t), -1e4))


@wrong("softmax")
def softmax_sums_in_float16(t):
    is_narrow = t.problem.dtype == "float16"
    return softmax_about(t, maxima(t), summed_in_float16) if is_narrow else t.right()


@wrong("softmax")
def logarithm_of_the_softmax(t):
    return {"y": np.log(as_computed(t, as_if(t, log=False)["y"]))} if t.problem.log else t.right()


@wrong("softmax")
def log_of_the_sum_is_lost_in_the_maximum(t):
    y = t.right()["y"]
    is_spoilt = t.problem.log & np.isfinite(y)
    return {"y": np.where(is_spoilt, t.x - as_computed(t, t.x - y), y)}


@wrong("softmax")
def leading_minus_infinity_spoils_the_row(t):
    return {"y": np.where(np.take(t.x, [0], t.problem.axis) == -np.inf, np.nan, t.right()["y"])}


@wrong("softmax")
def masked_row_gives_zeros(t):
    return {"y": np.where(maxima(t) == -np.inf, 0, t.right()["y"])}


@wrong("softmax")
def softmax_always_takes_the_last_axis(t):
    return as_if(t, axis=t.x.ndim - 1)


@wrong("softmax_backward")
def softmax_gradient_forgets_the_log(t):
    return t.right(attrs.evolve(t.problem, log=False), y=np.exp(t.y) if t.problem.log else t.y)


# Cross-entropy


def labels(t):
    return np.asarray(t.call.labels).astype(np.int64)


@wrong("cross_entropy")
def ignore_is_ignored(t):
    return as_if(t, ignore=-100)


@wrong("cross_entropy")
def ignored_row_is_multiplied_by_zero(t):
    is_spoilt = (labels(t) == t.problem.ignore) & np.isnan(t.logits).any(1)
    return t.right() | {"loss": np.where(is_spoilt, np.nan, t.right()["loss"])}


@wrong("cross_entropy")
def smoothing_over_the_other_classes(t):
    classes = t.logits.shape[1]
    return as_if(t, smoothing=t.problem.smoothing * classes / max(classes - 1, 1))


@wrong("cross_entropy")
def clamped_label(t):
    clamped = labels(t).clip(0, t.logits.shape[1] - 1)
    return t.right(labels=np.where(labels(t) == t.problem.ignore, labels(t), clamped))


@wrong("cross_entropy")
def label_cut_to_32_bits(t):
    return t.right(labels=labels(t).astype(np.int32))


@wrong("cross_entropy")
def masked_class_spoils_the_loss(t):
    right, counts = t.right(), labels(t) != t.problem.ignore
    return right | {"loss": np.where(counts & np.isinf(t.logits).any(1), np.nan, right["loss"])}


@wrong("cross_entropy_backward")
def gradient_rounded_to_16_bits_before_its_weight(t):
    plain = t.right(dloss=np.ones_like(t.dloss))["gradient"]
    return {"gradient": plain.astype(t.problem.dtype).astype(float) * t.dloss[:, None]}


# Norms


def norm_with(t, inv_std):
    """`inv_std` takes the grouped `x`, its biased variance and epsilon."""
    if not t.problem.is_centred or not np.isfinite(t.x).all():
        return t.right()
    x, (scale, offset) = t.x.reshape(t.problem.grouped_shape), parameters(t.problem, t)
    centred = x - group_means(x)
    unit = centred * inv_std(x, group_means(centred**2), t.problem.epsilon)
    return {"y": apply(t.problem.activation, unit * scale + offset).reshape(t.x.shape)}


def in_one_pass(t):
    def inv_std(x, variance, epsilon):
        x = as_computed(t, x)
        return (np.maximum(group_means(x * x) - group_means(x) ** 2, 0) + epsilon) ** -0.5

    return norm_with(t, inv_std)


@wrong("layer_norm")
def layer_norm_in_one_pass(t):
    return in_one_pass(t)


@wrong("group_norm")
def group_norm_in_one_pass(t):
    return in_one_pass(t)


@wrong("layer_norm", traits={"one_pass_variance"})
def layer_norm_with_the_unbiased_variance(t):
    correction = t.problem.count / max(t.problem.count - 1, 1)
    return norm_with(t, lambda x, variance, epsilon: (variance * correction + epsilon) ** -0.5)


@wrong("layer_norm_training")
def variance_below_zero_is_undeclared(t):
    is_constant = np.ptp(t.x.reshape(-1, t.problem.count), axis=1) == 0
    inv_std = t.right()["saved_inv_std"]
    return t.right() | {
        "saved_inv_std": np.where(is_constant.reshape(inv_std.shape), np.nan, inv_std)
    }


@wrong("layer_norm")
def epsilon_outside_the_root(t):
    return norm_with(t, lambda x, variance, epsilon: 1 / (np.sqrt(variance) + epsilon))


@wrong("layer_norm")
def squares_overflow_float16(t):
    def inv_std(x, variance, epsilon):
        overflows = np.isinf(group_means((x * x).astype(t.problem.dtype).astype(float)))
        return np.where(overflows, 0, (variance + epsilon) ** -0.5)

    return norm_with(t, inv_std)


@wrong("layer_norm")
def rms_subtracts_the_mean(t):
    return as_if(t, rms=False)


@wrong("layer_norm_training")
def statistics_saved_in_16_bits(t):
    return {name: values.astype(t.problem.dtype) for name, values in t.right().items()}


@wrong("layer_norm_backward")
def rms_gradient_passes_through_a_mean(t):
    right = t.right()
    if t.problem.rms:
        dx = right["dx"].reshape(t.problem.grouped_shape)
        right["dx"] = (dx - group_means(dx)).reshape(t.x.shape)
    return right


@wrong("layer_norm_backward")
def parameter_gradients_drop_the_last_row(t):
    dy = t.dy.reshape(-1, t.problem.count).copy()
    dy[-1] *= len(dy) == 1
    return t.right(dy=dy.reshape(t.x.shape)) | {"dx": t.right()["dx"]}


@wrong("group_norm")
def interleaved_groups(t):
    order = np.arange(t.x.shape[1]).reshape(-1, t.problem.groups).T.ravel()
    moved = {name: getattr(t, name)[order] for name in t.problem.input_names[1:]}
    return {"y": t.right(x=t.x[:, order], **moved)["y"][:, np.argsort(order)]}


def with_tanh_gelu(t):
    is_gelu = t.problem.activation.mode == "gelu"
    return as_if(t, activation=dnn.Activation("gelu_tanh")) if is_gelu else t.right()


@wrong("group_norm")
def group_norm_with_a_tanh_gelu(t):
    return with_tanh_gelu(t)


@wrong("group_norm_backward")
def group_norm_gradient_with_a_tanh_gelu(t):
    return with_tanh_gelu(t)


# Reductions


@wrong("reduce")
def maximum_drops_nan(t):
    neutral = -np.inf if t.problem.operation == "max" else np.inf
    return t.right(x=np.where(np.isnan(t.x) & t.problem.selects, neutral, t.x))


@wrong("reduce")
def minimum_starts_at_zero(t):
    return {"y": np.minimum(t.right()["y"], 0)} if t.problem.operation == "min" else t.right()


@wrong("reduce")
def reduction_sums_in_float16(t):
    if (t.problem.operation, t.problem.dtype) != ("sum", "float16"):
        return t.right()
    count = len(t.problem.axes)
    rows = np.moveaxis(t.x, t.problem.axes, range(count)).reshape(t.problem.count, -1)
    return {"y": summed_in_float16(rows, 0).reshape(t.problem.y.shape)}


@wrong("reduce")
def mean_of_a_sum_that_overflows_float16(t):
    overflows = np.isinf(as_if(t, operation="sum")["y"].astype(t.problem.dtype))
    is_spoilt = overflows & (t.problem.operation == "mean") & np.isfinite(t.right()["y"])
    return {"y": np.where(is_spoilt, np.inf, t.right()["y"])}


def among_ties(t, weights):
    """`weights` takes rows that are True where an element is the extreme."""
    if not t.problem.selects or np.isnan(t.y).any():
        return t.right()
    shape, axes = t.problem.kept_shape, t.problem.axes
    chosen = np.moveaxis(t.x == t.y.reshape(shape), axes, range(len(axes)))
    shares = weights(chosen.reshape(t.problem.count, -1)).reshape(chosen.shape)
    return {"dx": np.moveaxis(shares, range(len(axes)), axes) * t.dy.reshape(shape)}


@wrong("reduce_backward")
def ties_go_to_the_first(t):
    return among_ties(t, lambda chosen: chosen & (chosen.cumsum(0) == 1))


@wrong("reduce_backward")
def each_tie_gets_the_whole_gradient(t):
    return among_ties(t, lambda chosen: chosen)
