"""cuDNN's RNN algorithms at the sizes that reach their fast kernels, and their faults."""

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.cuda.enums import MathType
from dnnbackend.cuda.rnn import network
from dnnbackend.cuda.rnn.persistent import Persistent
from dnnbackend.gpu.rnn import rnn_runner
from dnnbackend.ops.rnn import rnn_backward, rnn_forward

pytestmark = pytest.mark.backend("cuda")

STEPS, BATCH = 6, 8
LENGTHS = {"whole": None, "ragged": [2, 6, 0, 5, 1, 6, 3, 3], "short": [4] * BATCH}
ALGORITHMS = {
    "float16": {"persistent", "standard"},
    "bfloat16": {"standard"},
    "float32": {"standard", "standard_tf32"},
    "float64": {"standard"},
}
ONE_BLOCK = {"float16": {"persistent_small"}, "float32": {"persistent_small_tf32"}}


def passes(rnn, dtype, batch=BATCH):
    """Inference, training and backward."""
    x = dnn.TensorSpec((STEPS, batch, rnn.input_size), dtype)
    params = dnn.TensorSpec((rnn.parameter_count,), dtype)
    plain = rnn_forward(x, params, None, None, rnn, False)
    given = x, params, plain.h, plain.c
    backward = rnn_backward(*given, plain.y, plain.y, plain.h, plain.c, rnn, None)
    return plain, rnn_forward(*given, rnn, True), backward


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("dtype", ALGORITHMS)
@pytest.mark.parametrize("cell", ["lstm", "gru", "relu"])
def test_every_algorithm_takes_any_lengths(support, cell, dtype, lengths):
    rnn = dnn.RnnDescriptor(cell, 32, 64, num_layers=2, bidirectional=True)
    data = Data.INTEGERS if cell == "relu" else Data.NORMAL  # which puts many a ReLU at 0
    for problem in passes(rnn, dtype):
        case = Case(problem, {"lengths": LENGTHS[lengths]}, data)
        wanted = ALGORITHMS[dtype]
        if cell != "relu" or problem.kind == "inference":
            wanted = wanted | ONE_BLOCK.get(dtype, set())
        assert check(support.with_config(allow_tf32=True), case).keys() >= wanted


def test_tf32_must_be_allowed(support):
    problem, *_ = passes(dnn.RnnDescriptor("lstm", 64, 64), "float32")
    assert list(check(support, Case(problem))) == ["standard"]


def test_a_network_too_large_for_the_chip_gets_the_standard_algorithm(support):
    for problem in passes(dnn.RnnDescriptor("lstm", 8, 4096), "float16")[:2]:
        assert support.plan(problem).algorithm == "standard"


@pytest.mark.parametrize(
    ("cell", "hidden", "batch", "first"),
    [
        ("lstm", 96, 20, "persistent_small"),
        ("lstm", 512, 32, "persistent"),
        ("lstm", 500, 2, "persistent"),
        ("lstm", 500, 32, "standard"),
        ("lstm", 512, 20, "standard"),
        ("gru", 1024, 128, "standard"),
        ("gru", 1536, 8, "standard"),
    ],
)
def test_the_persistent_algorithms_are_first_only_where_fast(support, cell, hidden, batch, first):
    for problem in passes(dnn.RnnDescriptor(cell, 8, hidden), "float16", batch)[:2]:
        assert support.runners(problem)[0].name == first


def test_cudnns_relu_passes_the_gradient_at_zero(support, monkeypatch):
    rnn = dnn.RnnDescriptor("relu", 1, 1, bias=False)
    x, params, dy = (
        support.device.to_device(numpy.float32(each)) for each in ([[[0]]], [1, 1], [[[1]]])
    )

    def slope():
        with type(support)() as own:
            forward = own.rnn_forward(x, params, rnn, training=True)
            return own.rnn_backward(x, params, rnn, forward, dy).dx.numpy().item()

    assert slope() == 0
    monkeypatch.setattr(network, "close_at_zero", lambda *arguments: None)
    assert slope() == 1


def test_the_persistent_tanh_is_too_coarse_for_float32(support, handle):
    class Offering(type(support)):
        def rnn_runners(self, problem):
            def build(rnn):
                return Persistent(handle, problem, MathType.FMA, rnn)

            yield rnn_runner(self.device, problem, "persistent", build, ())

    problem, *_ = passes(dnn.RnnDescriptor("tanh", 32, 128), "float32")
    with Offering() as offering, pytest.raises(AssertionError, match="elements are wrong"):
        check(offering, Case(problem))
