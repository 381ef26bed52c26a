"""Each ATen operator that a program can run, as calls of a support's methods.

A translation takes a writer, the tensor `y` to write, and then the operator's own arguments. It
writes `y` last, as that may be an input too. Fusion and layouts are left to the program's passes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import dnnbackend as dnn
from dnnbackend import Activation, Tensor
from dnnbackend.torch.compiler.writer import Writer, require

Translation = Callable[..., None]
TRANSLATIONS: dict[str, Translation] = {}  # by the operator's name, whatever the overload


def _translates(names: str, *bound: Any) -> Callable[[Translation], Translation]:
    def add(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names.split(), functools.partial(translation, *bound)))
        return translation

    return add


def _wide(x: Tensor) -> str:
    return "float64" if x.dtype == "float64" else "float32"


def _per_axis(values: Sequence[int], axes: int) -> tuple[int, ...]:
    return tuple(values) * axes if len(values) == 1 else tuple(values)


# Products


@_translates("convolution")
def _convolution(
    ops: Writer,
    y: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> None:
    pads, strides, dilations, extra = (
        _per_axis(each, x.ndim - 2) for each in (padding, stride, dilation, output_padding)
    )
    conv = dnn.ConvolutionDescriptor(pads, strides, dilations, groups)
    if is_transposed:
        ops.convolve_transposed(x, w, conv, output_padding=extra, bias=bias, out=y)
    elif bias is None:
        ops.convolve(x, w, conv, out=y)
    else:
        ops.bias_add(ops.convolve(x, w, conv, out=ops.like(y)), bias, out=y)


@_translates("linear")
def _linear(ops: Writer, y: Tensor, x: Tensor, w: Tensor, bias: Tensor | None = None) -> None:
    if bias is None or bias.shape == y.shape[-1:]:
        ops.linear(x, w, bias=bias, out=y)
    else:
        ops.linear(x, w, side_input=bias.broadcast_to(y.shape), out=y)


@_translates("mm bmm matmul")
def _matmul(ops: Writer, y: Tensor, a: Tensor, b: Tensor) -> None:
    if b.ndim == 2:
        ops.linear(a, b.permute((1, 0)), out=y)
    else:
        ops.matmul(a, b, out=y)


@_translates("addmm baddbmm")
def _add_product(
    ops: Writer, y: Tensor, addend: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> None:
    require(alpha == 1 and beta, "it scales its product, or ignores its addend")
    if b.ndim == 2 and beta == 1:
        _linear(ops, y, a, b.permute((1, 0)), addend)
    else:
        _matmul(ops, product := ops.like(y), a, b)
        ops.elementwise("add", product, addend, b_scale=beta, out=y)


@_translates("scaled_dot_product_attention")
def _attention(
    ops: Writer,
    y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> None:
    require(not dropout, "it has dropout")
    q, k, v, y = (each[(None,) * (4 - each.ndim)] for each in (q, k, v, y))
    ops.attention(q, k, v, mask=mask, causal=is_causal, scale=scale, out=y)


# Attention inside another function, such as `multi_head_attention_forward`, has chosen its kernel.


@_translates("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    ops: Writer, y: Tensor, q: Tensor, k: Tensor, v: Tensor, *flags: Any, **keywords: Any
) -> None:
    _attention(ops, y, q, k, v, keywords.get("attn_mask"), *flags[:2], scale=keywords.get("scale"))


@_translates("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _biased_attention(ops: Writer, y: Tensor, *arguments: Any, scale: float | None = None) -> None:
    q, k, v, mask, _, *flags = arguments
    _attention(ops, y, q, k, v, mask, *flags[:2], scale=scale)


# Norms and reductions


@_translates("batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm")
def _batch_norm(ops: Writer, y: Tensor, x: Tensor, *arguments: Any) -> None:
    scale, offset, mean, variance, is_training, _, epsilon = arguments[:7]
    require(not is_training, "it uses the batch's statistics")
    scale, offset = (
        ops.full(mean.shape, default, _wide(x)) if each is None else each
        for each, default in ((scale, 1), (offset, 0))
    )
    scale, offset, mean, variance = (ops.cast(t, _wide(x)) for t in (scale, offset, mean, variance))
    ops.batch_norm_inference(x, dnn.BatchNorm(scale, offset, mean, variance, epsilon), out=y)


@_translates("layer_norm native_layer_norm")
def _layer_norm(
    ops: Writer,
    y: Tensor,
    x: Tensor,
    shape: Sequence[int],
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    epsilon: float = 1e-5,
    *_: bool,
) -> None:
    ops.layer_norm(x, scale, offset, axis=-len(shape), epsilon=epsilon, out=y)


@_translates("rms_norm")
def _rms_norm(
    ops: Writer,
    y: Tensor,
    x: Tensor,
    shape: Sequence[int],
    scale: Tensor | None = None,
    epsilon: float | None = None,
) -> None:
    if epsilon is None:
        epsilon = 2.0**-52 if x.dtype == "float64" else 2.0**-23
    ops.layer_norm(x, scale, axis=-len(shape), epsilon=epsilon, rms=True, out=y)


@_translates("group_norm")
def _group_norm(
    ops: Writer,
    y: Tensor,
    x: Tensor,
    groups: int,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    epsilon: float = 1e-5,
    *_: bool,
) -> None:
    ops.group_norm(x, groups, scale, offset, epsilon=epsilon, out=y)


@_translates("instance_norm")
def _instance_norm(ops: Writer, y: Tensor, x: Tensor, *arguments: Any) -> None:
    scale, offset, mean, _, uses_own_statistics, _, epsilon = arguments[:7]
    if uses_own_statistics:
        require(mean is None, "it updates running statistics")
        _group_norm(ops, y, x, x.shape[1], scale, offset, epsilon)
    else:
        _batch_norm(ops, y, x, *arguments)


@_translates("_softmax", False)
@_translates("_log_softmax", True)
def _softmax(log: bool, ops: Writer, y: Tensor, x: Tensor, axis: int, widens: bool) -> None:
    ops.softmax(ops.cast(x, y.dtype), axis, log=log, out=y)


@_translates("mean", "mean")
@_translates("sum", "sum")
@_translates("amax", "max")
@_translates("amin", "min")
def _reduce(
    operation: str,
    ops: Writer,
    y: Tensor,
    x: Tensor,
    axes: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: object = None,
) -> None:
    ops.reduce(operation, ops.cast(x, y.dtype), axes or None, keepdims=keepdim, out=y)


# Pooling, resizing and padding


def _batched(axes: int, *images: Tensor) -> list[Tensor]:
    return [each if each.ndim == axes + 2 else each[None] for each in images]


@_translates("max_pool2d_with_indices", 2)
@_translates("max_pool3d_with_indices", 3)
def _max_pool(
    axes: int,
    ops: Writer,
    y: Tensor,
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
    mode: str = "max",
) -> None:
    windows, strides, pads, dilations = (
        _per_axis(each, axes) for each in (window, stride or window, padding, dilation)
    )
    x, y = _batched(axes, x, y)
    pooling = dnn.PoolingDescriptor(mode, windows, strides, pads, ceil_mode, dilation=dilations)
    ops.pool(x, pooling, out=y)


@_translates("avg_pool2d", 2)
@_translates("avg_pool3d", 3)
def _average_pool(
    axes: int,
    ops: Writer,
    y: Tensor,
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> None:
    require(divisor is None, "it has divisor_override")
    mode = "average_inclusive" if counts_padding and any(padding) else "average"
    _max_pool(axes, ops, y, x, window, stride, padding, (1,), ceil_mode, mode)


@_translates("_adaptive_avg_pool2d _adaptive_avg_pool3d", "average")
@_translates("adaptive_max_pool2d adaptive_max_pool3d", "max")
def _adaptive_pool(mode: str, ops: Writer, y: Tensor, x: Tensor, size: Sequence[int]) -> None:
    x, y = _batched(len(size), x, y)
    ops.adaptive_pool(x, mode, size, out=y)


@_translates("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", "linear")
def _resize(
    mode: str,
    ops: Writer,
    y: Tensor,
    x: Tensor,
    size: Sequence[int],
    align_corners: bool,
    *factors: float | None,
) -> None:
    axes = zip(x.shape[2:], size, factors, strict=False)
    is_exact = align_corners or all(not factor or old * factor == new for old, new, factor in axes)
    require(is_exact, "its scale_factor gives no whole size")
    ops.resize(x, size, mode, align_corners=align_corners, out=y)


@_translates("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
def _nearest(ops: Writer, y: Tensor, x: Tensor, size: Sequence[int], *factors: Any) -> None:
    _resize("nearest", ops, y, x, size, False, *factors)


@_translates("constant_pad_nd", "constant")
@_translates("reflection_pad1d reflection_pad2d reflection_pad3d", "reflect")
@_translates("replication_pad1d replication_pad2d replication_pad3d", "replicate")
def _pad(
    mode: str, ops: Writer, y: Tensor, x: Tensor, amounts: Sequence[int], value: float = 0
) -> None:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    if min(amounts, default=0) < 0:
        require(mode == "constant", "it crops")
        ends = zip(pairs, x.shape, strict=True)
        x = x[tuple(slice(max(-before, 0), size + min(after, 0)) for (before, after), size in ends)]
        pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    # Only the axes after the first two are spatial, so those without a border go first.
    order = sorted(range(x.ndim), key=lambda axis: any(pairs[axis]))
    if not (bordered := sum(map(any, pairs))):
        ops.copy(x, y)
        return
    if x.ndim < 3 or any(pairs[0] + pairs[1]):
        new_axes = max(2 - (x.ndim - bordered), 0)
        x, y = (each.permute(order)[(None,) * new_axes] for each in (x, y))
        pairs = [(0, 0)] * new_axes + [pairs[axis] for axis in order]
    ops.pad(x, pairs[2:], mode=mode, value=value, out=y)


# Copies


@_translates("clone _to_copy to")
def _clone(ops: Writer, y: Tensor, x: Tensor, *_: object, **__: object) -> None:
    ops.copy(x, y)


@_translates("copy")
def _copy(ops: Writer, y: Tensor, _: Tensor, source: Tensor, is_async: bool = False) -> None:
    ops.copy(source, y)


@_translates("cat")
def _concatenate(ops: Writer, y: Tensor, parts: Sequence[Tensor], axis: int = 0) -> None:
    ops.concatenate([ops.cast(part, y.dtype) for part in parts if part.size], axis, out=y)


@_translates("stack")
def _stack(ops: Writer, y: Tensor, parts: Sequence[Tensor], axis: int = 0) -> None:
    index = *[slice(None)] * (axis % y.ndim), None
    _concatenate(ops, y, [part[index] for part in parts], axis)


@_translates("roll")
def _roll(
    ops: Writer, y: Tensor, x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()
) -> None:
    require(axes, "it flattens its input")
    for at, (shift, axis) in enumerate(zip(shifts, axes, strict=True), 1):
        before, cut = [slice(None)] * (axis % x.ndim), -shift % x.shape[axis]
        parts = x[*before, cut:], x[*before, :cut]
        _concatenate(ops, x := y if at == len(axes) else ops.like(y), parts, axis)


@_translates("pixel_shuffle")
def _pixel_shuffle(ops: Writer, y: Tensor, x: Tensor, factor: int) -> None:
    x, y = _batched(2, x, y)
    batch, _, height, width = x.shape
    blocks = x.reshape((batch, -1, factor, factor, height, width)).permute((0, 1, 4, 2, 5, 3))
    ops.copy(blocks, y.reshape(blocks.shape))


# Arithmetic


def _operand(ops: Writer, y: Tensor, value: Tensor | float) -> Tensor | float:
    if isinstance(value, int | float):
        return float(value)
    require(not isinstance(value, complex), "it has a complex number")
    require(value.dtype.itemsize <= y.dtype.itemsize or not value.ndim, "it narrows its result")
    return ops.cast(value, y.dtype)


@_translates("add", "add")
@_translates("sub", "subtract")
@_translates("mul", "multiply")
@_translates("maximum", "max")
@_translates("minimum", "min")
def _binary(operation: str, ops: Writer, y: Tensor, a: Any, b: Any, alpha: float = 1) -> None:
    a, b = _operand(ops, y, a), _operand(ops, y, b)
    ops.elementwise(operation, a, b, b_scale=alpha, out=y)


@_translates("div")
def _divide(ops: Writer, y: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> None:
    require(rounding_mode is None, "it rounds its quotient")
    _binary("divide", ops, y, a, b)


@_translates("rsub")
def _subtract_from(ops: Writer, y: Tensor, a: Any, b: Any, alpha: float = 1) -> None:
    _binary("subtract", ops, y, b, a, alpha)


@_translates("neg")
def _negate(ops: Writer, y: Tensor, x: Tensor) -> None:
    _binary("multiply", ops, y, x, -1)


@_translates("reciprocal")
def _reciprocal(ops: Writer, y: Tensor, x: Tensor) -> None:
    _binary("divide", ops, y, 1, x)


@_translates("addcmul")
def _add_multiple(
    ops: Writer, y: Tensor, addend: Tensor, a: Tensor, b: Tensor, value: float = 1
) -> None:
    _binary("multiply", ops, product := ops.like(y), a.broadcast_to(y.shape), b)
    _binary("add", ops, y, addend, product, value)


@_translates("relu", "relu")
@_translates("sigmoid", "sigmoid")
@_translates("tanh", "tanh")
@_translates("silu", "silu")
@_translates("mish", "mish")
@_translates("hardsigmoid", "hard_sigmoid")
@_translates("hardswish", "hard_swish")
@_translates("abs", "abs")
@_translates("exp", "exp")
@_translates("log", "log")
@_translates("sqrt", "sqrt")
def _activate(activation: Activation | str, ops: Writer, y: Tensor, x: Tensor) -> None:
    ops.activate(x, activation, out=y)


@_translates("gelu")
def _gelu(ops: Writer, y: Tensor, x: Tensor, approximate: str = "none") -> None:
    ops.activate(x, "gelu" if approximate == "none" else "gelu_tanh", out=y)


@_translates("leaky_relu")
def _leaky_relu(ops: Writer, y: Tensor, x: Tensor, slope: float = 0.01) -> None:
    ops.activate(x, Activation("leaky_relu", slope), out=y)


@_translates("elu")
def _elu(ops: Writer, y: Tensor, x: Tensor, alpha: float = 1, *scales: float) -> None:
    require(set(scales) <= {1}, "it is scaled")
    ops.activate(x, Activation("elu", alpha), out=y)


@_translates("softplus")
def _softplus(ops: Writer, y: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> None:
    is_plain = beta == 1 and threshold >= 20 and x.dtype != "float64"
    require(is_plain, "its beta or its threshold would show")
    ops.activate(x, "softplus", out=y)


@_translates("glu")
def _glu(ops: Writer, y: Tensor, x: Tensor, axis: int = -1) -> None:
    before, half = [slice(None)] * (axis % x.ndim), y.shape[axis]
    gate = ops.activate(x[*before, half:], "sigmoid", out=ops.like(y))
    ops.elementwise("multiply", x[*before, :half], gate, out=y)


@_translates("rsqrt")
def _inverse_root(ops: Writer, y: Tensor, x: Tensor) -> None:
    _reciprocal(ops, y, ops.activate(x, "sqrt", out=ops.like(y)))


@_translates("pow")
def _power(ops: Writer, y: Tensor, x: Tensor, exponent: float) -> None:
    require(isinstance(exponent, int | float), "its exponent is a tensor")
    if exponent == 2:
        ops.elementwise("multiply", x, x, out=y)
    elif exponent == 3:
        ops.elementwise("multiply", ops.elementwise("multiply", x, x, out=ops.like(y)), x, out=y)
    elif abs(exponent) == 0.5:
        TRANSLATIONS["sqrt" if exponent > 0 else "rsqrt"](ops, y, x)
    else:
        ops.activate(x, Activation("power", gamma=exponent), out=y)


@_translates("clamp clamp_min")
def _clamp(ops: Writer, y: Tensor, x: Tensor, low: Any = None, high: Any = None) -> None:
    if low == 0 and high in (None, 6):
        ops.activate(x, "relu" if high is None else "relu6", out=y)
    elif low == 0 and isinstance(high, int | float) and 0 < high < math.inf:
        ops.activate(x, Activation("clipped_relu", high), out=y)
    elif high is None:
        _binary("max", ops, y, x, low)
    else:
        if low is not None:
            _binary("max", ops, raised := ops.like(y), x.broadcast_to(y.shape), low)
            x = raised
        _binary("min", ops, y, x, high)


@_translates("clamp_max")
def _clamp_above(ops: Writer, y: Tensor, x: Tensor, high: Any) -> None:
    _clamp(ops, y, x, None, high)


@_translates("hardtanh")
def _hard_tanh(ops: Writer, y: Tensor, x: Tensor, low: float = -1, high: float = 1) -> None:
    _clamp(ops, y, x, low, high)
