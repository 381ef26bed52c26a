"""The pieces that functions are drawn from: what passes rewrite, and what must stop them."""

import contextlib
from collections.abc import Callable

from hypothesis import strategies as st

from dnnbackend.conformance.programs.case import POSITIVE, WEIGHTS, ProgramCase
from dnnbackend.conformance.programs.sketch import MisfitError, Sketch, Value
from dnnbackend.conformance.scope import Scope
from dnnbackend.conformance.strategies.builder import CaseBuilder
from dnnbackend.ops.batch_norm import parameter_dtype
from dnnbackend.runtime.spec import Shape

Pattern = Callable[[Sketch, Value], Value]

WIDE = "wide"  # enough channels and pixels for the kernels that work on large tiles

_ACTIVATIONS = "relu", "relu", "silu", "gelu", "sigmoid", "hard_swish", "relu6", "leaky_relu"
_NUMBERS = 0.3, -1.5, 2.0, 1.0, 0.0


def _channels(g: Sketch) -> int:
    return g.d.pick(32, 64, 72) if WIDE in g.d.scope.favoured else g.d.pick(8, 8, 16, 3, 4, 8, 1)


def _activation(g: Sketch, one_in: int = 1) -> str | None:
    return repr(g.d.pick(*_ACTIVATIONS)) if one_in == 1 or g.d.sometimes(one_in) else None


def _like(g: Sketch, x: Value) -> Value:
    """Mostly an earlier value of the same shape, as a residual is."""
    other = g.earlier(lambda v: (v.shape, v.dtype) == (x.shape, x.dtype) and v != x)
    if other and not g.d.sometimes(4):
        return other
    return x if g.d.sometimes(4) else g.argument(g.d.tensor(x.shape, x.dtype, writable=True))


def _along(g: Sketch, x: Value, axis: int, kind: str = "c") -> Value:
    """A parameter that broadcasts over `x`: mostly along the channels, but not always."""
    axis = g.d.pick(*range(len(x.shape))) if g.d.sometimes(5) else axis % len(x.shape)
    return g.parameter((x.shape[axis], *[1] * (len(x.shape) - axis - 1)), x.dtype, kind)


def _norm(g: Sketch, x: Value) -> str:
    shape = x.shape[1:] if g.d.sometimes(12) else x.shape[1:2]
    dtype = x.dtype if g.d.sometimes(4) else parameter_dtype(x.dtype)
    tensors = (g.parameter(shape, dtype, kind) for kind in ("c", "c", "c", POSITIVE))
    return f"BatchNorm({', '.join(map(str, tensors))}, {g.d.pick(1e-5, 0.5)})"


def _in_place(g: Sketch, x: Value) -> Value | None:
    return x if g.is_writable(x) and g.d.sometimes(5) else None


def _image(g: Sketch, x: Value) -> Value:
    if len(x.shape) not in (3, 4, 5):
        return g.add(f"{x}.reshape({(*x.shape, 1, 1, 1)[:4]})")
    return x


# Pointwise steps


def _pointwise(g: Sketch, x: Value, axis: int = 1) -> Value:
    d, out = g.d, _in_place(g, x)
    match d.pick("activate", "norm", "residual", "vector", "number", "bias", "scale", "pair"):
        case "activate":
            return g.call("activate", x, _activation(g), out=out)
        case "norm":
            side = _like(g, x) if d.sometimes(5) else None
            fused = {"side_input": side, "activation": _activation(g, 3)}
            return g.call("batch_norm_inference", x, _norm(g, x), **fused)
        case "residual":
            scales = {name: d.pick(None, None, None, -0.5) for name in ("a_scale", "b_scale")}
            return g.call("elementwise", "'add'", *d.shuffled(x, _like(g, x)), **scales)
        case "vector" if d.sometimes(5):
            return g.call("elementwise", "'divide'", x, _along(g, x, axis, POSITIVE), out=out)
        case "vector":
            operation, operands = d.pick("multiply", "add", "subtract"), (x, _along(g, x, axis))
            return g.call("elementwise", repr(operation), *d.shuffled(*operands), out=out)
        case "number":
            operation, number = d.pick("multiply", "add", "subtract", "max"), d.pick(*_NUMBERS)
            return g.call("elementwise", repr(operation), *d.shuffled(x, number), out=out)
        case "bias":
            return g.call("bias_add", x, g.parameter(x.shape[1:2], x.dtype))
        case "scale":
            return g.call("transform", x, scale=d.pick(*_NUMBERS))
    operation = d.pick("multiply", "subtract", "min", "max")
    return g.call("elementwise", repr(operation), *d.shuffled(x, _like(g, x)))


