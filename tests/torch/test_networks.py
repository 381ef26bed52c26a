"""The adapter's functions for today's networks. Each is called just as PyTorch's own is."""

from functools import partial
from types import SimpleNamespace

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.ops.activation import MODE_FEATURES
from tests.torch.test_functions import F, ours, torch, with_gradients
from tests.torch.test_tools import flops, operators_of

ACTIVATIONS = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "hard_sigmoid": lambda x: F.relu6(x + 3) / 6,  # F.hardsigmoid's slope is only a float32
    "hard_swish": F.hardswish,
    "mish": F.mish,
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
}


def fusing(function):
    def fused(*arguments, side_input=None, activation=None, **keywords):
        y = function(*arguments, **keywords)
        return ACTIVATIONS[activation](y if side_input is None else y + side_input)

    return fused


stock = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("sum", "mean", "amax", "amin")},
    **{name: getattr(torch, name) for name in ("softmax", "log_softmax")},
    **{name: getattr(F, name) for name in ("cross_entropy", "layer_norm", "rms_norm")},
    **{name: fusing(getattr(F, name)) for name in ("linear", "group_norm", "instance_norm")},
    activate=lambda x, activation: ACTIVATIONS[activation](x),
    scaled_dot_product_attention=F.scaled_dot_product_attention,
    adaptive_avg_pool=lambda x, size: getattr(F, f"adaptive_avg_pool{x.dim() - 2}d")(x, size),
    adaptive_max_pool=lambda x, size: getattr(F, f"adaptive_max_pool{x.dim() - 2}d")(x, size),
    pool=lambda x, mode, *settings, **more: getattr(F, f"{mode}_pool2d")(x, *settings, **more),
    interpolate=F.interpolate,
    pad=F.pad,
)


def labels(x, *values):
    return torch.tensor(values, device=x.device)


def attend(f, *arguments, **keywords):
    return f.scaled_dot_product_attention(*arguments, **keywords)


IMAGE, ROWS, QUERIES, KEYS = (2, 4, 3, 5), (2, 3, 4), (2, 4, 3, 8), (2, 4, 5, 8)

