"""Public methods against PyTorch's functions, in float64, at ties, NaNs and empty batches too.

Each is called as a user would call it, so that neither a default nor the meaning of an argument can
drift. A function below yields the result and the gradients once for each way to get them.
"""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnbackend as dnn
from tests.reference.test_pytorch import (
    ELEMENTWISE,
    REDUCTIONS,
    F,
    activate,
    attend,
    padded,
    resize,
    torch,
)

pytestmark = pytest.mark.backend(
    "reference", "cuda"
)  # too many kernels to compile on the simulator

IMAGE, ROWS, QUERIES, KEYS = (2, 4, 3, 5), (2, 3, 4), (2, 4, 3, 8), (2, 4, 5, 8)
NEW_ACTIVATIONS = [
    "gelu",
    "gelu_tanh",
    "silu",
    "hard_sigmoid",
    "hard_swish",
    "mish",
    "exp",
    "log",
    "sqrt",
]
FILLED = "smooth", "ties", "nan", "inf", "-inf"
DATA = *FILLED, "empty"
CALLS = []


def operands_of(data, shapes):
    rng = np.random.default_rng(0)
    if data == "empty":  # the batch, in each operand that has it
        batch = shapes[0][0]
        shapes = [(0, *s[1:]) if len(s) == len(shapes[0]) and s[0] == batch else s for s in shapes]
    if data == "ties":  # which also land on the kinks
        return [rng.integers(-3, 4, shape).astype(float) for shape in shapes]
    arrays = [rng.normal(0, 2, shape) for shape in shapes]
    if data in ("nan", "inf", "-inf"):
        arrays[0].flat[1:2] = float(data)
    return arrays


def compare(ours, theirs, *shapes, data=DATA, spreads=False, **settings):
    """`ours` takes the backend, `dy` and the operands, and `theirs` only the operands.

    `spreads` says that PyTorch makes NaNs of elements that have no weight, where we need not.
    """
    for kind in data:
        call = partial(ours, **settings), theirs, operands_of(kind, shapes), spreads
        CALLS.append(pytest.param(*call, id=f"{ours.__name__}-{len(CALLS)}-{kind}"))


def then(activation, function):
    """At a NaN our slope is NaN, where PyTorch's piecewise functions have that of some piece."""

    def activated(*operands):
        total = function(*operands)
        return activate(dnn.Activation(activation), total) * total.where(total.isnan(), 1)

    return activated


def activations(s, dy, x, activation):
    y = s.activate(x, activation)
    yield y, s.activate_backward(x, y, dy, activation)


for mode in NEW_ACTIVATIONS:
    compare(activations, then(mode, torch.clone), IMAGE, activation=mode)


def softmax(s, dy, x, **settings):
    y = s.softmax(x, **settings)
    yield y, s.softmax_backward(y, dy, **settings)


compare(softmax, partial(torch.softmax, dim=-1), ROWS)
compare(softmax, partial(torch.softmax, dim=1), IMAGE, axis=1)
compare(softmax, partial(torch.log_softmax, dim=-2), IMAGE, axis=-2, log=True)
compare(softmax, partial(torch.log_softmax, dim=0), (5,), axis=0, log=True)


def labels_for(shape, ignore):
    labels = np.random.default_rng(1).integers(0, shape[1], (shape[0], *shape[2:]))
    labels.flat[2::3] = ignore
    return labels


def cross_entropy(s, dy, x, dtype, **settings):
    labels = s.device.to_device(labels_for(x.shape, settings.get("ignore", -100)).astype(dtype))
    loss, gradient = s.cross_entropy(x, labels, **settings)
    yield loss, s.cross_entropy_backward(x, labels, dy, **settings)
    yield loss, s.device.to_device(gradient.numpy() * dy.numpy()[:, None])


def their_loss(x, ignore=-100, smoothing=0.0):
    labels = torch.from_numpy(labels_for(x.shape, ignore))
    options = {"ignore_index": ignore, "label_smoothing": smoothing, "reduction": "none"}
    return F.cross_entropy(x, labels, **options)


compare(cross_entropy, their_loss, (6, 4), dtype="int64")
for settings in {"ignore": 1}, {"smoothing": 0.2}, {"ignore": 255, "smoothing": 1.0}:
    compare(cross_entropy, partial(their_loss, **settings), IMAGE, dtype="int32", **settings)


def layer_norm(s, dy, x, *affine, **settings):
    y, *saved = s.layer_norm_training(x, *affine, **settings)
    both = (*affine, None, None)[:2]
    yield y, *s.layer_norm_backward(x, dy, *both, *saved, **settings)
    yield s.layer_norm(x, *affine, **settings), *s.layer_norm_backward(x, dy, *affine, **settings)


