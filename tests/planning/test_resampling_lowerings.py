"""Plug-ins from the release get resizing, adaptive pooling and transposed convolution."""

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.anchors import anchors
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.conformance.deviations import algorithms
from tests.compatibility.test_plugins import assert_nothing_new
from tests.helpers import spec
from tests.planning.test_decomposed import Released

FAMILIES = "resize", "adaptive_pool", "convolve_transposed"
OPERATIONS = [name for name in dnn.DnnSupport.OPERATIONS if name.startswith(FAMILIES)]


class WithWindows(Released):
    convolution_runners = pooling_runners = bias_gradient_runners = Released.elementwise_runners


@pytest.fixture
def plugin():
    return WithWindows()


def steps(support, *arguments, **keywords):
    return len(algorithms(support.plan(support.problem(*arguments, **keywords)), leaves_only=True))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_released_plugin_is_right_and_is_handed_nothing_new(plugin, operation):
    for case in anchors(operation, np.dtype("float16")):
        assert check(plugin, case) or "gelu" in case.problem.features
    assert_nothing_new(plugin.handed)


@pytest.mark.parametrize(("old", "new"), [(13, 6), (12, 8), (3, 7), (1, 3), (10, 7)])
def test_adaptive_maxima_from_every_pattern_of_windows(plugin, old, new):
    x, size = spec(2, 2, 5, old), (3, new)
    forward = plugin.problem("adaptive_pool_training", x, "max", size)
    y, reserve = forward.outputs
    backward = plugin.problem("adaptive_pool_backward", x, y, y, "max", size, reserve=reserve)
    for problem in forward, backward:
        assert "as_pooling" in check(plugin, Case(problem, data=Data.INTEGERS))


def test_the_steps_follow_the_ratio_and_not_the_size(plugin):
    small, large = (steps(plugin, "resize", spec(1, 1, 2 * n), 3 * n, "linear") for n in (4, 4000))
    assert small == large
    assert steps(plugin, "resize", spec(2, 8, 20, 20), 60) == 1
    assert steps(plugin, "adaptive_pool", spec(2, 8, 13, 13), "average", 6) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ("resize", spec(1, 1, 5000), 5001, "linear"),
        ("resize", spec(1, 1, 2**29), 3 * 2**28, "linear"),
        ("adaptive_pool", spec(1, 1, 100, 100), "max", 37),
    ],
)
def test_too_many_steps_are_refused(plugin, arguments):
    with pytest.raises(dnn.UnsupportedError):
        plugin.plan(plugin.problem(*arguments))


def test_a_huge_batch_is_sliced_with_its_temporaries():
    support, conv = dnn.get_backend("reference"), dnn.ConvolutionDescriptor()
    x, w = spec(2**11, 1, 2**10, 2**10), spec(1, 1, 1, 1)
    problem = support.problem("convolve_transposed_training", x, w, conv, activation="relu")
    first, *_ = support.plan(problem, algorithm="batch_slices").steps
    assert first.problem.plain.y.shape == first.problem.x.shape != x.shape
