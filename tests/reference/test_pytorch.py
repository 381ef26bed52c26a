"""The oracle against PyTorch on the CPU, in float64. Gradients come from its autograd."""

from functools import partial
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
from hypothesis import assume, given
from numpy.testing import assert_allclose

from dnnbackend.conformance.case import Data
from tests.helpers import CASES, oracle
from tests.reference.test_gradients import TAKES, logits_of, operand_of, widened

torch = pytest.importorskip("torch", reason="PyTorch is an optional oracle: pip install torch")
F = torch.nn.functional


def padded(x, pads, value=None, mode="constant"):
    return F.pad(x, [amount for pair in reversed(pads) for amount in pair], str(mode), value)


def per_channel(vector, x):
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def convolve(conv, x, w):
    w = w.flip(list(range(2, w.ndim))) if conv.flip_filter else w
    function = getattr(F, f"conv{x.ndim - 2}d")
    return function(padded(x, conv.padding), w, None, conv.stride, 0, conv.dilation, conv.groups)


def activate(f, x):
    return {
        "identity": lambda: x.clone(),
        "sigmoid": x.sigmoid,
        "tanh": lambda: f.beta * (f.alpha * x).tanh(),
        "relu": x.relu,
        "relu6": lambda: F.relu6(x),
        "clipped_relu": lambda: F.hardtanh(x, 0, f.alpha),
        "band_pass": lambda: F.hardtanh(x, -f.alpha, f.alpha),
        "leaky_relu": lambda: F.leaky_relu(x, f.alpha),
        "elu": lambda: F.elu(x, f.alpha),
        "softplus": lambda: F.softplus(x, threshold=700),
        "abs": x.abs,
        "power": lambda: (f.alpha + f.beta * x) ** f.gamma,
        "gelu": lambda: F.gelu(x),
        "gelu_tanh": lambda: F.gelu(x, approximate="tanh"),
        "silu": lambda: F.silu(x),
        "hard_sigmoid": lambda: F.relu6(x + 3) / 6,  # F.hardsigmoid's slope is only a float32
        "hard_swish": lambda: F.hardswish(x),
        "mish": lambda: F.mish(x),
        "exp": x.exp,
        "log": x.log,
        "sqrt": x.sqrt,
    }[f.mode]()


def normalise(p, t, x, training=False):
    """Per-activation is spatial batch norm with every activation as a channel."""
    mean, variance, scale, offset = (
        None if each is None else each.view(-1) for each in (t.mean, t.variance, t.scale, t.offset)
    )
    flat = x.reshape(len(x), len(scale), -1)
    assume(not training or flat.numel() > len(scale))  # PyTorch refuses one value
    y = F.batch_norm(
        flat, mean, variance, scale, offset, training, getattr(t, "factor", 0), p.epsilon
    )
    return y.reshape(x.shape)


def fused(p, t):
    y = t.conv_scale * convolve(p.conv, t.x, t.w)
    y = y if t.bias is None else y + per_channel(t.bias, y)
    y = y if p.epsilon is None else normalise(p, t, y)
    return activate(p.activation, y if t.side_input is None else y + t.side_scale * t.side_input)


def batch_norm(p, t):
    y = normalise(p, t, t.x, training=p.kind != "inference" and not p.frozen)
    y = activate(p.activation, y if t.side_input is None else y + t.side_input)
    return {"y": y, **{name: getattr(t, name) for name in p.updated}}


