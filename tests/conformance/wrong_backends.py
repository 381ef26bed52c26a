"""Backends that are each wrong in one way. A fault is a function from the inputs to the results."""

import itertools
from types import SimpleNamespace

import attrs
import numpy as np

import dnnbackend as dnn
from dnnbackend.ops.activation import WITH_ANY_ACTIVATION
from dnnbackend.reference import ReferenceSupport
from dnnbackend.reference.formulas import evaluate
from dnnbackend.reference.formulas.batch_norm import statistics
from dnnbackend.reference.formulas.windows import pad
from dnnbackend.runtime.dtypes import store
from dnnbackend.runtime.tensor import array_at
from tests.backends import by_formula
from tests.conformance.queued_device import QueuedSupport

WRONG = {}  # name: (the operation to check, the backend)


class Inputs(SimpleNamespace):
    """The call's inputs in float64, with the `problem` and the `call` itself."""

    def right(self, problem=None, **changes):
        return evaluate(problem or self.problem, {**vars(self), **changes})

    def with_setting(self, field, **changes):
        """The results if a descriptor said something else."""
        descriptor = attrs.evolve(getattr(self.problem, field), **changes)
        return self.right(attrs.evolve(self.problem, **{field: descriptor}))


def wrong(operation, handles=WITH_ANY_ACTIVATION, **properties):
    """The faulty runner comes second, where only a suite that tests every runner finds it."""

    def register(fault):
        class Backend(ReferenceSupport):
            name = fault.__name__

            def offered_runners(self, problem):
                def launch(call):
                    names = {*problem.input_names, *problem.updated} - {"indices"}
                    wide = {name: np.asarray(getattr(call, name)).astype(float) for name in names}
                    with np.errstate(all="ignore"):
                        results = fault(Inputs(**vars(call) | wide, problem=problem, call=call))
                    for name, values in results.items():
                        store(np.asarray(getattr(call, name)), np.asarray(values))

                yield from super().offered_runners(problem)
                if (operation, problem.kind) == ("rnn_backward", "training"):  # writes its reserve
                    yield dnn.Runner("faulty", by_formula(problem), handles=WITH_ANY_ACTIVATION)
                elif problem.op.name == operation:
                    yield dnn.Runner("faulty", launch, handles=handles, **properties)

        WRONG[fault.__name__] = operation, Backend
        return fault

    return register


def tf32(values):
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x1000) & 0xFFFFE000).view(np.float32)


# Convolution


@wrong("convolve")
def dropped_border_term(t):
    y, x = t.right()["y"], t.x.copy()
    x[:, -1, ..., -1] = 0
    y[..., -1] = t.right(x=x)["y"][..., -1]
    return {"y": y}


@wrong("convolve")
def accumulator_of_16_bits(t):
    if t.problem.dtype != "float16" or t.w.shape[1] > 64:
        return t.right()
    total = np.zeros(t.problem.y.shape, np.float16)
    for channel in np.eye(t.w.shape[1]):
        total += t.right(w=t.w * channel.reshape(-1, *[1] * (t.w.ndim - 2)))["y"].astype(np.float16)
    return {"y": total}


@wrong("convolve", traits={"narrow_sums"})
def dropped_term_behind_sums_of_16_bits(t):
    w = t.w.copy()
    w.flat[-1] *= t.problem.dtype != "float16"
    return t.right(w=w)


@wrong("convolve")
def silent_tf32(t):
    return t.right(x=tf32(t.x), w=tf32(t.w)) if t.problem.dtype == "float32" else t.right()


@wrong("convolve")
def ignored_dilation(t):
    return t.with_setting("conv", dilation=(1,) * (t.x.ndim - 2))


@wrong("convolve")
def ignored_flip(t):
    return t.with_setting("conv", flip_filter=False)


@wrong("convolve")
def wrong_group_offset(t):
    return t.right(x=np.concatenate([t.x[:, : t.w.shape[1]]] * t.problem.conv.groups, axis=1))


@wrong("convolve")
def odd_padding_at_the_start(t):
    return t.with_setting("conv", padding=tuple(pair[::-1] for pair in t.problem.conv.padding))