def _interruption(g: Sketch, x: Value) -> None:
    """Now and then, something between two steps overwrites what the first has read or written."""
    if g.d.sometimes(5):
        with contextlib.suppress(MisfitError):
            g.d.pick(_overwrite, _overwrite, _repeat)(g, x)


def _chain(g: Sketch, x: Value, axis: int = 1) -> Value:
    for _ in range(g.d.pick(1, 2, 3, 2, 0)):
        _interruption(g, x)
        x = g.d.pick(*[lambda g, x: _pointwise(g, x, axis)] * 7, _view, _copy)(g, x)
    return x


# Products


def _convolution(
    g: Sketch, x: Value, filters: int | None = None, keeps_size: bool = False
) -> Value:
    d, x = g.d, _image(g, x)
    channels, rank = x.shape[1], len(x.shape) - 2
    groups = 1 if filters else d.pick(1, 1, 1, channels, 2 - channels % 2)
    filters = filters or d.pick(channels, channels if groups > 1 else _channels(g))
    window, stride = d.pick(1, 3), 1 if keeps_size else d.pick(1, 1, 1, 2)
    padding = window // 2 if keeps_size or not d.sometimes(4) else 0
    conv = f"ConvolutionDescriptor(padding={padding}, stride={stride}, groups={groups})"
    w = g.parameter((filters, channels // groups, *[window] * rank), x.dtype, WEIGHTS)
    if d.sometimes(10):  # as a weight norm does
        w = g.call("elementwise", "'multiply'", w, _along(g, w, 0, POSITIVE))
    if not d.sometimes(3):
        return g.call("convolve", x, w, conv)
    bias = None if d.sometimes(3) else g.parameter((filters,), x.dtype)
    scale = 0.5 if d.sometimes(5) else None
    fused = {"bias": bias, "conv_scale": scale, "activation": _activation(g, 3)}
    return g.call("fused_convolve", x, w, conv, **fused)


def _layer(g: Sketch, x: Value) -> Value:
    """A convolution, with what usually comes before and after one."""
    x, before = _image(g, x), g.d.pick(None, None, "norm", "pad", "gate")
    if before == "norm":
        x = g.call("activate", g.call("batch_norm_inference", x, _norm(g, x)), _activation(g))
    elif before == "pad":
        x = _pad(g, x)
    elif before == "gate":
        x = _gate(g, x)
    if before:
        _interruption(g, x)
    x = _convolution(g, x)
    if g.d.flag():
        x = g.call("batch_norm_inference", x, _norm(g, x), out=_in_place(g, x))
    return _chain(g, x)


def _gate(g: Sketch, x: Value) -> Value:
    """Squeeze and excitation."""
    mean = g.call("reduce", "'mean'", x, tuple(range(2, len(x.shape))), keepdims=True)
    hidden = g.call("activate", _convolution(g, mean, _channels(g), True), _activation(g))
    gate = g.call("activate", _convolution(g, hidden, x.shape[1], True), "'sigmoid'")
    return g.call("elementwise", "'multiply'", x, gate)


def _transposed(g: Sketch, x: Value) -> Value:
    x, filters = _image(g, x), _channels(g)
    groups = 2 if g.d.sometimes(3) else 1
    w = g.parameter((x.shape[1], filters, *[2] * (len(x.shape) - 2)), x.dtype, WEIGHTS)
    bias = g.parameter((filters * groups,), x.dtype) if g.d.flag() else None
    conv = f"ConvolutionDescriptor(stride=2, groups={groups})"
    return _chain(g, g.call("convolve_transposed", x, w, conv, bias=bias))


def _linear(g: Sketch, x: Value, outputs: int, activation: str | None = None) -> Value:
    w = g.parameter((outputs, x.shape[-1]), x.dtype, WEIGHTS)
    bias = None if g.d.sometimes(3) else g.parameter((outputs,), x.dtype)
    return g.call("linear", x, w, bias=bias, activation=activation)


def _channels_at_end(g: Sketch, x: Value) -> Value:
    return g.add(f"{x}.permute({(0, *range(2, len(x.shape)), 1)})")


def _channels_second(g: Sketch, x: Value) -> Value:
    last = len(x.shape) - 1
    return g.add(f"{x}.permute({(0, last, *range(1, last))})")


def _perceptron(g: Sketch, x: Value) -> Value:
    """On each pixel's channels, as in ConvNeXt."""
    y = _channels_at_end(g, x)
    if g.d.flag():
        y = g.call("layer_norm", y, *(g.parameter(y.shape[-1:], y.dtype) for _ in range(2)))
    y = _linear(g, y, g.d.pick(x.shape[1], _channels(g)), _activation(g, 4))
    if g.d.sometimes(4):  # as a classifier reads one token
        return g.add(f"{_chain(g, y, -1)}[:, {g.d.pick('0', '-1', '1::3')}]")
    if g.d.flag():
        return _channels_second(g, _chain(g, y, -1))
    return _chain(g, _channels_second(g, y))


def _siblings(g: Sketch, x: Value) -> Value:
    """Linear layers of one input, which may change between them."""
    rows, outputs, results = _channels_at_end(g, x), 2 * _channels(g), []
    for _ in range(3):
        results.append(_linear(g, rows, outputs, "'relu'" if g.d.sometimes(6) else None))
        if g.is_writable(x) and g.d.sometimes(6):
            g.call("activate", x, _activation(g), out=x)
    if g.d.sometimes(3):
        return _chain(g, g.d.pick(*results), -1)
    shape = x.shape[0], -1, 2, outputs // 2
    heads = [g.add(f"{each}.reshape({shape}).permute((0, 2, 1, 3))") for each in results]
    y = g.call("attention", *heads, causal=g.d.sometimes(4) or None)
    return g.call("transform", g.add(f"{y}.permute((0, 2, 1, 3))"), layout="'channels_first'")


# Moving data


def _view(g: Sketch, x: Value) -> Value:
    d, rank = g.d, len(x.shape)
    axis = d.pick(1 % rank, *range(rank))
    half, skipped = (x.shape[axis] + 1) // 2, ":, " * axis
    match d.pick("part", "flip", "permute", "flatten", "split", "repeat"):
        case "part":
            return g.add(f"{x}[{skipped}{d.pick(f':{half}', f'-{half}:', '::2', '1:')}]")
        case "flip":
            return g.add(f"{x}[{skipped}::-1]")
        case "permute":
            return g.add(f"{x}.permute({tuple(d.shuffled(*range(rank)))})")
        case "flatten":
            return g.add(f"{x}.reshape({(*x.shape[: d.pick(2, 1)], -1)})")
        case "split":
            return g.add(f"{x}.reshape({(2 * x.shape[0], -1, *x.shape[2:])})")
    return g.add(f"{x}[{skipped}:1].broadcast_to({x.shape})")


def _copy(g: Sketch, x: Value) -> Value:
    if not g.d.sometimes(3):
        return g.call("transform", x, layout=repr(g.d.pick("channels_last", "channels_first")))
    other = g.call("transform", x, dtype="'float16'" if x.dtype == "float32" else "'float32'")
    return g.call("transform", _pointwise(g, other), dtype=f"'{x.dtype}'")


def _pad(g: Sketch, x: Value) -> Value:
    padding = [g.d.pick((1, 1), (0, 1), (2, 0)) for _ in x.shape[2:]]
    value, mode = g.d.pick((None, None), (None, None), (0.5, None), (None, "'replicate'"))
    return g.call("pad", x, padding, value=value, mode=mode)


def _concatenation(g: Sketch, x: Value) -> Value:
    """Of new and old values. A second one may take the same parts, as in a dense block."""
    d, x = g.d, _image(g, x)
    axis, parts = d.pick(1, 1, 1, 0, 2), [x]
    for _ in range(d.pick(1, 2)):
        if axis == 1 and d.flag():
            new = _convolution(g, parts[-1], _channels(g), keeps_size=True)
        else:
            new = d.pick(_pointwise, _like)(g, x)
        if d.sometimes(5):
            _overwrite(g, new)
        parts.append(new)
        y = g.call("concatenate", f"[{', '.join(map(str, parts))}]", axis)
        if d.sometimes(3):
            _pointwise(g, y)
    return y


def _rotation(g: Sketch, x: Value) -> Value:
    """Exchanges the halves of an axis, as a rotary embedding does."""
    axis = g.d.pick(len(x.shape) - 1, 1)
    half, skipped = x.shape[axis] // 2, ":, " * axis
    first, second = g.add(f"{x}[{skipped}:{half}]"), g.add(f"{x}[{skipped}{half}:]")
    second = g.call("elementwise", "'multiply'", second, -1.0) if g.d.flag() else second
    rotated = g.call("concatenate", f"[{second}, {first}]", axis)
    _interruption(g, x)
    turned = g.call("elementwise", "'multiply'", rotated, _along(g, x, axis))
    return g.call("elementwise", "'add'", x, turned, out=_in_place(g, x))


def _shuffle(g: Sketch, x: Value) -> Value:
    """Interleaves two groups of channels, through a copy between two reshapes."""
    grouped = g.add(f"{x}.reshape({(x.shape[0], 2, -1, *x.shape[2:])})")
    exchanged = g.add(f"{grouped}.permute({(0, 2, 1, *range(3, len(grouped.shape)))})")
    copy = g.call("transform", exchanged, layout="'channels_first'")
    return g.add(f"{copy}.reshape({x.shape})")


def _assembly(g: Sketch, x: Value) -> Value:
    """Writes the halves of a new tensor."""
    shape: Shape = (x.shape[0], 2 * x.shape[1], *x.shape[2:])
    whole, half = g.unwritten(shape, x.dtype), x.shape[1]
    for part in g.d.pick((f":{half}", f"{half}:"), ("1::2", "::2")):
        g.call("activate", x, _activation(g), out=f"{whole}[:, {part}]")
    g.values.append(whole)
    return whole


def _overwrite(g: Sketch, x: Value) -> Value:
    """Changes an earlier value, or a part of it, mostly a recent one."""
    target = g.earlier(lambda each: each in g.values[-4:] and g.is_writable(each))
    target = g.earlier(g.is_writable) if target is None or g.d.sometimes(4) else target
    if target is None or not g.is_writable(target := _view(g, target) if g.d.flag() else target):
        raise MisfitError
    if g.d.flag():
        g.call("elementwise", "'subtract'", 0.7, target, out=target)
    else:
        g.call("activate", g.parameter(target.shape, target.dtype), "'tanh'", out=target)
    return x


def _feedback(g: Sketch, x: Value) -> Value:
    """Writes over `x` what was made from other places in it, so it must all be read first."""
    if not g.is_writable(x):
        raise MisfitError
    reversed_ = g.add(f"{x}[{':, ' * g.d.pick(*range(len(x.shape)))}::-1]")
    made = g.call("activate", reversed_, _activation(g)) if g.d.flag() else _copy(g, reversed_)
    return g.call("elementwise", "'subtract'", made, x, out=x)


def _snapshot(g: Sketch, x: Value) -> Value:
    """A copy, after which it or its source changes."""
    copy = g.call("transform", x := _pointwise(g, x))
    if g.is_writable(changed := g.d.pick(x, copy)):
        g.call("activate", part := g.add(f"{changed}[..., 1:]"), "'sigmoid'", out=part)
    return g.call("elementwise", "'subtract'", x, copy)


def _repeat(g: Sketch, x: Value) -> Value:
    """An earlier call again, or one that differs only in a number."""
    if not g.expressions:
        raise MisfitError
    expression = g.d.pick(*reversed(g.expressions))
    if g.d.sometimes(3):
        _overwrite(g, x)
    return g.add(
        expression.replace("0.3", "0.6").replace("-0.5", "3.0") if g.d.flag() else expression
    )


# Others


def _resampling(g: Sketch, x: Value) -> Value:
    d, x = g.d, _image(g, x)
    match d.pick("pool", "mean", "resize"):
        case "pool":
            mode, window = d.pick("max", "average"), d.pick("2", "3, stride=2, padding=1")
            x = _pad(g, x) if d.sometimes(4) else x
            return g.call("pool", x, f"PoolingDescriptor({mode!r}, {window})")
        case "mean":
            return g.call("adaptive_pool", x, "'average'", 1)
    return g.call("resize", x, x.shape[2] + 3, repr(d.pick("nearest", "linear")))


def _normalisation(g: Sketch, x: Value) -> Value:
    match g.d.pick("group", "softmax", "reduce"):
        case "group":
            affine = (g.parameter(x.shape[1:2], x.dtype) for _ in range(2))
            return _chain(g, g.call("group_norm", x, 2 - x.shape[1] % 2, *affine))
        case "softmax":
            return _chain(g, g.call("softmax", x, g.d.pick(-1, 1), out=_in_place(g, x)))
    operation = repr(g.d.pick("mean", "max"))
    return g.call("elementwise", "'subtract'", x, g.call("reduce", operation, x, 1, keepdims=True))


def _training(g: Sketch, x: Value) -> Value:
    """A forward call and its backward one, which may update an argument."""
    d, x, g.may_take_nan = g.d, _image(g, x), False
    kind = d.pick("convolve", "activate", "linear", "batch_norm", "layer_norm", "pool")
    if kind == "convolve":
        w = g.parameter((_channels(g), x.shape[1], *[3] * (len(x.shape) - 2)), x.dtype, WEIGHTS)
        conv = "ConvolutionDescriptor(padding=1)"
        dy = g.call("activate", g.call("convolve", x, w, conv), _activation(g))
        total = g.argument(w.slot.spec) if d.flag() else None
        adding = {"accumulate": total and True, "out": total}
        g.call("convolve_backward_filter", x, dy, conv, w.shape, **adding)
        return g.call("convolve_backward_data", dy, w, conv, x.shape)
    dy = _like(g, x)
    if kind == "activate":
        y = g.call("activate", x, activation := _activation(g))
        return g.call("activate_backward", x, y, dy, activation)
    if kind == "linear":
        return g.call("linear_backward", x, g.parameter(x.shape[-1:] * 2, x.dtype, WEIGHTS), dy)
    if kind == "pool":
        y = g.call("pool", x, pooling := f"PoolingDescriptor({d.pick('max', 'average')!r}, 2)")
        return g.call("pool_backward", x, y, y, pooling)
    if kind == "layer_norm":
        scale = g.parameter(x.shape[-1:], x.dtype)
        _, *saved = g.several(f"support.layer_norm_training({x}, {scale})")
        return g.call("layer_norm_backward", x, dy, scale, "None", *saved)
    scale, offset = (g.parameter(x.shape[1:2], parameter_dtype(x.dtype)) for _ in range(2))
    mean, variance = (g.argument(scale.slot.spec, kind) for kind in ("c", POSITIVE))
    norm = f"BatchNorm({scale}, {offset}, {mean}, {variance})"
    _, *saved = g.several(f"support.batch_norm_training({x}, {norm})")
    return g.call("batch_norm_backward", x, dy, norm, *saved)


_PATTERNS: tuple[Pattern, ...] = (
    *(_pointwise, _chain, _view, _copy, _overwrite, _repeat, _repeat, _rotation, _shuffle),
    *(_feedback, _snapshot),
    *(_layer, _layer, _layer, _layer, _layer, _transposed, _perceptron, _perceptron, _siblings),
    *(_concatenation, _concatenation, _assembly, _resampling, _normalisation, _training, _training),
)


@st.composite
def program_cases(draw: st.DrawFn, scope: Scope) -> ProgramCase:
    """Functions of a few patterns. Each mostly takes the result of the one before it."""
    g = Sketch(d := CaseBuilder(draw, scope))
    sizes: Shape = d.pick((9, 8), (70,)) if WIDE in scope.favoured else d.pick((5, 4), (4, 4), (6,))
    sizes = d.pick((1, 1), (1, 5), (3, 2, 2)) if d.sometimes(8) else sizes
    batch = 0 if d.sometimes(20) else d.pick(2, 1)
    g.values.append(x := g.argument(d.tensor((batch, _channels(g), *sizes), writable=True)))
    for _ in range(d.pick(1, 2, 3, 3, 4, 5)):
        if len(x.shape) < 2 or d.sometimes(5):
            x = g.earlier(lambda each: len(each.shape) > 1) or x
        with contextlib.suppress(MisfitError):
            x = d.pick(*_PATTERNS)(g, x)
    return g.finished()