def pool(p, t):
    pooling, axes = p.pooling, t.x.ndim - 2
    before, after = zip(*pooling.padding, strict=True)
    native = before == after and all(
        2 * b <= w for b, w in zip(before, pooling.window, strict=True)
    )
    is_dilated_average = pooling.dilation != 1 and pooling.mode != "max"
    native = native and not is_dilated_average
    assume(native or not pooling.ceil_mode)
    assume(axes < 3 or not native or all(np.less_equal(pooling.window, t.x.shape[2:])))
    geometry = pooling.window, pooling.stride, before if native else 0
    if pooling.mode == "max":
        x = t.x if native else padded(t.x, pooling.padding, -np.inf)
        return getattr(F, f"max_pool{axes}d")(x, *geometry, pooling.spacing, pooling.ceil_mode)
    average, inclusive = getattr(F, f"avg_pool{axes}d"), pooling.mode == "average_inclusive"
    if native:
        return average(t.x, *geometry, pooling.ceil_mode, inclusive)
    if is_dilated_average:  # PyTorch has none, so take sums by a convolution
        channels = t.x.shape[1]
        ones = t.x.new_ones(channels, 1, *pooling.window)
        average, geometry = (
            getattr(F, f"conv{axes}d"),
            (ones, None, pooling.stride, 0, pooling.spacing, channels),
        )
    share = average(padded(torch.ones_like(t.x), pooling.padding, float(inclusive)), *geometry)
    return average(padded(t.x, pooling.padding), *geometry) / share