compare(layer_norm, lambda x: F.layer_norm(x, [4]), ROWS)
compare(layer_norm, lambda x, w: F.layer_norm(x, [4], w, eps=0.5), ROWS, (4,), epsilon=0.5)
compare(layer_norm, lambda x, *p: F.layer_norm(x, [3, 4], *p), ROWS, (3, 4), (3, 4), axis=1)
compare(layer_norm, lambda x: F.rms_norm(x, [3, 4], eps=1e-5), ROWS, axis=-2, rms=True)
compare(layer_norm, lambda x, w, b: F.rms_norm(x, [4], w, 1e-5) + b, ROWS, (4,), (4,), rms=True)


def group_norm(s, dy, x, *affine, groups, **settings):
    y, *saved = s.group_norm_training(x, groups, *affine, **settings)
    both = (*affine, None, None)[:2]
    yield y, *s.group_norm_backward(x, dy, groups, *both, *saved, **settings)
    y = s.group_norm(x, groups, *affine, **settings)
    yield y, *s.group_norm_backward(x, dy, groups, *affine, **settings)


compare(group_norm, lambda x: F.group_norm(x, 1, eps=0.5), (3, 4), groups=1, epsilon=0.5)
compare(group_norm, lambda x: F.instance_norm(x), ROWS, groups=3)
compare(group_norm, lambda x, w: F.group_norm(x, 2, w), (*IMAGE, 2), (4,), groups=2)
with_silu = then("silu", lambda x, w, b: F.group_norm(x, 2, w, b))
compare(group_norm, with_silu, IMAGE, (4,), (4,), groups=2, activation="silu")


def reduce(s, dy, x, operation, **settings):
    y = s.reduce(operation, x, **settings)
    yield y, s.reduce_backward(operation, x, y, dy, **settings)


for operation, function in REDUCTIONS.items():
    compare(reduce, partial(function, dim=-2), IMAGE, operation=operation, axes=-2)
    kept = partial(function, dim=(1, 3), keepdim=True)
    compare(reduce, kept, IMAGE, operation=operation, axes=(3, 1), keepdims=True)
    data = FILLED if operation in ("max", "min") else DATA
    compare(reduce, function, ROWS, data=data, operation=operation)


def linear(s, dy, x, w, *addends, **settings):
    settings |= dict(zip(("bias", "side_input"), addends, strict=False))
    y, reserve = s.linear_training(x, w, **settings)
    yield y, *s.linear_backward(x, w, dy, reserve=reserve, **settings)
    yield s.linear(x, w, **settings), *s.linear_backward(x, w, dy, **settings)


compare(linear, F.linear, ROWS, (5, 4))
compare(linear, F.linear, (3, 0), (5, 0), (5,))
for mode in "relu", "gelu", "hard_swish":
    fused = then(mode, lambda x, w, b, side: F.linear(x, w, b) + side)
    compare(linear, fused, ROWS, (5, 4), (5,), (2, 3, 5), activation=mode)


def attention(s, dy, q, k, v, bias=None, keeps=None, **settings):
    settings["mask"] = bias if keeps is None else s.device.to_device(keeps)
    backward = partial(s.attention_backward, q, k, v, mask_gradient=bias is not None, **settings)
    y, reserve = s.attention_training(q, k, v, **settings)
    yield y, *backward(y, dy, reserve=reserve)
    yield s.attention(q, k, v, **settings), *backward(y, dy)


KEEPS = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 0, 0, 1, 1]], bool)
compare(attention, F.scaled_dot_product_attention, QUERIES, KEYS, (2, 4, 5, 3))
compare(attention, attend, QUERIES, (2, 2, 5, 8), (2, 2, 5, 8))
compare(attention, attend, QUERIES, (2, 4, 0, 8), (2, 4, 0, 8), spreads=True)
compare(
    attention, partial(attend, scale=-0.7), QUERIES, KEYS, KEYS, (4, 1, 5), data=FILLED, scale=-0.7
)
for queries, keys in (QUERIES, KEYS), (KEYS, QUERIES):
    compare(attention, partial(attend, causal=True), queries, keys, keys, spreads=True, causal=True)
for causal in False, True:
    masked = partial(attend, mask=torch.from_numpy(KEEPS), causal=causal)
    compare(attention, masked, QUERIES, KEYS, KEYS, spreads=True, keeps=KEEPS, causal=causal)


def transposed(s, dy, x, w, bias=None, *, conv, **settings):
    conv, settings = dnn.ConvolutionDescriptor(**conv), {"bias": bias, **settings}
    y, reserve = s.convolve_transposed_training(x, w, conv, **settings)
    yield y, *s.convolve_transposed_backward(x, w, dy, conv, reserve=reserve, **settings)
    y = s.convolve_transposed(x, w, conv, **settings)
    yield y, *s.convolve_transposed_backward(x, w, dy, conv, **settings)


