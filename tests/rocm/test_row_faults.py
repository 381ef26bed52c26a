"""MIOpen's softmax, norms and reductions: each fault on the library itself, and then our answer."""

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.binding import Library
from dnnbackend.planning.runner import Call
from dnnbackend.rocm import api, install, norm, reduce, softmax
from tests.rocm.helpers import names, needs_simulator, ones, right_runners, spec

pytestmark = pytest.mark.backend("rocm")

ROWS, ROW, SAVED = spec(8, 12), spec(12), spec(8)


def put(support, values, dtype="float32"):
    return support.device.to_device(numpy.asarray(values, "float32"), dtype=dtype)


def raw(support, method, *arguments, **keywords):
    """MIOpen's results, over outputs of sevens, whether or not the backend would offer it."""
    problem, handle = support.problem(method, *arguments, **keywords), support.handle
    if problem.FAMILY == "softmax":
        runner = dnn.Runner("raw", softmax._prepare(handle, problem))
    else:
        runner = (reduce if method == "reduce" else norm)._runner(handle, problem).prepared()
    inputs = [each for each in (*arguments, *keywords.values()) if isinstance(each, dnn.Tensor)]
    outputs = [put(support, numpy.full(each.shape, 7), each.dtype) for each in problem.outputs]
    operands = dict(zip(problem.operands, inputs + outputs, strict=True))
    scratch = support.device.empty(dnn.TensorSpec([runner.scratch_bytes], "uint8"))
    runner.launch(Call(**operands, scratch=scratch, stream=support.device.default_stream))
    return [each.numpy().astype("float64") for each in outputs]


def is_offered(support, method, *arguments, **keywords):
    return "miopen" in names(support, support.problem(method, *arguments, **keywords))


def traits(support, method, *arguments, **keywords):
    problem = support.problem(method, *arguments, **keywords)
    return support.plan(problem, algorithm="miopen").traits


def need_layer_norm_backward():
    if install.load().miopen_version < (3, 5):
        pytest.skip("ROCm 6.4 has no backward pass of layer norm")


# What is offered


each_call = pytest.mark.parametrize(
    ("method", "arguments", "keywords"),
    [
        ("softmax", (spec(2, 5, 3, 4), 1), {}),
        ("softmax", (spec(2, 5, 3, 4, layout="channels_last"), 2), {"log": True}),
        ("softmax_backward", (spec(3, 300), spec(3, 300)), {}),
        ("softmax_backward", (ROWS, ROWS, 0), {"log": True}),
        ("layer_norm", (spec(2, 3, 4, dtype="float16"),), {"axis": 1}),
        ("layer_norm", (ROWS, ROW), {"rms": True}),
        ("layer_norm_training", (ROWS, ROW, ROW), {}),
        ("layer_norm_training", (ROWS, ROW), {"rms": True}),
        ("layer_norm_backward", (ROWS, ROWS, ROW, ROW, SAVED, SAVED), {}),
        ("layer_norm_backward", (ROWS, ROWS, ROW, None, None, SAVED), {"rms": True}),
        ("layer_norm_backward", (ROWS, ROWS), {"saved_inv_std": SAVED, "rms": True}),
        ("group_norm", (spec(8, 12, 3, dtype="float16"), 4), {}),
        ("group_norm_training", (spec(8, 12, 2, 3, 2), 6, ROW, ROW), {}),
        ("reduce", ("sum", spec(2, 4, 1, 3, 2), (3, 4)), {}),
        ("reduce", ("max", ROWS, 1), {"keepdims": True}),
    ],
)


@each_call
def test_miopen_is_right_and_ranks_after_our_kernel(support, method, arguments, keywords):
    if method == "layer_norm_backward" and not keywords:
        need_layer_norm_backward()
    problem = support.problem(method, *arguments, **keywords)
    assert "miopen" in right_runners(support, problem)
    assert support.plan(problem).algorithm == "kernel"