def lrn(p, t):
    d = p.lrn
    if d.mode == "cross_channel":  # PyTorch's even window reaches further back, ours forward
        return F.local_response_norm(t.x.flip(1), d.size, d.alpha, d.beta, d.bias).flip(1)
    squares = F.avg_pool2d(padded(t.x**2, [((d.size - 1) // 2, d.size // 2)] * 2), d.size, 1)
    return t.x / (d.bias + d.alpha * squares) ** d.beta


def rnn(p, t):
    d, lengths = p.rnn, t.lengths.tolist()
    assume(min(lengths) > 0 and not p.dropout)
    kinds = {"gru": torch.nn.GRU, "lstm": partial(torch.nn.LSTM, proj_size=d.projection_size)}
    build = kinds.get(d.cell, partial(torch.nn.RNN, nonlinearity=str(d.cell)))
    module = build(
        d.input_size, d.hidden_size, d.num_layers, bias=d.bias, bidirectional=d.bidirectional
    )
    weights, start = {}, 0
    for name, like in module.named_parameters():
        if d.skip_input and name.startswith("weight_ih_l0"):
            weights[name] = torch.eye(d.hidden_size, dtype=torch.float64).repeat(d.gates, 1)
        else:
            weights[name] = t.params[start : start + like.numel()].view(like.shape)
            start += like.numel()
    stack = d.num_layers * d.directions, len(lengths)
    h0 = t.x.new_zeros(*stack, d.state_size) if t.h0 is None else t.h0
    c0 = t.x.new_zeros(*stack, d.hidden_size) if t.c0 is None else t.c0
    packed = torch.nn.utils.rnn.pack_padded_sequence(t.x, lengths, enforce_sorted=False)
    y, state = torch.func.functional_call(
        module, weights, (packed, (h0, c0) if d.cell == "lstm" else h0)
    )
    y = torch.nn.utils.rnn.pad_packed_sequence(y, total_length=len(t.x))[0]
    return {"y": y, "h": state[0], "c": state[1]} if d.cell == "lstm" else {"y": y, "h": state}


def ctc(p, t):
    targets, logits = t.targets, t.logits.requires_grad_()
    arrays = targets.labels, targets.input_lengths, targets.label_lengths
    loss_of = partial(
        F.ctc_loss,
        logits.log_softmax(2),
        *(torch.tensor(a).long() for a in arrays),
        p.blank,
        "none",
    )
    [gradient] = torch.autograd.grad(loss_of(True).sum(), logits)
    return {"loss": loss_of(p.zero_infeasible), "gradient": gradient}


def attend(q, k, v, mask=None, causal=False, scale=None):
    """PyTorch takes a mask or `is_causal`, but not both."""
    if causal and mask is not None:
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
        mask, causal = mask & seen if mask.dtype == torch.bool else mask.where(seen, -np.inf), False
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(
            q, k, v, mask, 0, causal, scale=scale, enable_gqa=True
        )


def resize(x, size, mode="nearest", align_corners=False):
    if mode == "nearest":
        return F.interpolate(x, size)
    mode = ["linear", "bilinear", "trilinear"][x.ndim - 3]
    return F.interpolate(x, size, mode=mode, align_corners=align_corners)


def cross_entropy(p, t):
    logits, labels = t.logits.requires_grad_(), t.labels.long()
    options = {"ignore_index": p.ignore, "label_smoothing": p.smoothing, "reduction": "none"}
    loss = F.cross_entropy(logits, labels, **options)
    [gradient] = torch.autograd.grad(loss.sum(), logits, retain_graph=True)
    return {"loss": loss, "gradient": gradient}


def layer_norm(p, t):
    shape = t.x.shape[p.axis :]
    y = (F.rms_norm if p.rms else F.layer_norm)(t.x, shape, t.scale, eps=p.epsilon)
    return y if t.offset is None else y + t.offset


def group_norm(p, t):
    y = torch.group_norm(t.x, p.groups, eps=p.epsilon)  # F.group_norm refuses one value
    y = y if t.scale is None else y * per_channel(t.scale, y)
    return activate(p.activation, y if t.offset is None else y + per_channel(t.offset, y))


def reduce(p, t):
    # To PyTorch, no axes means all.
    return REDUCTIONS[p.operation](t.x, p.axes, p.keepdims) if p.axes else t.x.clone()


def linear(p, t):
    y = F.linear(t.x, t.w, t.bias)
    return activate(p.activation, y if t.side_input is None else y + t.side_input)


def transposed(p, t):
    """Uneven padding is cut from the whole result, and the output padding is what is left over."""
    conv = p.conv
    w = t.w.flip(list(range(2, t.w.ndim))) if conv.flip_filter else t.w
    function = getattr(F, f"conv_transpose{t.x.ndim - 2}d")
    whole = function(t.x, w, stride=conv.stride, groups=conv.groups, dilation=conv.dilation)
    axes = list(zip(conv.padding, p.y.shape[2:], strict=True))
    y = padded(whole, [(0, before + size) for (before, _), size in axes])
    y = y[..., *[slice(before, before + size) for (before, _), size in axes]]
    return activate(p.activation, y if t.bias is None else y + per_channel(t.bias, y))


def adaptive_pool(p, t):
    kind = "max" if p.mode == "max" else "avg"
    return getattr(F, f"adaptive_{kind}_pool{t.x.ndim - 2}d")(t.x, p.y.shape[2:])


def elementwise(p, t):
    a, b = (
        torch.tensor(t.number, dtype=torch.float64) if each is None else each for each in (t.a, t.b)
    )
    return ELEMENTWISE[p.operation](t.a_scale * a, t.b_scale * b)


def pad(p, t):
    return padded(t.x, p.amounts, getattr(t, "value", None), getattr(p, "mode", "constant"))


REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
ELEMENTWISE = {"add": torch.add, "multiply": torch.mul, "min": torch.minimum, "max": torch.maximum}
ELEMENTWISE |= {"subtract": torch.sub, "divide": torch.div}

FORWARDS = {
    "convolve": lambda p, t: convolve(p.conv, t.x, t.w),
    "fused_convolve": fused,
    "separable_convolve": lambda p, t: getattr(F, f"conv{t.x.ndim - 2}d")(
        convolve(p.conv, t.x, t.depthwise), t.pointwise
    ),
    "convolve_quantized": lambda p, t: per_channel(t.scales, t.x) * convolve(p.conv, t.x, t.w),
    "matmul_quantized": lambda p, t: t.x @ t.w * t.scales,
    "batch_norm_inference": batch_norm,
    "batch_norm_training": batch_norm,
    "pool": pool,
    "pool_training": pool,
    "lrn": lrn,
    "rnn_forward": rnn,
    "ctc_loss": ctc,
    "activate": lambda p, t: activate(p.activation, t.x),
    "bias_add": lambda p, t: t.x + per_channel(t.bias, t.x),
    "elementwise": elementwise,
    "matmul": lambda p, t: t.a @ t.b + (t.y if p.accumulate else 0),
    "concatenate": lambda p, t: torch.cat([getattr(t, name) for name in p.input_names], p.axis),
    "pad": pad,
    "slice": lambda p, t: padded(t.x, [(-before, -after) for before, after in p.amounts]),
    "transform": lambda p, t: t.scale * t.x,
    "softmax": lambda p, t: (torch.log_softmax if p.log else torch.softmax)(t.x, p.axis),
    "cross_entropy": cross_entropy,
    "reduce": reduce,
    "resize": lambda p, t: resize(t.x, p.y.shape[2:], p.mode, p.align_corners),
}
WITH_TWINS = {
    "layer_norm": layer_norm,
    "group_norm": group_norm,
    "linear": linear,
    "attention": lambda p, t: attend(t.q, t.k, t.v, t.mask, p.causal, p.scale),
    "convolve_transposed": transposed,
    "adaptive_pool": adaptive_pool,
}
FORWARDS |= WITH_TWINS | {f"{name}_training": each for name, each in WITH_TWINS.items()}
BACKWARDS = {
    "convolve_backward_data": "convolve",
    "convolve_backward_filter": "convolve",
    "convolve_backward_bias": "bias_add",
    "batch_norm_backward": "batch_norm_training",
    "pool_backward": "pool",
    "lrn_backward": "lrn",
    "rnn_backward": "rnn_forward",
    "activate_backward": "activate",
}
BACKWARDS |= {f"{name}_backward": name for name in FORWARDS if f"{name}_backward" in CASES}


def pytorch(operation, problem, inputs):
    t = dict.fromkeys(problem.op.inputs) | inputs
    t |= {name: torch.tensor(inputs[name]) for name in problem.operands.keys() & inputs.keys()}
    if operation in FORWARDS:
        results = FORWARDS[operation](problem, SimpleNamespace(**t))
        return results if isinstance(results, dict) else {"y": results}
    if operation == "softmax_backward":
        t["x"] = torch.tensor(logits_of(problem, inputs["y"]))
    if operation == "convolve_backward_bias":
        t["x"] = t["dy"]
    operands = {name: operand_of(problem, name) for name in problem.output_names}
    for name, operand in operands.items():
        zeros = torch.zeros(problem.operands[name].shape, dtype=torch.float64)
        t[operand] = (zeros if t.get(operand) is None else t[operand]).requires_grad_()
    results = FORWARDS[BACKWARDS[operation]](problem, SimpleNamespace(**t))
    results = results if isinstance(results, dict) else {"y": results}
    taken = [name for name in TAKES if t.get(name) is not None]
    gradients = torch.autograd.grad(
        [results[TAKES[name]] for name in taken],
        [t[operand] for operand in operands.values()],
        [t[name].nan_to_num() for name in taken],
    )
    pairs = zip(problem.output_names, gradients, strict=True)
    return {name: gradient + t[name] if problem.updated else gradient for name, gradient in pairs}


@pytest.mark.parametrize("operation", [*FORWARDS, *BACKWARDS])
def test_the_oracle_agrees_with_pytorch(operation):
    @given(CASES[operation])
    def agrees(case):
        problem = case.problem
        assume(not problem.is_empty)
        if operation in BACKWARDS or operation.startswith("attention"):  # whose mask keeps its type
            problem = widened(problem)
        # Small integers make ties and land on kinks.
        keeps_ties = case.data == Data.INTEGERS and not operation.startswith(
            ("batch_norm", "fused", "group_norm")
        )
        data = Data.INTEGERS if keeps_ties else Data.NORMAL
        inputs, ours = oracle(attrs.evolve(case, problem=problem, data=data))
        for name, theirs in pytorch(operation, problem, inputs).items():
            theirs = theirs.detach().numpy()
            size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            assert_allclose(ours[name], theirs, rtol=0, atol=1e-9 * size, err_msg=name)

    agrees()