@wrong("convolve")
def broken_only_for_a_strided_3x3(t):
    special = t.w.shape[2:] == (3, 3) and t.problem.conv.stride == (2, 2)
    return {"y": t.right()["y"] + special}


@wrong("convolve")
def drops_columns_past_the_fourth(t):
    return t.right(w=t.w * (np.arange(t.w.shape[-1]) < 4))


_filters = {}


@wrong("convolve")
def keeps_the_filter_of_its_first_launch(t):
    return t.right(w=_filters.setdefault(t.problem, t.w))


@wrong("convolve", traits={"winograd"})
def bfloat16_scaled_within_winograds_bound(t):
    return {"y": t.right()["y"] * (1.05 if t.problem.dtype == "bfloat16" else 1)}


@wrong("convolve")
def int8_summed_in_16_bits(t):
    y = t.right()["y"]
    return {"y": y.astype(int).astype(np.int16) if t.problem.dtype == "int8" else y}


@wrong("convolve")
def unwritten_element(t):
    y, last = np.asarray(t.call.y), (-1,) * t.x.ndim
    before = y[last]
    store(y, t.right()["y"])
    y[last] = before
    return {}


@wrong("convolve", scratch_bytes=64)
def scratch_overrun(t):
    array_at(t.call.scratch.pointer, dnn.TensorSpec([65], "uint8"), None)[...] = 0
    return t.right()


@wrong("convolve", scratch_bytes=64)
def scratch_taken_for_zeros(t):
    return {"y": t.right()["y"] + np.asarray(t.call.scratch).view(np.float32)[0]}


@wrong("convolve")
def changed_input(t):
    np.asarray(t.call.w)[...] = np.flip(np.asarray(t.call.w)).copy()
    return t.right()


@wrong("convolve_backward_data")
def uncovered_pixels_left_alone(t):
    covered = t.right(dy=np.ones_like(t.dy), w=np.ones_like(t.w))["dx"] > 0
    return {"dx": np.where(covered, t.right()["dx"], np.asarray(t.call.dx).astype(float))}


@wrong("convolve_backward_filter")
def ignored_accumulate(t):
    return t.right(attrs.evolve(t.problem, accumulate=False))


_jitter = itertools.cycle([1, 1 + 2**-52])


@wrong("convolve_backward_filter", deterministic=True)
def not_deterministic(t):
    return {"dw": t.right()["dw"] * next(_jitter)}


@wrong("convolve_backward_bias")
def stops_at_a_block_of_256(t):
    return t.right(dy=t.dy[:256, :, *[slice(256)] * (t.dy.ndim - 2)])


@wrong("fused_convolve")
def scaled_bias(t):
    return t.right() if t.bias is None else t.right(bias=t.conv_scale * t.bias)


@wrong("fused_convolve")
def ignored_side_scale(t):
    return t.right(side_scale=1.0)


@wrong("fused_convolve")
def int8_truncates(t):
    y = t.right()["y"]
    return {"y": np.trunc(y) if t.problem.dtype == "int8" else y}


@wrong("separable_convolve")
def depthwise_filters_in_another_order(t):
    return t.right(depthwise=t.depthwise[::-1])


@wrong("convolve_quantized")
def one_scale_for_all_channels(t):
    return t.right(scales=np.full_like(t.scales, t.scales[0]))


# Batch norm


@wrong("batch_norm_inference")
def clamped_epsilon(t):
    return t.right(attrs.evolve(t.problem, epsilon=1e-5))


@wrong("batch_norm_training")
def biased_running_variance(t):
    if not t.problem.updated:
        return t.right()
    biased = statistics(t.problem, t.x)[1]
    return t.right() | {"variance": (1 - t.factor) * t.variance + t.factor * biased}


@wrong("batch_norm_training")
def saved_inverse_variance(t):
    return (results := t.right()) | {"saved_inv_std": results["saved_inv_std"] ** 2}


@wrong("batch_norm_training")
def undeclared_one_pass_variance(t):
    x, axes = t.x.astype(np.float32), (0, *range(1 + t.scale.ndim, t.x.ndim))
    variance = np.maximum((x * x).mean(axes) - x.mean(axes) ** 2, 0)
    one_pass = {"saved_inv_std": (variance + t.problem.epsilon) ** -0.5}
    return t.right() | (one_pass if t.problem.dtype == "float32" and t.x.mean() > 100 else {})


