"""cuDNN's batch-norm training and backward, on problems that the drawn ones seldom are."""

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check
from dnnbackend.ops.batch_norm import batch_norm_backward, batch_norm_training

pytestmark = pytest.mark.backend("cuda")

FIRST, LAST = dnn.Layout.CHANNELS_FIRST, dnn.Layout.CHANNELS_LAST


def passes(shape, dtype, layout, each=None, side=False, activation=None):
    """Training, then backward with saved statistics and without."""
    x, p = (
        dnn.TensorSpec.packed(shape, dtype, layout),
        dnn.TensorSpec(each or shape[1:2], "float32"),
    )
    rest = x if side else None, 1e-8, activation
    backward = [
        batch_norm_backward(x, x, p, p, None, None, s, s, x, *rest, False) for s in (p, None)
    ]
    return batch_norm_training(x, p, p, p, p, *rest), *backward


PROBLEMS = {
    "channels_first": (passes((8, 16, 13, 13), "float32", FIRST), [True, True, True]),
    "channels_last": (passes((8, 6, 13, 13), "bfloat16", LAST), [True, True, True]),
    "big_batch": (passes((70_000, 2, 1, 2), "float32", FIRST), [True, True, True]),
    "per_activation": (passes((70_000, 1, 2, 2), "float32", FIRST, (1, 2, 2)), [True, True, True]),
    "one_value": (passes((1, 4, 1, 1), "float32", FIRST), [False, False, False]),
    "relu": (passes((8, 16, 7, 7), "float16", LAST, activation="relu"), [True, True, False]),
    "add_relu": (passes((8, 16, 7, 7), "float16", LAST, None, True, "relu"), [True, False, False]),
    "odd_relu": (passes((8, 6, 7, 7), "float16", LAST, activation="relu"), [False, False, False]),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_cudnn_runs_the_passes_that_it_gets_right(support, name):
    problems, by_cudnn = PROBLEMS[name]
    assert ["cudnn" in check(support, Case(problem)) for problem in problems] == by_cudnn


@pytest.mark.parametrize(("layout", "each"), [(FIRST, (8,)), (LAST, (8,)), (FIRST, (8, 9, 9))])
def test_the_variance_survives_a_large_mean(support, reference, layout, each):
    noise = numpy.random.default_rng(0).normal(size=(32, 8, 9, 9)).astype("float32")
    operands = noise + 10_000, noise, numpy.ones(each, "float32")

    def results(backend, algorithm):
        x, dy = (backend.device.to_device(array, layout=layout) for array in operands[:2])
        norm = dnn.BatchNorm(*[backend.device.to_device(operands[2])] * 2)
        inv_std = backend.batch_norm_training(x, norm, algorithm=algorithm).saved_inv_std
        dscale = backend.batch_norm_backward(x, dy, norm, algorithm=algorithm).dscale
        return inv_std.numpy(), dscale.numpy()

    for got, want in zip(results(support, "cudnn"), results(reference, None), strict=True):
        numpy.testing.assert_allclose(got, want, rtol=2e-3)
