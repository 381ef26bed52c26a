"""The bounds of softmax and the norms admit the usual ways of computing them, all in float32."""

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from tests.helpers import spec

LOG2_E = np.float32(np.log2(np.e))


def fast_exp(x):
    power = np.exp2(x * LOG2_E)
    return np.where(power < np.finfo("float32").smallest_normal, 0, power)


def online_softmax(x, problem):
    highest, total = np.finfo("float32").min, 0
    for column in x.T:
        before, highest = highest, np.maximum(highest, column)
        total = total * fast_exp(before - highest) + fast_exp(column - highest)
    shifted = (x.T - highest).T
    return shifted - np.log(total)[:, None] if problem.log else fast_exp(shifted) / total[:, None]


def welford(x):
    mean = squares = 0
    for count, column in enumerate(x.T, 1):
        step = column - mean
        mean = mean + step / count
        squares = squares + step * (column - mean)
    return mean, squares / x.shape[1]


def about_the_first_element(x):
    shifted = x - x[:, :1]
    mean, square = (each.cumsum(1)[:, -1] / x.shape[1] for each in (shifted, shifted**2))
    return x[:, 0] + mean, square - mean**2


def norm_by(statistics):
    def layer_norm(x, problem):
        mean, variance = statistics(x)
        gain = 1 / np.sqrt(variance + problem.epsilon)
        return (x.T * gain - mean * gain).T

    return layer_norm


@pytest.mark.parametrize("length", [2, 40, 3000])
@pytest.mark.parametrize(
    ("operation", "settings", "compute"),
    [
        ("softmax", {}, online_softmax),
        ("softmax", {"log": True}, online_softmax),
        ("layer_norm", {}, norm_by(welford)),
        ("layer_norm", {}, norm_by(about_the_first_element)),
    ],
    ids=["online", "online_log", "welford", "shifted"],
)
def test_a_right_method_passes(operation, settings, compute, length):
    class Serial(dnn.DnnSupport):
        def softmax_runners(self, problem):
            def launch(call):
                with np.errstate(all="ignore"):
                    y = compute(np.asarray(call.x), problem)
                assert y.dtype == "float32"
                np.asarray(call.y)[...] = y

            yield dnn.Runner("serial", launch, handles=problem.features)

        layer_norm_runners = softmax_runners

    support = Serial()
    problem = support.problem(operation, spec(20, length), **settings)
    for data in Data:
        assert "serial" in check(support, Case(problem, data=data))