compare(transposed, F.conv_transpose3d, (2, 3, 2, 3, 1), (3, 2, 2, 1, 2), conv={})
conv = {"stride": (2, 3), "padding": (1, 0), "groups": 2}
theirs = then("relu", partial(F.conv_transpose2d, output_padding=(1, 2), **conv))
settings = {"conv": conv, "output_padding": (1, 2), "activation": "relu"}
compare(transposed, theirs, IMAGE, (4, 3, 3, 2), (6,), **settings)
theirs = partial(F.conv_transpose1d, dilation=3, output_padding=2)  # beyond the stride
compare(transposed, theirs, ROWS, (3, 2, 2), (2,), conv={"dilation": 3}, output_padding=2)


def resizing(s, dy, x, size, **settings):
    yield s.resize(x, size, **settings), s.resize_backward(dy, x.shape, **settings)


def adaptive_pool(s, dy, x, mode, size):
    y, reserve = s.adaptive_pool_training(x, mode, size)
    yield y, s.adaptive_pool_backward(x, y, dy, mode, size, reserve=reserve)
    yield s.adaptive_pool(x, mode, size), s.adaptive_pool_backward(x, y, dy, mode, size)


for shape, size in (ROWS, 11), (IMAGE, (7, 2)), (IMAGE, 1), ((2, 2, 1, 5, 4), (3, 3, 4)):
    for settings in {}, {"mode": "linear"}, {"mode": "linear", "align_corners": True}:
        theirs = partial(resize, size=size, **settings)
        compare(resizing, theirs, shape, spreads=bool(settings), size=size, **settings)
    for mode, short in ("max", "max"), ("average", "avg"):
        theirs = partial(getattr(F, f"adaptive_{short}_pool{len(shape) - 2}d"), output_size=size)
        compare(adaptive_pool, theirs, shape, mode=mode, size=size)


def dilated_pool(s, dy, x, pooling):
    y, reserve = s.pool_training(x, pooling)
    yield y, s.pool_backward(x, y, dy, pooling, reserve=reserve)
    yield s.pool(x, pooling), s.pool_backward(x, y, dy, pooling)


for shape, dilation, ceil_mode in ((2, 2, 9), 3, True), ((2, 2, 7, 6), (2, 1), False):
    theirs = getattr(F, f"max_pool{len(shape) - 2}d")
    theirs = partial(theirs, kernel_size=3, stride=2, padding=1, dilation=dilation)
    pooling = dnn.PoolingDescriptor("max", 3, 2, 1, ceil_mode, dilation=dilation)
    compare(dilated_pool, partial(theirs, ceil_mode=ceil_mode), shape, pooling=pooling)


def pad(s, dy, x, padding, mode):
    yield s.pad(x, padding, mode=mode), s.pad_backward(dy, padding, mode=mode)


for mode in "constant", "reflect", "replicate", "circular":
    for shape, padding in (ROWS, [(3, 3)]), ((2, 2, 2, 3, 4), [(1, 0), (2, 1), (0, 3)]):
        compare(pad, partial(padded, pads=padding, mode=mode), shape, padding=padding, mode=mode)


def elementwise(s, dy, a, b, operation):
    yield s.elementwise(operation, a, b), *s.elementwise_backward(operation, a, b, dy)


def with_a_number(s, dy, x, operation, is_first):
    operands = (2, x) if is_first else (x, 2)
    yield s.elementwise(operation, *operands), *s.elementwise_backward(operation, *operands, dy)


TWO = torch.tensor(2.0, dtype=torch.float64)
for operation, function in ELEMENTWISE.items():
    compare(elementwise, function, (2, 1, 4), (3, 1), operation=operation)
    compare(with_a_number, partial(function, TWO), ROWS, operation=operation, is_first=True)
    compare(with_a_number, partial(function, other=TWO), ROWS, operation=operation, is_first=False)


@pytest.mark.parametrize(("ours", "theirs", "arrays", "spreads"), CALLS)
def test_a_method_and_its_gradients_are_pytorchs(support, ours, theirs, arrays, spreads):
    leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    y = theirs(*leaves)
    dy = np.random.default_rng(2).normal(size=y.shape)
    expected = [y.detach(), *torch.autograd.grad(y, leaves, torch.from_numpy(dy))]
    for results in ours(support, *map(support.device.to_device, [dy, *arrays])):
        got = [each.numpy() for each in results if each is not None]
        for at, (mine, wanted) in enumerate(zip(got, expected, strict=True)):
            mine = np.where(wanted.isnan(), np.nan, mine) if spreads else mine
            assert_allclose(mine, wanted.numpy(), 1e-10, 1e-10, err_msg=f"result {at}", strict=True)