# A call, given either set of functions, and then its operands' shapes.
CASES = {
    "activate": (lambda f, x: f.activate(x, "gelu"), ROWS),
    "softmax": (lambda f, x: f.softmax(x, 1), IMAGE),
    "log_softmax": (lambda f, x: f.log_softmax(x.mT, dim=-1), ROWS),
    "cross_entropy": (lambda f, x: f.cross_entropy(x, labels(x, 2, -100, 0)), (3, 4)),
    "layer_norm": (lambda f, x, w, b: f.layer_norm(x, (3, 4), w, b, 0.1), ROWS, (3, 4), (3, 4)),
    "rms_norm": (lambda f, x, w: f.rms_norm(x, [4], w), ROWS, (4,)),
    "group_norm": (
        lambda f, x, w, b: f.group_norm(x, 2, w, b, activation="silu"),
        *(IMAGE, (4,), (4,)),
    ),
    "instance_norm": (lambda f, x, w: f.instance_norm(x, weight=w), IMAGE, (4,)),
    "sum": (lambda f, x: f.sum(x, (0, -1)), ROWS),
    "mean": (lambda f, x: f.mean(x, 1, keepdim=True), ROWS),
    "amax": (lambda f, x: f.amax(x, (2, 0), True), ROWS),
    "linear": (lambda f, x, w, b: f.linear(x, w, b), ROWS, (5, 4), (5,)),
    "linear_fused": (
        lambda f, x, w, b, s: f.linear(x, w, b, side_input=s, activation="gelu"),
        *(ROWS, (5, 4), (5,), (2, 3, 5)),
    ),
    "attention": (lambda f, q, k, v: attend(f, q, k, v, is_causal=True), QUERIES, KEYS, KEYS),
    "attention_bias": (
        lambda f, q, k, v, bias: attend(f, q, k, v, bias, scale=0.3),
        *(QUERIES, KEYS, (2, 4, 5, 2), (4, 1, 5)),
    ),
    "nearest": (lambda f, x: f.interpolate(x, (7, 2)), IMAGE),
    "bilinear": (lambda f, x: f.interpolate(x, scale_factor=2, mode="bilinear"), IMAGE),
    "adaptive_average": (lambda f, x: f.adaptive_avg_pool(x, (None, 2)), IMAGE),
    "adaptive_max": (lambda f, x: f.adaptive_max_pool(x, 3), ROWS),
    "dilated_pool": (
        lambda f, x: f.pool(x, "max", 2, 2, 1, ceil_mode=True, dilation=(1, 3)),
        IMAGE,
    ),
    "pad": (lambda f, x: f.pad(x, (3, 1, 0, 2), "reflect"), IMAGE),
}
# These differ from a case above only in an option, so just their values are compared.
VARIANTS = {
    **{
        name: (
            lambda f, x, name=name: f.activate(x.abs() if name in ("log", "sqrt") else x, name),
            ROWS,
        )
        for name in filter(None, ACTIVATIONS)
    },
    "softmax_of_a_scalar": (lambda f, x: f.softmax(x, 0), ()),
    "softmax_widened": (lambda f, x: f.softmax(x.float(), 0, torch.float64), ROWS),
    "softmax_of_nothing": (lambda f, x: f.softmax(x, 1), (2, 0)),
    "loss_unbatched": (lambda f, x: f.cross_entropy(x, labels(x, 1)[0], reduction="none"), (3,)),
    "loss_smoothed": (
        lambda f, x: f.cross_entropy(
            x, labels(x, [0, 1, 2, 1], [2, 2, 0, 1]), ignore_index=1, label_smoothing=0.2
        ),
        ROWS,
    ),
    **{
        f"loss_weighted_{reduction}": (
            lambda f, x, reduction=reduction: f.cross_entropy(
                x, labels(x, 2, -100, 0), x.new_tensor([0.5, 1, 3, 2]), reduction=reduction
            ),
            (3, 4),
        )
        for reduction in ("none", "sum", "mean")
    },
    "loss_all_ignored": (lambda f, x: f.cross_entropy(x, labels(x, -100, -100)), (2, 3)),
    "loss_of_nothing": (lambda f, x: f.cross_entropy(x, labels(x).long(), reduction="sum"), (0, 3)),
    "layer_norm_bare": (lambda f, x: f.layer_norm(x, [4]), (4,)),
    "layer_norm_offset": (lambda f, x, b: f.layer_norm(x.mT, [3], bias=b), ROWS, (3,)),
    "layer_norm_of_nothing": (lambda f, x, w: f.layer_norm(x, [4], w), (0, 4), (4,)),
    "rms_norm_tiny": (lambda f, x: f.rms_norm(1e-8 * x, [3, 4]), ROWS),
    "group_norm_bare": (lambda f, x: f.group_norm(x, 1, eps=0.5), (3, 4)),
    "instance_norm_frozen": (
        lambda f, x, w: f.instance_norm(x, w.detach(), w.detach().exp(), w, None, False),
        *(IMAGE, (4,)),
    ),
    "sum_of_all": (lambda f, x: f.sum(x), ROWS),
    "sum_of_no_dims": (lambda f, x: f.sum(x, [], True), ROWS),
    "sum_of_a_scalar": (lambda f, x: f.sum(x, -1), ()),
    "sum_widened": (lambda f, x: f.sum(x.float(), 1, dtype=torch.float64), ROWS),
    "mean_of_nothing": (lambda f, x: f.mean(x, 1), (2, 0)),
    "amin_with_ties": (lambda f, x: f.amin(torch.cat([x, x, x + 1])), ROWS),
    "linear_of_a_vector": (lambda f, x, w: f.linear(x, w), (4,), (5, 4)),
    "linear_of_nothing": (lambda f, x, w, b: f.linear(x, w, b), (0, 4), (5, 4), (5,)),
    "linear_without_inputs": (lambda f, x, w, b: f.linear(x, w, b), (2, 0), (5, 0), (5,)),
    "attention_grouped": (
        lambda f, q, k: attend(f, q, k, k.cos(), enable_gqa=True),
        *(QUERIES, (2, 2, 5, 8)),
    ),
    "attention_one_key_head": (lambda f, q, k: attend(f, q, k, k), QUERIES, (2, 1, 5, 8)),
    "attention_unbatched": (lambda f, q, k: attend(f, q, k, k), QUERIES[1:], KEYS[1:]),
    "attention_masked": (
        lambda f, q, k: attend(f, q, k, k, q.new_ones(3, 5).tril(-1).bool()),
        *(QUERIES, KEYS),
    ),
    "attention_packed": (lambda f, x: attend(f, *x.permute(2, 0, 3, 1, 4)), (2, 5, 3, 2, 8)),
    "nearest_scaled": (lambda f, x: f.interpolate(x, scale_factor=(3.0, 0.4)), IMAGE),
    "linear_recomputed": (lambda f, x: f.interpolate(x, None, 1.7, "linear", False, True), ROWS),
    "trilinear_aligned": (lambda f, x: f.interpolate(x[None], None, 1.7, "trilinear", True), IMAGE),
    "area": (lambda f, x: f.interpolate(x, scale_factor=0.7, mode="area"), IMAGE),
    "global_average": (lambda f, x: f.adaptive_avg_pool(x, 1), IMAGE),
    "adaptive_max_with_ties": (lambda f, x: f.adaptive_max_pool(x.relu(), (2, 1, 7)), (1, *IMAGE)),
    "pad_a_vector": (lambda f, x: f.pad(x, [1, 2], value=-1.5), (3,)),
    "pad_one_axis": (lambda f, x: f.pad(x, (0, 2), value=float("nan")), IMAGE),
    "pad_unbatched": (lambda f, x: f.pad(x, (5, 1, 0, 2), "replicate"), ROWS),
    "pad_circular": (lambda f, x: f.pad(x, (4, 1), "circular"), ROWS),
}
ANY_ORDER = ["sum", "mean", "linear"]


