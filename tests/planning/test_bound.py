"""`support.bind`: a call that a framework repeats by addresses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnbackend as dnn
from dnnbackend.reference import ReferenceSupport
from tests.planning.test_shortcut import Subtracting


def put(support, *arrays):
    return [support.device.to_device(np.asarray(each, np.float32)) for each in arrays]


def repeat(call, tensors):
    call([each.pointer for each in tensors], tensors[0].device.default_stream)


def test_an_address_launch_gets_the_new_operands_in_order():
    support = Subtracting()
    a, b, y = put(support, [5], [2], [0])
    call = support.bind("elementwise", "add", a, b, out=y)
    assert call.operands == (a, b, y)
    assert y.numpy() == 0
    repeat(call, other := put(support, [1], [8], [0]))
    assert other[2].numpy() == -7
    support.failure = dnn.LibraryError("subtract", 1, "")
    with pytest.raises(dnn.LibraryError) as raised:
        repeat(call, other)
    assert raised.value.problem.op.name == "elementwise"


def test_a_lowering_gets_its_scratch_and_values(support):
    conv, shapes = dnn.ConvolutionDescriptor(), [(1, 2, 3, 3), (2, 2, 2, 2), (1, 2, 2, 2)]
    x, w, y = put(support, *map(np.zeros, shapes))
    settings = {"conv_scale": 0.5, "activation": "relu", "algorithm": "unfused"}
    call = support.bind("fused_convolve", x, w, conv, **settings, out=y)
    repeat(call, other := put(support, *map(np.ones, shapes)))
    assert_array_equal(other[2].numpy(), np.full(shapes[2], 4))


def test_inputs_that_are_updated_may_still_not_overlap(reference):
    x, y, *vectors = put(reference, [[1, 2], [3, 6]], np.zeros((2, 2)), *np.ones((6, 2)))
    norm, out = dnn.BatchNorm(*vectors[:4]), (y, *vectors[4:])
    call = reference.bind("batch_norm_training", x, norm, factor=0.5, out=out)
    repeat(call, call.operands)
    assert_allclose(norm.mean.numpy(), [1.5, 2.5])
    with pytest.raises(dnn.InvalidArgumentError, match="mean overlaps offset"):
        repeat(call, [norm.offset if each is norm.mean else each for each in call.operands])


def test_it_knows_when_the_method_would_do_otherwise():
    support = ReferenceSupport()
    x, y = put(support, [1], [0])
    call = support.bind("activate", x, "relu", out=y)
    with support.device.capture():
        assert not call.is_current()
    assert call.is_current()
    support.activate = print
    assert not call.is_current()
    assert support.bind("activate", x, "relu", out=y) is None
    del support.activate
    assert call.is_current()
    support.close()
    assert not call.is_current()


def test_what_addresses_cannot_say_is_not_bound(reference):
    x, y, loss = put(reference, np.zeros((2, 1, 3)), np.zeros((2, 1, 3)), [0])
    assert reference.bind("activate", x, "relu", out=x) is None
    assert reference.bind("ctc_loss", x, [[1]], [1], [2], out=(loss, y)) is None
    assert reference.bind("layer_norm_training", x, out=(y, None, None)) is None
    with pytest.raises(dnn.InvalidArgumentError, match="needs out"):
        reference.bind("activate", x, "relu")
    with pytest.raises(dnn.InvalidArgumentError, match="neither stream"):
        reference.bind("activate", x, "relu", out=y, stream=reference.device.default_stream)
