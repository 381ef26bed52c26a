"""The activations, more strictly than the suite's bounds, which must admit any sound kernel."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnbackend as dnn
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check
from dnnbackend.ops.activation import MODE_FEATURES
from dnnbackend.reference.formulas.activation import apply, slope
from tests.helpers import put, randn, spec

MODES = sorted(map(str, MODE_FEATURES))


def exact(function, mode, x):
    with np.errstate(all="ignore"):
        return function(dnn.Activation(mode), x.astype(float))


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def skip_if_onednns(support, x, mode):
    """These tests ask more than the suite's bound, which oneDNN's GELU only just meets."""
    if support.plan(support.problem("activate", x, mode)).algorithm == "onednn" and "gelu" in mode:
        pytest.skip("oneDNN computes the gate as (1 + erf) / 2")


def assert_rounded_from(got, expected, absolute):
    """`got` is the rounding of a value within a thirtieth of a roundoff of `expected`."""
    with np.errstate(all="ignore"):
        slack = float(ml_dtypes.finfo(got.dtype).eps) / 60 * abs(expected) + absolute
        slack = np.where(np.isfinite(expected), slack, 0)
        low, high = ((expected + side * slack).astype(got.dtype) for side in (-1, 1))
        right = np.where(np.isnan(expected), np.isnan(got), (low <= got) & (got <= high))
    assert right.all(), (got[~right][:5], expected[~right][:5])


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [(mode, "float16") for mode in ["relu", "sigmoid", "elu", "softplus", *MODES]]
    + [(mode, "bfloat16") for mode in ("gelu", "gelu_tanh", "mish")],
)
def test_every_16_bit_value_is_rounded_from_a_far_better_answer(support, mode, dtype):
    x = every_value(dtype)
    on_device, ones = map(support.device.to_device, (x, np.ones_like(x)))
    skip_if_onednns(support, on_device, mode)
    y = support.activate(on_device, mode)
    assert_rounded_from(y.numpy(), exact(apply, mode, x), 1e-35)  # a gate may underflow float32
    dx = support.activate_backward(on_device, y, ones, mode)
    assert_rounded_from(dx.numpy(), exact(slope, mode, x), 2e-6)  # a slope's terms may cancel


@pytest.mark.parametrize("mode", ["gelu", "gelu_tanh"])
def test_float32_keeps_its_digits_in_the_negative_tail(support, mode):
    x = np.linspace(-9, 9, 4096, dtype=np.float32)
    skip_if_onednns(support, dnn.TensorSpec(x.shape, x.dtype), mode)
    y = support.activate(support.device.to_device(x), mode).numpy()
    # Rounding the exponent, which is about x ** 2 in size, costs that many roundoffs.
    assert np.all(abs(y / exact(apply, mode, x) - 1) < 2**-22 * (2 + x**2))


@pytest.mark.parametrize("mode", MODES)
def test_the_slope_is_the_finite_difference(mode):
    x, step = np.linspace(0.11 if mode in ("log", "sqrt") else -8.01, 8, 200), 1e-6
    difference = (exact(apply, mode, x + step) - exact(apply, mode, x - step)) / (2 * step)
    assert_allclose(exact(slope, mode, x), difference, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("mode", MODES)
def test_the_oracle_is_pytorchs_at_kinks_and_infinities(mode):
    torch = pytest.importorskip("torch", reason="PyTorch is an optional oracle: pip install torch")
    name = mode.removesuffix("_tanh").replace("_", "")
    function = getattr(torch.nn.functional, name, None) or getattr(torch, name)
    x = np.array([-np.inf, -1e30, -800, -3, -1, -0.0, 0, 1, 3, 800, 1e30, np.inf])
    leaf = torch.tensor(x, requires_grad=True)
    y = function(leaf, **{"approximate": "tanh"} if mode == "gelu_tanh" else {})
    assert_allclose(exact(apply, mode, x), y.detach(), rtol=1e-12)
    assert_allclose(exact(slope, mode, x), torch.autograd.grad(y.sum(), leaf)[0], rtol=1e-7)


@pytest.mark.parametrize("activation", ["log", "sqrt", dnn.Activation("power", gamma=0.5)])
def test_the_suite_lets_rounding_decide_the_sign_under_a_root(reference, activation):
    """In bfloat16, some of these sums round to 0 from below, where the oracle has NaN."""
    x, w, bias = (spec(*shape, dtype="bfloat16") for shape in [(1, 1, 4096), (8, 1, 1), (8,)])
    conv = dnn.ConvolutionDescriptor()
    problem = reference.problem("fused_convolve", x, w, conv, bias=bias, activation=activation)
    assert "unfused" in check(reference, Case(problem))


def test_batch_norms_gradient_passes_through_a_logarithm(support):
    """The suite leaves this out, since its data would put a NaN in every channel."""
    x, dy = (put(support, randn(3, 4, 5, 5, seed=seed)) for seed in (1, 2))
    norm = dnn.BatchNorm(put(support, 1, (4,)), put(support, 9, (4,)))
    z = support.batch_norm_training(x, norm).y
    apart = support.batch_norm_backward(x, put(support, dy.numpy() / z.numpy()), norm)
    fused = support.batch_norm_backward(x, dy, norm, activation="log")
    for got, expected in zip(fused[:3], apart[:3], strict=True):
        assert_allclose(got.numpy(), expected.numpy(), atol=1e-5)