@needs_simulator  # where an allocation, a copy from the host or a wait fails a capture
@each_call
def test_miopens_launch_can_be_captured(support, method, arguments, keywords):
    if method == "layer_norm_backward" and not keywords:
        need_layer_norm_backward()
    plan = support.plan(support.problem(method, *arguments, **keywords), algorithm="miopen")
    problem, scratch = plan.problem, support.device.empty(plan.scratch_spec)
    inputs = ones(support, problem)[: len(problem.inputs)]
    direct, replayed = ([support.device.empty(each) for each in problem.outputs] for _ in range(2))
    with support.device.capture() as graph:
        plan(*inputs, *replayed, scratch=scratch)
    graph.replay()
    plan(*inputs, *direct, scratch=scratch)
    for got, want in zip(replayed, direct, strict=True):
        assert (got.numpy() == want.numpy()).all()


@pytest.mark.parametrize("rms", [False, True])
def test_a_large_backward_pass_sums_its_parameters_gradients_in_scratch(support, rms):
    if not rms:
        need_layer_norm_backward()
    x, row, saved = spec(420, 768), spec(768), spec(420)
    offset, mean = (None, None) if rms else (row, saved)
    problem = support.problem("layer_norm_backward", x, x, row, offset, mean, saved, rms=rms)
    assert support.plan(problem, algorithm="miopen").scratch_bytes
    assert "miopen" in right_runners(support, problem)


def test_a_library_without_the_beta_norms_offers_none(support, monkeypatch):
    monkeypatch.setattr(Library, "has", lambda self, name: "Norm" not in name)
    problem = support.problem("layer_norm", ROWS)
    assert list(norm.runners(support.handle, problem)) == []


@pytest.mark.parametrize(
    ("method", "arguments", "keywords"),
    [
        ("layer_norm", (ROWS, ROW), {}),
        ("layer_norm", (ROWS, None, ROW), {}),
        ("layer_norm", (ROWS, ROW, ROW), {"rms": True}),
        ("layer_norm", (ROWS.like(dtype="float16"), ROW, ROW), {}),
        ("layer_norm_training", (ROWS.like(dtype="float16"),), {}),
        ("layer_norm_backward", (ROWS, ROWS), {"rms": True}),
        ("group_norm", (spec(7, 12), 4), {}),
        ("group_norm", (spec(32, 64), 1), {}),
        ("group_norm", (ROWS, 4), {"activation": "relu"}),
        ("group_norm_backward", (ROWS, ROWS, 4, None, None, spec(8, 4), spec(8, 4)), {}),
        ("reduce", ("sum", spec(3, 1), 1), {}),
        ("reduce", ("sum", spec(*[2] * 7), (0, 2, 4, 6)), {}),
        ("reduce", ("sum", ROWS.like(dtype="bfloat16")), {}),
        ("reduce", ("mean", ROWS.like(dtype="float64")), {}),
        ("group_norm", (spec(2**14, 8), 4), {}),  # a block of 1,024 threads for every two values
        # Its indices would overflow.
        ("softmax", (spec(2**23, 2),), {}),
        ("softmax", (spec(2, 2**23),), {}),
        ("softmax", (spec(1, 2, 2**29), 1), {}),
        ("layer_norm", (spec(2**24, 32),), {}),
        ("group_norm", (spec(2**20, 4, 32), 4), {}),
        ("reduce", ("sum", spec(2, 2**28), 0), {}),
    ],
)
def test_what_miopen_cannot_do_is_not_offered(support, capfd, method, arguments, keywords):
    assert not is_offered(support, method, *arguments, **keywords)
    assert not capfd.readouterr().err


# Softmax


def test_float16_softmax_sums_in_float16(support):
    x = put(support, numpy.zeros((1, 2**16)), "float16")
    assert not raw(support, "softmax", x)[0].any()  # the sum is infinite

    assert not is_offered(support, "softmax", x)
    assert support.softmax(x).numpy().sum(dtype="float64") == 1


def test_log_softmax_loses_a_nan(support):
    x = put(support, [[0, numpy.nan], [-numpy.inf, -numpy.inf]])
    [y] = raw(support, "softmax", x, log=True)
    assert numpy.isnan(y).tolist() == [[False, True], [False, False]]

    assert traits(support, "softmax", x, log=True) == {"non_finite"}
    assert numpy.isnan(support.softmax(x, log=True).numpy()).all()