def call(name, functions=ours):
    return partial((CASES | VARIANTS)[name][0], functions)


def operands(name, place, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = (CASES | VARIANTS)[name][1:]
    return [torch.randn(shape).to(place, dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("name", CASES | VARIANTS)
def test_values_and_gradients_are_pytorchs(place, name):
    close = partial(torch.testing.assert_close, check_device=False, equal_nan=True)
    expected = with_gradients(call(name, stock), operands(name, "cpu"))
    close(with_gradients(call(name), operands(name, place)), expected)
    with torch.no_grad():
        close(call(name)(*operands(name, place)), expected[0])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if len(case) > 2])
def test_one_operand_alone_may_need_its_gradient(place, name):
    *others, last = operands(name, place)
    frozen = [each.detach() for each in others]
    got, expected = (with_gradients(partial(call(name, f), *frozen), [last]) for f in (ours, stock))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives_are_right_or_raise(name):
    inputs = operands(name, "cpu")
    if name in ANY_ORDER:
        assert torch.autograd.gradgradcheck(call(name), inputs, fast_mode=True)
    else:
        loss = call(name)(*inputs).sin().sum()
        [gradient] = torch.autograd.grad(loss, inputs[0], create_graph=True)
        with pytest.raises(dnn.UnsupportedError, match="no second derivative"):
            gradient.square().sum().backward()
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(dnn.UnsupportedError, match="forward-mode"),
    ):
        call(name)(*inputs)


@pytest.mark.parametrize("name", CASES)
def test_meta_tensors_get_the_real_shapes(name):
    def described(place):
        results = with_gradients(call(name), operands(name, place, torch.bfloat16))
        return [(each.shape, each.stride(), each.dtype) for each in results]

    assert described("meta") == described("cpu")


