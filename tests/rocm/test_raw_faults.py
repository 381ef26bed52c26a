"""Shows a fault through MIOpen's C interface, and then our answer to the same question."""

import ctypes

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.ops.ctc import CtcTargets
from dnnbackend.planning.runner import Call
from dnnbackend.rocm import api
from dnnbackend.rocm.api import ONE, ZERO
from dnnbackend.rocm.ctc import Ctc
from dnnbackend.rocm.pooling import describe_pooling
from dnnbackend.rocm.tensors import describe
from tests.rocm.helpers import TESTED_VERSION, output_of, right_runners, spec

pytestmark = pytest.mark.backend("rocm")

POWER = 6  # miopenActivationPOWER, which the backend never uses


@pytest.fixture
def handle(support):
    if support.version != TESTED_VERSION:
        pytest.skip(f"these are the faults of {TESTED_VERSION}")
    with support.handle.on(support.device.default_stream):
        pass  # leaves the handle on that stream
    return support.handle


def put(support, values, dtype="float32", **placement):
    return support.device.to_device(numpy.asarray(values, "float32"), dtype=dtype, **placement)


def operand(handle, tensor, layout=dnn.Layout.CHANNELS_FIRST):
    return describe(handle, tensor.shape, tensor.dtype, layout), tensor.pointer


def overruns_in_channels_last_pooling():
    support = dnn.get_backend("rocm", config=dnn.Config())
    handle = support.handle
    last, pooling = dnn.Layout.CHANNELS_LAST, dnn.PoolingDescriptor("average", 2)
    x = put(support, numpy.ones((2, 8, 16, 16)), layout=last)
    problem = support.problem("pool", x, pooling)
    descriptor, y = describe_pooling(handle, problem.pooling), support.device.empty(problem.y)
    source, result, asked = operand(handle, x, last), operand(handle, y, last), ctypes.c_size_t()
    query = handle.miopen.dll.miopenPoolingGetWorkSpaceSizeV2
    assert query(descriptor, result[0], ctypes.byref(asked)) == 0
    room = support.device.to_device(numpy.full(4 * x.nbytes, 7, "uint8"))
    handle.miopen.miopenPoolingForward(
        handle, descriptor, ONE, *source, ZERO, *result, False, room.pointer, asked.value
    )
    support.device.synchronize()
    return (room.numpy()[asked.value :] != 7).any()


def test_channels_last_pooling_overruns_the_workspace_that_it_asks_for(support, handle):
    # Its transpose has 16 threads a block for each compute unit, and is compiled for 256 at most.
    code = f"import {__name__} as here; print(here.overruns_in_channels_last_pooling())"
    assert output_of(code, MIOPEN_DEVICE_CU=4) == "True\n"

    x = spec(2, 8, 16, 16, layout="channels_last")
    problem = support.problem("pool", x, dnn.PoolingDescriptor("average", 2))
    assert support.plan(problem).algorithm in right_runners(support, problem)


def test_the_gradient_of_power_ignores_dy(support, handle):
    x, y, dy, dx = (put(support, [[[[value]]]]) for value in (3, 9, 10, 0))
    descriptor = handle.create("ActivationDescriptor")
    handle.miopen.miopenSetActivationDescriptor(descriptor, POWER, 0, 1, 2)
    inputs = [part for tensor in (y, dy, x) for part in operand(handle, tensor)]
    handle.miopen.miopenActivationBackward(
        handle, descriptor, ONE, *inputs, ZERO, *operand(handle, dx)
    )
    assert dx.numpy().item() == pytest.approx(6)

    ours = support.activate_backward(x, y, dy, dnn.Activation("power", gamma=2))
    assert ours.numpy().item() == pytest.approx(60)


def test_bfloat16_batch_norm_truncates_its_results(support, handle):
    """The last result is 1.34164, between the bfloat16 numbers 1.3359375 and 1.34375."""
    x, y = (put(support, numpy.arange(1, 5).reshape(4, 1, 1, 1), "bfloat16") for _ in "xy")
    scale, offset, mean, inv_std = (put(support, [[[[value]]]]) for value in (1, 0, 0, 0))
    handle.miopen.miopenBatchNormalizationForwardTraining(
        *(handle, api.BatchNormMode.SPATIAL, ONE, ZERO, *operand(handle, x), *operand(handle, y)),
        *(*operand(handle, scale), offset.pointer, 0.1, None, None),
        *(1e-5, mean.pointer, inv_std.pointer),
    )
    assert (mean.numpy().item(), y.numpy()[-1].item()) == (2.5, 1.3359375)

    ours = support.batch_norm_training(x, dnn.BatchNorm(scale.reshape((1,)), offset.reshape((1,))))
    assert ours.y.numpy()[-1].item() == 1.34375


def ctc_call(support, labels, label_lengths, input_lengths):
    """MIOpen's results for uniform logits, over a gradient of sevens."""
    logits = put(support, numpy.zeros((3, 2, 3)))
    ctc = Ctc(support.handle, support.problem("ctc_loss", logits))
    call = Call(
        logits=logits,
        loss=put(support, [7, 7]),
        gradient=put(support, numpy.full(logits.shape, 7)),
        scratch=support.device.empty(dnn.TensorSpec([ctc.scratch_bytes(3)], "uint8")),
        stream=support.device.default_stream,
    )
    ctc.enqueue(call, CtcTargets(*map(numpy.array, (labels, label_lengths, input_lengths))))
    return call


def our_ctc(support, *targets):
    results = support.ctc_loss(put(support, numpy.zeros((3, 2, 3))), *targets, algorithm="miopen")
    return [tensor.numpy() for tensor in results]


def test_ctc_leaves_the_gradient_past_a_samples_end_unwritten(support, handle):
    targets = [1, 1], [1, 1], [3, 2]
    raw = ctc_call(support, *targets).gradient.numpy()
    assert raw[2, 1].tolist() == [7, 7, 7]

    _, gradient = our_ctc(support, *targets)
    assert gradient[2, 1].tolist() == [0, 0, 0]
    assert gradient[0, 0] == pytest.approx([-1 / 6, -1 / 6, 1 / 3], abs=1e-6)


def test_one_infeasible_sample_fails_the_ctc_batch(support, handle):
    targets = [1, 2, 2], [1, 2], [3, 2]
    with pytest.raises(dnn.LibraryError, match="miopenCTCLoss"):
        ctc_call(support, *targets)

    loss, gradient = our_ctc(support, *targets)
    assert loss == pytest.approx([1.50408, numpy.inf], abs=1e-5)
    assert not gradient[:, 1].any()