@wrong("batch_norm_backward")
def gradient_skips_the_activation(t):
    return t.right(attrs.evolve(t.problem, activation=dnn.Activation("identity")))


# Pooling and LRN


@wrong("pool")
def padding_in_the_divisor(t):
    average = t.problem.pooling.mode == "average"
    return t.with_setting("pooling", mode="average_inclusive") if average else t.right()


@wrong("pool")
def maximum_skips_nan(t):
    return t.right(x=np.where(np.isnan(t.x), -np.inf, t.x))


@wrong("pool")
def maximum_padded_with_zeros(t):
    pooling = t.problem.pooling
    if pooling.mode != "max":
        return t.right()
    unpadded = attrs.evolve(pooling, padding=((0, 0),) * len(pooling.window))
    return t.right(attrs.evolve(t.problem, pooling=unpadded), x=pad(t.x, pooling.padding))


@wrong("pool_training")
def indices_of_8_bits(t):
    return {name: v % 256 if name == "indices" else v for name, v in t.right().items()}


@wrong("pool_backward")
def a_ties_gradient_given_twice(t):
    if t.problem.pooling.mode != "max":
        return t.right()
    later_wins = t.x + 1e-9 * np.arange(t.x.size).reshape(t.x.shape) / t.x.size
    first, last = (
        t.right()["dx"],
        t.right(x=later_wins, indices=None, problem=attrs.evolve(t.problem, indices=None))["dx"],
    )
    return {"dx": np.where(first != 0, first, last)}


@wrong("lrn")
def undivided_alpha(t):
    return t.with_setting("lrn", alpha=t.problem.lrn.alpha * t.problem.lrn.size)


@wrong("lrn")
def even_window_reaches_back(t):
    return {"y": np.flip(t.right(x=np.flip(t.x))["y"])}


@wrong("lrn_backward")
def base_taken_for_constant(t):
    return {"dx": t.dy * np.where(t.x != 0, t.y / t.x, 1)}


# RNN and CTC


@wrong("rnn_forward")
def swapped_gates(t):
    rnn, params = t.problem.rnn, t.params.copy()
    for part, view in zip(rnn.parameters, rnn.unpack(params), strict=True):
        if rnn.cell == "lstm" and part.name != "w_hr":
            view[...] = np.concatenate([np.split(view, 4)[gate] for gate in (0, 1, 3, 2)])
    return t.right(params=params)


@wrong("rnn_forward")
def padding_leaks_into_the_reverse_direction(t):
    results, size = t.right(), t.problem.rnn.state_size
    whole = t.right(x=np.nan_to_num(t.x), lengths=np.full_like(t.lengths, len(t.x)))["y"]
    results["y"][..., size:] = np.where(results["y"] != 0, whole, 0)[..., size:]
    return results


@wrong("rnn_forward")
def empty_sequence_loses_its_state(t):
    return (results := t.right()) | {"h": results["h"] * (t.lengths > 0)[:, None]}


@wrong("rnn_forward", reserve_bytes=64)
def reserve_overrun(t):
    if t.reserve:
        array_at(t.reserve.memory.pointer, dnn.TensorSpec([65], "uint8"), None)[...] = 0
    return t.right()


@wrong("rnn_backward")
def ignored_final_state_gradient(t):
    return t.right() if t.dh is None else t.right(dh=0 * t.dh)


@wrong("rnn_backward")
def another_dropout_mask_backward(t):
    return t.right(reserve=SimpleNamespace(dropout_key=t.reserve.dropout_key + 1 & 2**64 - 1))


@wrong("ctc_loss")
def gradient_unwritten_past_the_length(t):
    running = np.arange(len(t.logits))[:, None, None] < t.targets.input_lengths[:, None]
    old = np.asarray(t.call.gradient).astype(float)
    return (results := t.right()) | {"gradient": np.where(running, results["gradient"], old)}


@wrong("ctc_loss")
def infeasible_costs_nothing(t):
    return t.right(attrs.evolve(t.problem, zero_infeasible=True))


@wrong("ctc_loss")
def blank_is_always_zero(t):
    return t.right(attrs.evolve(t.problem, blank=0))