def test_all_compile_without_a_graph_break(place):
    """In one graph, since each compilation takes a while."""
    counts = [len(case) - 1 for case in CASES.values()]
    inputs = [each for name in CASES for each in operands(name, place)]

    def every_case(*inputs):
        results, start = [], 0
        for (function, *_), count in zip(CASES.values(), counts, strict=True):
            results.append(function(ours, *inputs[start : start + count]))
            start += count
        return results

    compiled = torch.compile(every_case, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(every_case, inputs))


def block(f, x, w, scale):
    """A small transformer, as far as its loss."""
    batch, length, width = x.shape
    packed = f.linear(f.layer_norm(x, [width], scale), w).view(batch, length, 3, 2, width // 2)
    heads = attend(f, *packed.permute(2, 0, 3, 1, 4), is_causal=True)
    y = f.linear(heads.transpose(1, 2).flatten(2), w[:width], side_input=x, activation="gelu")
    longer = f.interpolate(f.pad(f.group_norm(y.mT, 2), (1, 2), "replicate"), scale_factor=2)
    pooled = f.mean(f.adaptive_max_pool(longer, 3), 2) + f.amax(f.softmax(y, 1), 1)
    return f.cross_entropy(pooled, x.new_ones(batch, dtype=torch.int64))


def block_operands(place, batch=2, length=5, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = (batch, length, 16), (48, 16), (16,)
    return [(torch.randn(shape) / 2).to(place, dtype).requires_grad_() for shape in shapes]


def test_a_block_compiles_once_for_any_size(place):
    backend = "aot_eager" if place == "cpu" else "inductor"
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in (3, 5), (4, 7):
            inputs = block_operands(place, *sizes)
            expected = with_gradients(partial(block, stock), inputs)
            torch.testing.assert_close(with_gradients(partial(compiled, ours), inputs), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tool", ["export", "trace"])
def test_a_block_recorded_without_gradients_can_be_differentiated(tool):
    class Block(torch.nn.Module):
        def forward(self, x, w, scale):
            return block(ours, x, w, scale)

    inputs = tuple(block_operands("cpu"))
    with torch.no_grad():
        record = torch.jit.trace if tool == "trace" else lambda *a: torch.export.export(*a).module()
        recorded = record(Block(), inputs)
    expected = with_gradients(partial(block, stock), inputs)
    torch.testing.assert_close(with_gradients(recorded, inputs), expected)


@pytest.mark.backend("cuda")
def test_a_block_trains_in_pytorchs_graph(place):
    inputs, graph = block_operands(place), torch.cuda.CUDAGraph()
    with_gradients(partial(block, ours), block_operands(place))
    with torch.cuda.graph(graph):
        got = with_gradients(partial(block, ours), inputs)
    inputs[0].detach().normal_()
    graph.replay()
    copies = [each.detach().clone().requires_grad_() for each in inputs]
    torch.testing.assert_close(got, with_gradients(partial(block, stock), copies))


@pytest.mark.parametrize("name", CASES)
def test_autocast(place, name):
    """The data is 16-bit, as it is after a product, and the parameters are float32."""
    inputs = operands(name, place, torch.float32)

    def on_narrow_data(x, *others):
        with torch.autocast(place, torch.bfloat16):
            return call(name)(x.bfloat16(), *others)

    is_wide = name == "cross_entropy" or (
        place == "cuda" and name in ("softmax", "log_softmax", "sum")
    )
    y, *gradients = with_gradients(on_narrow_data, inputs)
    assert y.dtype == (torch.float32 if is_wide else torch.bfloat16)
    truths = with_gradients(call(name, stock), inputs)
    for got, truth in zip([y, *gradients], truths, strict=True):
        assert torch.dist(got.float(), truth) < 0.05 * truth.norm()


def test_a_loss_scale_saves_small_float16_gradients(place):
    x = torch.tensor([[0.0, -20.0]], device=place, dtype=torch.float16, requires_grad=True)
    (2.0**15 * ours.cross_entropy(x, labels(x, 0))).backward()
    assert x.grad[0, 1].item() == pytest.approx(2**15 * 2.061e-9, rel=2e-3)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_label_out_of_range_gives_nan(place, weighted):
    x = torch.zeros(3, 2, device=place)
    weight = x.new_ones(2) if weighted else None
    loss = ours.cross_entropy(x, labels(x, 2, 1, -1).int(), weight, reduction="none")
    assert loss.isnan().tolist() == [True, False, True]


@pytest.mark.parametrize(
    "name", ["layer_norm", "group_norm", "linear_fused", "attention", "adaptive_max"]
)
def test_inference_keeps_nothing_for_a_backward_pass(monkeypatch, name):
    support, methods = ours.backend_for("cpu"), []

    def noting(operation, *arguments, run=support.run_operation):
        methods.append(operation.name)
        return run(operation, *arguments)

    monkeypatch.setattr(support, "run_operation", noting)
    inputs = operands(name, "cpu")
    call(name)(*inputs)
    call(name)(*[each.detach() for each in inputs])
    with torch.no_grad():
        call(name)(*inputs)
    assert [method.endswith("_training") for method in methods] == [True, False, False]


@pytest.mark.parametrize(
    "name", ["layer_norm", "group_norm", "sum", "mean", "linear", "nearest", "adaptive_max", "pad"]
)
def test_a_result_may_be_overwritten_where_pytorch_allows_it(name):
    got, expected = (
        with_gradients(lambda *inputs, f=f: call(name, f)(*inputs).mul_(2), operands(name, "cpu"))
        for f in (ours, stock)
    )
    torch.testing.assert_close(got, expected)


ACTIVATED = {
    "activate": lambda x, w, mode: ours.activate(x @ w[0, 0], mode),
    "linear": lambda x, w, mode: ours.linear(x, w[0, 0], activation=mode),
    "fused_convolve": lambda x, w, mode: ours.fused_convolve(x, w, activation=mode),
}
RELUS = {"relu", "relu6", "clipped_relu", "band_pass", "leaky_relu"}


@pytest.mark.parametrize("name", ACTIVATED)
def test_an_activations_result_may_be_overwritten(place, name):
    torch.manual_seed(0)
    inputs = [torch.rand(2, 2, 2, 2).to(place).requires_grad_() for _ in "xw"]
    saved = RELUS if name == "fused_convolve" else {"relu"}
    for mode in sorted(set(map(str, dnn.ActivationMode)) - saved - {"sigmoid", "tanh"}):
        function = partial(ACTIVATED[name], mode=mode)
        got = with_gradients(lambda *inputs, f=function: f(*inputs).mul_(2), inputs)
        expected = with_gradients(lambda *inputs, f=function: f(*inputs) * 2, inputs)
        torch.testing.assert_close(got, expected)


def test_the_input_of_relu_may_be_overwritten(place):
    leaf = torch.tensor([-1.0, 2.0], device=place, requires_grad=True)
    y = ours.activate(x := leaf.clone(), "relu")
    x.neg_()
    assert torch.autograd.grad(y.sum(), leaf)[0].tolist() == [0, 1]


@pytest.mark.parametrize("name", ACTIVATED)
def test_a_runner_gets_the_true_result_of_a_base_activation(monkeypatch, name):
    support, given = ours.backend_for("cpu"), []

    def noting(x, y, *arguments, run=support.activate_backward, **options):
        given.append(torch.from_dlpack(y).clone())
        return run(x, y, *arguments, **options)

    monkeypatch.setattr(support, "activate_backward", noting)
    torch.manual_seed(0)
    x, w = (3 * torch.randn(2, 2, 2, 2, requires_grad=True) for _ in "xw")
    for mode in sorted(set(map(str, dnn.ActivationMode)) - MODE_FEATURES - {"identity"}):
        y = ACTIVATED[name](x, w, mode)
        torch.autograd.grad(y.sum(), x)
        torch.testing.assert_close(given.pop(), y)


@pytest.mark.parametrize("name", ["rms_norm", "linear_fused", "dilated_pool"])
def test_a_reserve_is_kept_under_vmap(name):
    def mapped(f, x, *others):
        return torch.vmap(lambda each: call(name, f)(each, *others))(torch.stack([x, x.cos()]))

    got, expected = (
        with_gradients(partial(mapped, f), operands(name, "cpu")) for f in (ours, stock)
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("name", ["group_norm", "bilinear", "adaptive_average", "pad"])
def test_an_image_stays_channels_last(place, name):
    x, *others = operands(name, place)
    y = call(name)(x.contiguous(memory_format=torch.channels_last), *others)
    assert y.is_contiguous(memory_format=torch.channels_last)


def test_attentions_heads_are_joined_without_a_copy(place):
    q = torch.randn(2, 5, 3, 8, device=place).transpose(1, 2)
    assert attend(ours, q, q, q).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("frozen", [False, True])
def test_the_flop_counter_counts_a_linear_layer_as_pytorch_does(frozen):
    x, w, b = operands("linear", "cpu")
    w.requires_grad_(not frozen)
    got, expected = (flops(lambda x, f=f: f.linear(x, w, b), x) for f in (ours, stock))
    assert got == expected > (0, 0)
    assert "dnnbackend.linear.default" in operators_of(lambda: ours.linear(x, w))


def test_the_flop_counter_counts_attention_as_for_pytorchs_fused_kernels():
    q, k, v, _ = operands("attention_bias", "cpu")
    counter = torch.utils.flop_counter
    forward = counter.sdpa_flop_count(q.shape, k.shape, v.shape)
    backward = counter.sdpa_backward_flop_count((2, 4, 3, 2), q.shape, k.shape, v.shape)
    assert flops(lambda q: attend(ours, q, k, v), q) == (forward, forward + backward)


# Each call gets an image. The key is what its error must name.
INVALID = {
    "activation": lambda x: ours.activate(x, "swoosh"),
    "axis": lambda x: ours.softmax(x, 4),
    "int64": lambda x: ours.softmax(x.long(), 0),
    "complex": lambda x: ours.sum(x.cfloat()),
    "labels": lambda x: ours.cross_entropy(x, labels(x, 0, 1)),
    "reduction": lambda x: ours.cross_entropy(x, x[:, 0].long(), reduction="average"),
    "weight": lambda x: ours.cross_entropy(x, x[:, 0].long(), x.new_ones(3)),
    "smoothing": lambda x: ours.cross_entropy(x, x[:, 0].long(), label_smoothing=2.0),
    "normalized_shape": lambda x: ours.layer_norm(x, [3]),
    "must list": lambda x: ours.rms_norm(x, []),
    "scale": lambda x: ours.layer_norm(x, [5], x.new_ones(4)),
    "groups 3": lambda x: ours.group_norm(x, 3),
    "-1 groups": lambda x: ours.group_norm(x.requires_grad_(), -1),
    "spatial": lambda x: ours.instance_norm(x[0, 0]),
    "axes": lambda x: ours.sum(x, (1, -3)),
    "no elements": lambda x: ours.amax(x[:0], 0),
    r"w \(out, in\)": lambda x: ours.linear(x, x[0, 0, 0]),
    "enable_gqa": lambda x: attend(ours, x, x[:, :2], x[:, :2]),
    "heads of k": lambda x: attend(ours, x, x[:, :3], x[:, :3], enable_gqa=True),
    "mask": lambda x: attend(ours, x, x, x, x > 0),
    "2, 3 or 4 axes": lambda x: attend(ours, x, x[0], x),
    "output_size": lambda x: ours.adaptive_avg_pool(x, (2, -1)),
    "sizes that are positive": lambda x: ours.interpolate(x, 0),
    "either size or": lambda x: ours.interpolate(x, 2, 2),
    "must be positive": lambda x: ours.interpolate(x, scale_factor=float("nan")),
    "bicubic": lambda x: ours.interpolate(x, 2, mode="bicubic"),
    "align_corners": lambda x: ours.interpolate(x, 2, mode="area", align_corners=True),
    "dilation": lambda x: ours.pool(x, "max", 2, dilation=0),
    "pairs": lambda x: ours.pad(x, (1, 1, 1)),
    "value": lambda x: ours.pad(x, (1, 1), "reflect", 2),
    "meta": lambda x: ours.linear(x, x[0, 0].to("meta")),
}
UNSUPPORTED = {
    "dropout_p": lambda x: attend(ours, x, x, x, dropout_p=0.1),
    "probabilities": lambda x: ours.cross_entropy(x, x),
    "label_smoothing": lambda x: ours.cross_entropy(
        x, x[:, 0].long(), x.new_ones(4), label_smoothing=0.1
    ),
    "antialias": lambda x: ours.interpolate(x, 2, mode="bilinear", antialias=True),
    "recompute_scale_factor": lambda x: ours.interpolate(x, scale_factor=1.5),
    "negative": lambda x: ours.pad(x, (1, -1)),
    "running_mean": lambda x: ours.instance_norm(x, x.new_ones(4), x.new_ones(4)),
}


@pytest.mark.parametrize("named", INVALID | UNSUPPORTED)
def test_what_cannot_be_honoured_is_named(named):
    error = dnn.InvalidArgumentError if named in INVALID else dnn.UnsupportedError
    with pytest.raises(error, match=named):
        (INVALID | UNSUPPORTED)[named](torch.ones(IMAGE))


# A function, its other arguments after an image, one argument's name, and wrong values for that.
MISTYPED = [
    ("activate", {}, "activation", [None, dnn.Activation("gelu")]),
    ("softmax", {}, "dim", [1.0, True, None, "1"]),
    ("log_softmax", {"dim": 1}, "dtype", ["float32"]),
    *[(name, {}, "dim", [True, (0, 1.0), ""]) for name in ("sum", "mean", "amax", "amin")],
    ("sum", {}, "keepdim", [1, None]),
    ("cross_entropy", {}, "target", [[0, 1]]),
    ("cross_entropy", {"target": torch.ones(2, 3, 5).long()}, "ignore_index", [True, 1.0]),
    ("layer_norm", {}, "normalized_shape", [5, [5.0]]),
    ("rms_norm", {"normalized_shape": [5]}, "eps", ["0.1", True]),
    ("group_norm", {}, "num_groups", [2.0, True]),
    ("instance_norm", {}, "weight", [1.0]),
    ("linear", {}, "weight", [None, numpy.ones((2, 5))]),
    (
        "scaled_dot_product_attention",
        dict.fromkeys(["key", "value"], torch.ones(IMAGE)),
        *("scale", ["1"]),
    ),
    ("interpolate", {}, "size", [(3, None), "3", True, 2.0]),
    ("interpolate", {}, "scale_factor", ["2", (2, None), True]),
    ("adaptive_avg_pool", {}, "output_size", ["a", True]),
    ("adaptive_max_pool", {}, "output_size", [(2.0, None)]),
    ("pad", {}, "pad", [(1.0, 1), (True, 1), 1]),
]


@pytest.mark.parametrize(("function", "others", "name", "values"), MISTYPED)
def test_an_argument_of_the_wrong_type_is_named(function, others, name, values):
    for value in values:
        with pytest.raises(dnn.InvalidArgumentError, match=f"^{name} must be"):
            getattr(ours, function)(torch.ones(IMAGE), **others, **{name: value})


def test_numbers_may_be_numpys_or_symbolic():
    def resized(f, x, one=1):
        length = x.shape[2]
        padded = f.pad(x, (length // 2, one), value=one / 2)
        return f.softmax(f.interpolate(padded, length * 2), one)

    compiled = torch.compile(resized, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in 6, 9:
            x = torch.arange(6.0 * length).view(2, 3, length).cos()
            torch.testing.assert_close(compiled(ours, x), resized(stock, x))
    torch.testing.assert_close(resized(ours, x, numpy.int64(1)), resized(stock, x))


def test_each_function_has_its_own_allowance_of_compilations():
    x = torch.ones(2, 3)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for function in ours.softmax, ours.amax:
            compiled = torch.compile(function, fullgraph=True, backend="eager")
            torch.testing.assert_close(compiled(x, 1), function(x, 1))
