"""Each translation gives PyTorch's answer, and the rest is left to PyTorch with a reason."""

import pytest

from tests.torch.compiler.helpers import F, assert_same, compiled, ours, torch


def products(x, w, v):
    rows, matrix = x.flatten(2), w.flatten(1)[:, :30]
    q = x.transpose(1, 2)
    return [
        F.conv2d(x, w, v, padding=1),
        F.conv2d(x, w[:, :2], stride=(2, 1), dilation=2, padding=2, groups=2),
        F.conv1d(rows, w[..., 0], padding="same"),
        F.conv_transpose2d(x, w, v, stride=2, padding=1, output_padding=1),
        F.linear(rows, matrix, v),
        rows @ matrix.T,
        rows @ rows.mT,
        torch.addmm(v, rows[0], matrix.T),
        torch.baddbmm(v, rows, rows.mT, beta=0.5),
        torch.einsum("nchw,kc->nkhw", x, w[..., 0, 0]),
        F.scaled_dot_product_attention(q, q, q, is_causal=True),
        F.scaled_dot_product_attention(q, q, q, w[..., 0, 0], scale=0.3),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True),
    ]


def norms(x, w, v):
    return [
        F.batch_norm(x, v, v.abs() + 1),
        F.batch_norm(x, v, v.abs() + 1, v, -v, eps=0.1),
        F.layer_norm(x, (6, 5)),
        F.layer_norm(x.permute(0, 2, 3, 1), (4,), v, v),
        F.rms_norm(x.permute(0, 2, 3, 1), (4,), v),
        F.group_norm(x, 2, v, v),
        F.instance_norm(x, weight=v),
        F.normalize(x),
        x.softmax(1),
        x.log_softmax(-1),
        x.mean((2, 3), keepdim=True),
        x.sum(),
        x.amax(0),
        x.amin((1, -1)),
        x.var(1),
        x.std((2, 3), correction=0, keepdim=True),
        torch._weight_norm(w, v.view(4, 1, 1, 1), 0),
    ]


def resampling(x, w, v):
    return [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x[0], 2, dilation=2),
        F.avg_pool2d(x, 3, 2, 1),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool1d(x[0], 2),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (4, 3)),
        F.adaptive_max_pool2d(x, 2),
        F.interpolate(x, scale_factor=2),
        F.interpolate(x[:, :3] * 2, (4, 3)),
        F.interpolate(x, (7, 9), mode="bilinear"),
        F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
        F.pad(x, (1, 2, 0, 1), value=2),
        F.pad(x, (0, 0, 0, 0, 1, 2)),
        F.pad(x, (-1, 2)),
        F.pad(v, (1, 0)),
        F.pad(x, (2, 1, 1, 0), mode="reflect"),
        F.pad(x[0], (2, 1), mode="replicate"),
    ]


def copies(x, w, v):
    assembled = x.new_zeros(2, 6, 6, 5)
    assembled[:, 1:5] = x
    assembled[0, :, 2] = 3.0
    return [
        assembled,
        torch.cat([x, x[:, :1].double()], 1),
        torch.stack([x, -x], -1),
        x.transpose(1, 3).reshape(2, -1),
        x.roll((2, -1), (2, 3)),
        x.flip(0, -1),
        x[:1].repeat(2, 3, 1, 2, 1),
        x.half(),
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x[..., :4], 2),
    ]


def arithmetic(x, w, v):
    v, positive = v.view(4, 1, 1), x.abs() + 0.5
    changed = x.clone()
    changed[:, :2].mul_(2).sub_(x[:, 2:], alpha=3)
    changed.sigmoid_()
    return [
        *(changed, x + v, 2 - x, x / positive, 3 / positive, x * v[0, 0, 0].double()),
        *(torch.maximum(x, v), torch.minimum(v, x), torch.addcmul(v, x, v, value=2)),
        *(x**2, x**3, positive**1.7, positive**-0.5, positive.log(), positive.rsqrt(), x.exp()),
        *(x.clamp(0, 1), x.clamp(-1, 0.5), x.clamp(max=0), x.clamp_min(0.1), x.clamp(v, v + 1)),
    ]


def activations(x, w, v):
    x = x * 4
    return [
        *(F.relu(x), F.relu6(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x)),
        *(F.hardswish(x), F.hardsigmoid(x), F.hardtanh(x), F.leaky_relu(x, 0.2), F.elu(x, 0.5)),
        *(F.softplus(x), F.glu(x, 1), F.prelu(x, v), x.tanh()),
    ]


def operands(place, layout):
    x, w = (torch.randn(shape, device=place) for shape in [(2, 4, 6, 5), (4, 4, 3, 3)])
    return x.contiguous(memory_format=layout), w / 4, torch.randn(4, device=place)


