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


def adaptive_passes(support, x, mode, size):
    forward = support.problem("adaptive_pool_training", x, mode, size)
    y, reserve = forward.y, forward.indices
    return forward, support.problem("adaptive_pool_backward", x, y, y, mode, size, reserve=reserve)


@pytest.mark.parametrize("data", [Data.INTEGERS, Data.NON_FINITE])
@pytest.mark.parametrize(("old", "new"), [(13, 6), (12, 8), (3, 7), (1, 3), (10, 7), (4, 4)])
def test_adaptive_maxima_from_every_pattern_of_windows(plugin, old, new, data):
    for problem in adaptive_passes(plugin, spec(2, 2, 5, old), "max", (3, new)):
        assert "as_pooling" in check(plugin, Case(problem, data=data))


@pytest.mark.parametrize("mode", ["average", "max"])
def test_the_patterns_of_the_axes_add_rather_than_multiply(plugin, mode):
    for problem in adaptive_passes(plugin, spec(1, 3, 100, 100), mode, 37):
        assert "as_pooling" in check(plugin, Case(problem, data=Data.INTEGERS))
        assert len(plugin.plan(problem).steps) < 10 * 37


def test_a_photograph_is_resized_by_an_awkward_ratio(plugin):
    assert steps(plugin, "resize", spec(1, 3, 1080, 1920), (799, 1333), "linear") < 5000


def test_the_steps_follow_the_ratio_and_not_the_size(plugin):
    small, large = (steps(plugin, "resize", spec(1, 1, 2 * n), 3 * n, "linear") for n in (4, 4000))
    assert small == large
    assert steps(plugin, "resize", spec(2, 8, 20, 20), 60) == 1
    assert steps(plugin, "adaptive_pool", spec(2, 8, 13, 13), "average", 6) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ("resize", spec(1, 1, 20000), 20001, "linear"),
        ("resize", spec(1, 1, 2**29), 3 * 2**28, "linear"),
        ("adaptive_pool", spec(1, 1, 50000), "max", 20001),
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