@needs_simulator  # which always runs a block's first thread first
def test_a_block_overwrites_a_rows_sum_when_it_has_another_row(support):
    y = put(support, numpy.full((20_481, 256), 1 / 256))
    [dx] = raw(support, "softmax_backward", y, y)  # the forward pass fails likewise, more slowly
    assert numpy.flatnonzero(dx.any(axis=1)).tolist() == [0]

    assert not is_offered(support, "softmax_backward", y, y)
    assert not is_offered(support, "softmax", y)
    assert is_offered(support, "softmax", spec(20_480, 256))


# Norms


@pytest.mark.parametrize(("method", "settings"), [("layer_norm", ()), ("group_norm", (1,))])
def test_the_variance_is_lost_under_a_large_mean(support, method, settings):
    x = put(support, [[9999, 10_001]] * 32)
    [y] = raw(support, method, x, *settings)
    assert not numpy.allclose(y[0], [-1, 1], atol=0.1)

    assert traits(support, method, x, *settings) == {"one_pass_variance"}
    assert getattr(support, method)(x, *settings).numpy()[0] == pytest.approx([-1, 1], abs=1e-4)


def test_the_variance_of_a_constant_row_can_be_negative(support):
    x = put(support, numpy.linspace(100, 101, 32).repeat(3).reshape(32, 3))
    assert numpy.isnan(raw(support, "layer_norm", x)[0]).any()
    assert abs(support.layer_norm(x).numpy()).max() < 0.01


def test_rms_norms_squares_overflow(support):
    x, scale = put(support, [[3e19, -3e19]]), put(support, [1, 1])
    assert raw(support, "layer_norm", x, scale, rms=True)[0].tolist() == [[0, 0]]
    assert traits(support, "layer_norm", x, scale, rms=True) == {"overflow"}


def test_rms_norm_reads_a_scale_in_the_mode_that_has_none(support, monkeypatch):
    x, scale = put(support, [[1, -1]]), put(support, [2, 3])
    monkeypatch.setattr(norm, "_mode", lambda problem: api.NormMode.ELEMENTWISE_AFFINE_T5)
    assert raw(support, "layer_norm", x, scale, epsilon=0, rms=True)[0].tolist() == [[2, -3]]

    assert not is_offered(support, "layer_norm", x, rms=True)
    assert support.layer_norm(x, rms=True).numpy()[0] == pytest.approx([1, -1], abs=1e-4)


def test_bfloat16_layer_norm_truncates_its_results(support):
    """The last result is 1.34164, between the bfloat16 numbers 1.3359375 and 1.34375."""
    x = put(support, [[1, 2, 3, 4]], "bfloat16")
    assert raw(support, "layer_norm", x)[0][0, -1] == 1.3359375

    assert not is_offered(support, "layer_norm", x)
    assert support.layer_norm(x).numpy()[0, -1] == 1.34375


@pytest.mark.parametrize("rms", [False, True])
def test_the_scales_gradient_is_unwritten_after_the_last_full_block(support, rms):
    if not rms:
        need_layer_norm_backward()
    x, row = put(support, numpy.resize([1, -1], (1, 300))), put(support, numpy.ones(300))
    offset, mean = (None, None) if rms else (row, put(support, [0]))
    arguments = x, x, row, offset, mean, put(support, [1])
    dscale = raw(support, "layer_norm_backward", *arguments, rms=rms)[1]
    assert dscale.tolist() == [1] * 256 + [7] * 44

    assert not is_offered(support, "layer_norm_backward", *arguments, rms=rms)
    ours = support.layer_norm_backward(*arguments, rms=rms)
    assert ours.dscale.numpy() == pytest.approx(1, abs=1e-4)


# Reductions


def test_the_maximum_of_minus_infinity_is_finite(support):
    x = put(support, numpy.full(ROWS.shape, -numpy.inf))
    assert raw(support, "reduce", "max", x, 1)[0][0] == numpy.finfo("float32").min

    assert traits(support, "reduce", "max", x, 1) == {"non_finite"}
    assert support.reduce("max", x, 1).numpy()[0] == -numpy.inf


def test_a_long_float16_mean_keeps_partial_sums_in_float16(support):
    x = put(support, numpy.full((2, 2048), 100), "float16")
    assert raw(support, "reduce", "mean", x, 1)[0].tolist() == [numpy.inf] * 2

    assert not is_offered(support, "reduce", "mean", x, 1)
    assert support.reduce("mean", x, 1).numpy().tolist() == [100] * 2