@pytest.mark.parametrize(
    "layout", [torch.channels_last, pytest.param(torch.contiguous_format, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("function", [products, norms, resampling, copies, arithmetic, activations])
def test_a_program_gives_pytorchs_answer(place, function, layout):
    model, inputs = compiled(function), operands(place, layout)
    account = ours.explain(model, *inputs)
    assert (len(account.programs), account.left) == (1, {})
    assert_same(model(*inputs), function(*inputs))


def test_what_the_library_lacks_runs_in_pytorch(place):
    def function(x, w, v):
        pooled, indices = F.max_pool2d(x, 2, return_indices=True)
        spectrum = torch.view_as_real(torch.view_as_complex(x[..., :4].reshape(-1, 2)) * 1j)
        return [
            *(pooled + 1, indices + 1, spectrum * 2, (x + 1).view(torch.int32), x[:0] * 2),
            F.interpolate(x, scale_factor=1.5),
            F.avg_pool2d(x, 2, divisor_override=3),
            torch.where(x > 0, x.cos(), 0).relu()
            + torch.tensor([1.0, 2, 3, 4, 5], device=x.device),
            torch.div(x, 0.3, rounding_mode="floor"),
        ]

    model, inputs = compiled(function), operands(place, torch.contiguous_format)
    account = ours.explain(model, *inputs)
    assert account.left.keys() >= {
        ("cos", "the library has no such operation"),
        ("max_pool2d_with_indices", "its other results are used"),
        ("add", "it works on torch.int64"),
        ("upsample_nearest2d", "its scale_factor gives no whole size"),
    }
    assert "in PyTorch: 1 avg_pool2d, since it has divisor_override" in str(account)
    assert account.ours["relu"] == 1
    assert_same(model(*inputs), function(*inputs))


def test_the_inverse_of_a_zero_has_its_sign(place):
    zeros = torch.tensor([0.0, -0.0], device=place)
    assert compiled(lambda x: x**-1)(zeros).tolist() == [torch.inf, -torch.inf]


def test_a_call_that_only_the_compiler_refuses_runs_in_pytorch(place):
    def function(x):
        y = x.relu()
        y[::2].copy_(y[1:4])  # the two overlap
        return y[:2] * 2

    x = torch.randn(6, device=place)
    account = ours.explain(model := compiled(function), x)
    assert [name for name, _ in account.left] == ["copy_"]
    assert_same(model(x), function(x))


def test_calls_between_programs_are_gathered(place):
    def function(x, y):
        for _ in range(3):
            x = x.relu() + y.cos()  # none of these waits for a program
        return x.sin() * x.tanh().cos()

    model, inputs = compiled(function), torch.randn(2, 5, device=place)
    assert len(ours.explain(model, *inputs).programs) == 2
    assert_same(model(*inputs), function(*inputs))


@pytest.mark.parametrize(
    ("mask", "is_kept"),
    [
        (lambda: torch.arange(5)[:, None].expand(5, 5) >= 0, False),
        (lambda: torch.zeros(5, 5), False),
        (lambda: torch.arange(5)[None] < 4, True),
        (lambda: torch.ones(5, 5).tril(), True),
    ],
)
def test_a_constant_mask_is_dropped_if_it_changes_nothing(mask, is_kept):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, mask())

    x, model = torch.randn(1, 2, 5, 8), compiled(attend)
    assert_same(model(x), attend(x))
    [program] = ours.explain(model, x).programs
    assert (program.steps[-1].problem.mask is not None) == is_kept


def test_a_constant_mask_that_hides_just_the_future_is_dropped(place):
    def function(q, k):
        keys = torch.ones(3, 5, dtype=torch.bool, device=q.device)
        causal = keys.tril(), keys.tril().float().log()
        masks = *causal, keys.tril(2), keys.tril()[:1], causal[1] + keys.float().tril(-1)
        return [F.scaled_dot_product_attention(q, k, k, mask) for mask in masks]

    model, inputs = compiled(function), [torch.randn(1, 2, n, 8, device=place) for n in (3, 5)]
    [program] = ours.explain(model, *inputs).programs
    problems = [step.problem for step in program.steps if step.problem.op.name == "attention"]
    assert {(each.causal, each.mask is None) for each in problems} == {(True, True), (False, False)}
    assert sum(each.mask is not None for each in problems) == 3
    assert_same(model(*inputs), function(*inputs))


def test_an_rms_norm_that_is_written_out_is_one_step(place):
    def factor(x, axis=-1):
        return torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 0.1)

    def norms(x, y, z, w):
        wide = x.float()
        return [
            w * (wide * factor(wide)).half(),
            w * (y * factor(y.float())).half(),
            (z.float() * factor(z.float()) * w.float()).half(),
        ]

    def others(x, y, z, w):
        before = factor(z)
        return x * factor(y), x * factor(x, 0), z.add_(1) * before

    inputs = [torch.randn(shape, device=place).half() for shape in [(8, 8)] * 3 + [8]]
    for function, count in (norms, 3), (others, 0):
        account = ours.explain(model := compiled(function), *inputs)
        assert (account.ours.get("rms_norm", 0), "mul" in account.ours) == (count, not count)
        got, want = (f(*[each.clone() for each in inputs]) for f in (model, function))
        assert_same(got, want, rtol=3e-3, atol=1e-5)  # PyTorch rounds up to five times