# Activations and tensor operations


@wrong("activate")
def relu_drops_nan(t):
    return {"y": np.fmax(t.x, 0)} if t.problem.activation.mode == "relu" else t.right()


def mistaken(t, mode, other):
    """The results of the activation `other`, where `mode` was asked for."""
    asked = t.problem.activation
    return t.right(
        attrs.evolve(t.problem, activation=dnn.Activation(other) if asked.mode == mode else asked)
    )


@wrong("activate")
def tanh_gelu_passed_off_as_exact(t):
    return mistaken(t, "gelu", "gelu_tanh")


@wrong("activate_backward")
def slope_of_exact_gelu_for_the_tanh_form(t):
    return mistaken(t, "gelu_tanh", "gelu")


@wrong("activate")
def silu_overflows(t):
    grown = np.exp(t.x.astype(np.float32))
    return {"y": t.x * grown / (1 + grown)} if t.problem.activation.mode == "silu" else t.right()


@wrong("activate")
def mish_overflows(t):
    grown = np.exp(t.x.astype(np.float32))
    gate = grown * (grown + 2) / (grown * (grown + 2) + 2)
    return {"y": t.x * gate} if t.problem.activation.mode == "mish" else t.right()


@wrong("activate")
def hard_sigmoid_with_a_slope_of_a_fifth(t):
    is_hard = t.problem.activation.mode == "hard_sigmoid"
    return {"y": np.clip(t.x / 5 + 0.5, 0, 1)} if is_hard else t.right()


@wrong("activate_backward")
def hard_swish_takes_the_inner_slope_at_its_kinks(t):
    at_kink = (abs(t.x) == 3) & (t.problem.activation.mode == "hard_swish")
    return {"dx": np.where(at_kink, t.dy * (t.x / 3 + 0.5), t.right()["dx"])}


@wrong("activate")
def log_and_sqrt_drop_the_sign(t):
    return t.right(x=abs(t.x)) if t.problem.activation.mode in ("log", "sqrt") else t.right()


@wrong("activate")
def exp_is_clamped(t):
    return t.right(x=t.x.clip(-30, 30)) if t.problem.activation.mode == "exp" else t.right()


@wrong("activate")
def output_overrun(t):
    if t.problem.y.is_plain:
        array_at(t.call.y.pointer + t.call.y.nbytes, dnn.TensorSpec([1], "uint8"), None)[...] = 0
    return t.right()


@wrong("activate")
def ignored_strides(t):
    packed = t.problem.x.is_packed("channels_last")
    x = array_at(t.call.x.pointer, dnn.TensorSpec(t.x.shape, t.problem.dtype), None)
    return t.right(x=x) if packed else t.right()


@wrong("activate_backward")
def relu_slope_of_one_at_zero(t):
    at_zero = (t.x == 0) & (t.problem.activation.mode == "relu")
    return {"dx": np.where(at_zero, t.dy, t.right()["dx"])}


@wrong("elementwise")
def clears_its_output_before_reading(t):
    np.asarray(t.call.y)[...] = 0
    return t.right(a=np.asarray(t.call.a), b=np.asarray(t.call.b))


@wrong("matmul")
def drops_the_last_partial_tile(t):
    whole = max(t.a.shape[-1] // 16 * 16, 16)
    return {"y": t.a[..., :whole] @ t.b[..., :whole, :]}


@wrong("matmul", handles={*dnn.Feature, "accumulate_product"})
def overwrites_instead_of_adding(t):
    return {"y": t.a @ t.b}


@wrong("transform")
def wraps_instead_of_saturating(t):
    y, dtype = t.right()["y"], t.problem.y.dtype
    return {"y": np.rint(np.nan_to_num(y)).astype(int).astype(dtype) if dtype.kind in "iu" else y}


@wrong("pad")
def always_pads_with_zero(t):
    return t.right(value=0)


@wrong("concatenate")
def raises_on_an_empty_part(t):
    return {"y": t.right()["y"] + 0 * sum(1 / spec.size for spec in t.problem.inputs)}


for _missing in "waits_for_inputs", "makes_caller_wait":
    WRONG[f"never_{_missing}"] = "activate", type("Racing", (QueuedSupport,), {_missing: False})
