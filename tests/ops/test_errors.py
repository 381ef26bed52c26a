"""Bad input is refused before any device work, by an error that names the argument."""

import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnbackend as dnn
from dnnbackend import ConvolutionDescriptor as Conv
from dnnbackend import PoolingDescriptor as Pool
from tests.helpers import get, put, unit_norm

LSTM = dnn.RnnDescriptor("lstm", 2, 3)
DROPPING = dnn.RnnDescriptor("gru", 2, 3, 2, dropout=0.5)


class Operands:
    def __init__(self, support):
        self.support = support
        self.x, self.w, self.y = self(2, 4, 5, 5), self(6, 4, 3, 3), self(2, 6, 3, 3)
        self.norm, self.logits = unit_norm(support, (4,)), self(4, 2, 3)
        self.sequence = self(4, 2, 2), self(LSTM.parameter_count), LSTM

    def __call__(self, *shape, dtype="float32"):
        return put(self.support, 1, shape, dtype)


CALLS = {
    r"x \(2, 4, 5, 5\) has 4 channels, but w": lambda s, t: s.convolve(t.x, t(6, 3, 3, 3), Conv()),
    "w must have type float32, not float16": lambda s, t: s.convolve(
        t.x, t(6, 4, 3, 3, dtype="f2"), Conv()
    ),
    "x must have type .* not int32": lambda s, t: s.convolve(
        t(2, 4, 5, 5, dtype="i4"), t.w, Conv()
    ),
    "x must be a tensor, not None": lambda s, t: s.convolve(None, t.w, Conv()),
    "w must be a Tensor .* not list": lambda s, t: s.convolve(t.x, [1.0], Conv()),
    "x must be .* 1 to 3 spatial axes": lambda s, t: s.convolve(t(2, 4), t(6, 4), Conv()),
    "x may be empty only in the batch": lambda s, t: s.convolve(t(2, 4, 0, 5), t.w, Conv()),
    "conv must be of type ConvolutionDescriptor": lambda s, t: s.convolve(t.x, t.w, {"stride": 2}),
    r"w covers \(7, 7\)": lambda s, t: s.convolve(t.x, t.w, Conv(dilation=3)),
    "stride .* each of 2 spatial axes": lambda s, t: s.convolve(t.x, t.w, Conv(stride=(1, 1, 1))),
    "w has 6 filters.*groups=4": lambda s, t: s.convolve(t.x, t(6, 1, 3, 3), Conv(groups=4)),
    r"out \(y\) must have shape \(2, 6, 3, 3\)": lambda s, t: s.convolve(t.x, t.w, Conv(), out=t.x),
    r"out \(y\) overlaps x": lambda s, t: s.convolve(t.x, t(4, 4, 1, 1), Conv(), out=t.x),
    r"out \(y\) overlaps x; it may be that very": lambda s, t: s.activate(
        t.x, "relu", out=t.x[::-1]
    ),
    r"out \(y\) overlaps itself": lambda s, t: s.activate(
        t.x, "relu", out=t(5).broadcast_to(t.x.shape)
    ),
    "out must hold a tensor or None for each of: y": lambda s, t: s.activate(
        t.x, "relu", out=(t.x, t.x)
    ),
    "algorithm 'fastest' is not offered": lambda s, t: s.convolve(
        t.x, t.w, Conv(), algorithm="fastest"
    ),
    "stream must be of type Stream": lambda s, t: s.activate(t.x, "relu", stream=0),
    "scratch must be an Allocator": lambda s, t: s.activate(t.x, "relu", scratch=1024),
    "scratch overlaps x": lambda s, t: s.activate(t.x, "relu", scratch=t.x),
    "dy, for x_shape": lambda s, t: s.convolve_backward_data(t.y, t.w, Conv(), (2, 4, 9, 9)),
    "x_shape must be a sequence": lambda s, t: s.convolve_backward_data(t.y, t.w, Conv(), 5),
    "accumulate needs out": lambda s, t: s.convolve_backward_bias(t.y, accumulate=True),
    r"bias must have shape \(6,\)": lambda s, t: s.fused_convolve(t.x, t.w, Conv(), bias=t(4)),
    "side_input must have shape": lambda s, t: s.fused_convolve(t.x, t.w, Conv(), side_input=t.x),
    "no side_input to scale": lambda s, t: s.fused_convolve(t.x, t.w, Conv(), side_scale=2),
    "conv_scale must be finite": lambda s, t: s.fused_convolve(t.x, t.w, Conv(), conv_scale=np.nan),
    "scale must have shape": lambda s, t: s.batch_norm_inference(t.y, t.norm),
    "mean must be a tensor": lambda s, t: s.batch_norm_inference(t.x, dnn.BatchNorm(t(4), t(4))),
    "variance must be a tensor": lambda s, t: s.batch_norm_training(
        t.x, dnn.BatchNorm(t(4), t(4), t(4))
    ),
    "mean overlaps variance": lambda s, t: s.batch_norm_training(
        t.x, dnn.BatchNorm(t(4), t(4), *[t(4)] * 2)
    ),
    "factor must be at most 1": lambda s, t: s.batch_norm_training(t.x, t.norm, factor=9),
    "saved_inv_std must be a tensor": lambda s, t: s.batch_norm_backward(t.x, t.x, t.norm, t(4)),
    "leave out the saved": lambda s, t: s.batch_norm_backward(
        t.x, t.x, t.norm, t(4), t(4), frozen=True
    ),
    "padding .* smaller than the window": lambda s, t: s.pool(t.x, Pool("max", 2, padding=2)),
    "window .* is larger than x": lambda s, t: s.pool(t.x, Pool("max", 6)),
    "y must have shape": lambda s, t: s.pool_backward(t.x, t.y, t.y, Pool("max", 2)),
    "reserve, from pool_training": lambda s, t: s.pool_backward(
        t.x, t.x, t.x, Pool("max", 1), reserve=t.x
    ),
    "x, for within_channel": lambda s, t: s.lrn(
        t.logits, dnn.LrnDescriptor(3, mode="within_channel")
    ),
    "activation cannot be 'relo'; did you mean 'relu'": lambda s, t: s.activate(t.x, "relo"),
    "do not broadcast": lambda s, t: s.elementwise("add", t.x, t.y),
    r"a must be \(..., M, K\)": lambda s, t: s.matmul(t.x, t.y),
    r"tensors\[1\] must have shape": lambda s, t: s.concatenate([t.x, t.y]),
    "axis 4 is outside": lambda s, t: s.concatenate([t.x], 4),
    "trim .* leaves nothing": lambda s, t: s.slice(t.x, 3),
    "padding must be at least 0": lambda s, t: s.pad(t.x, -1),
    "dtype must be one of": lambda s, t: s.transform(t.x, dtype="complex64"),
    "depthwise must be": lambda s, t: s.separable_convolve(t.x, t.w, t.w, Conv()),
    "w must have type int8 or int16": lambda s, t: s.convolve_quantized(t.x, t.w, t(6), Conv()),
    "scale must be positive": lambda s, t: s.copy_to_host_quantized(t.x, "int8", 0),
    "params must have shape": lambda s, t: s.rnn_forward(t.sequence[0], t(3), LSTM),
    "h0 must have shape": lambda s, t: s.rnn_forward(*t.sequence, h0=t(2, 3)),
    r"lengths\[1\] is 5": lambda s, t: s.rnn_forward(*t.sequence, lengths=[1, 5]),
    "lengths must be host integers": lambda s, t: s.rnn_forward(*t.sequence, lengths=[1.5, 2]),
    "needs dropout_state": lambda s, t: s.rnn_forward(
        t.sequence[0], t(DROPPING.parameter_count), DROPPING, training=True
    ),
    "forward must be a result": lambda s, t: s.rnn_backward(*t.sequence, t.y, t.y),
    "blank is 3": lambda s, t: s.ctc_loss(t.logits, [1, 1], [1, 1], [4, 4], blank=3),
    "label_lengths add up to 2": lambda s, t: s.ctc_loss(t.logits, [1, 1, 1], [1, 1], [4, 4]),
    r"input_lengths must have shape \(2,\)": lambda s, t: s.ctc_loss(t.logits, [1, 1], [1, 1], [4]),
}


@pytest.mark.parametrize("message", CALLS)
def test_a_bad_call(support, message):
    operands = Operands(support)
    with pytest.raises(dnn.InvalidArgumentError, match=message):
        CALLS[message](support, operands)
    assert_array_equal(get(operands.x), 1)
    assert_array_equal(get(operands.norm.variance), 1)


@pytest.mark.parametrize(
    ("message", "build"),
    [
        ("stride must be at least 1", lambda: Conv(stride=0)),
        (r"stride must be at most 2\*\*40", lambda: Pool("max", 2, 2**63)),
        ("arrays must have the keys", lambda: LSTM.pack({"w_ih": np.ones((12, 2))})),
        ("groups must be an integer", lambda: Conv(groups=2.0)),
        ("padding must be numbers, 'same' or 'valid'", lambda: Conv(padding="full")),
        (r"padding takes an int or \(before, after\)", lambda: Conv(padding=[(1, 2, 3)])),
        ("flip_filter must be True or False", lambda: Conv(flip_filter="no")),
        ("mode cannot be 'avg'", lambda: Pool("avg", 2)),
        ("relu takes no alpha", lambda: dnn.Activation("relu", alpha=6)),
        ("epsilon must be at least 0", lambda: dnn.BatchNorm(None, None, epsilon=-1)),
        ("skip_input needs input_size", lambda: dnn.RnnDescriptor("gru", 2, 3, skip_input=True)),
        (
            "projection_size needs the lstm",
            lambda: dnn.RnnDescriptor("gru", 2, 3, projection_size=1),
        ),
        ("w_hh of layer 0", lambda: LSTM.pack([np.ones((12, 2))] * 4)),
        ("strides .* do not match", lambda: dnn.TensorSpec((2, 3), "float32", (1,))),
        ("did you mean 'padding'", lambda: dnn.Runner("mine", print, handles={"pading"})),
        ("needs one of launch and prepare", lambda: dnn.Runner("mine")),
    ],
)
def test_a_bad_descriptor(message, build):
    with pytest.raises(ValueError, match=message) as caught:
        build()
    assert isinstance(caught.value, dnn.InvalidArgumentError)


@pytest.mark.backend("rocm", "cuda")
def test_an_operand_on_another_device(support, reference):
    here, there = put(support, 1, (1, 1, 1)), put(reference, 1, (1, 1, 1))
    for backend, x, w in (
        (support, here, there),
        (reference, there, here),
        (support, here, there.numpy()),
    ):
        with pytest.raises(dnn.InvalidArgumentError, match=r"^w .*to_device"):
            backend.convolve(x, w, Conv())
    with pytest.raises(dnn.InvalidArgumentError, match="stream belongs to host"):
        support.activate(here, "relu", stream=reference.device.default_stream)


def test_a_read_only_output(reference):
    with pytest.raises(dnn.InvalidArgumentError, match=r"out \(y\) is read-only"):
        reference.activate(np.ones(2), "relu", out=np.frombuffer(bytes(16)))


def test_an_rnn_backward_pass_takes_the_forwards_arguments(support):
    t = Operands(support)
    forward = support.rnn_forward(*t.sequence, h0=t(1, 2, 3), training=True)
    with pytest.raises(dnn.InvalidArgumentError, match="h0 must be given"):
        support.rnn_backward(*t.sequence, forward, forward.y)


def test_a_result_too_large_for_the_device(support):
    huge = put(support, 1, (1,)).broadcast_to((2**25, 2**25))
    with pytest.raises(dnn.OutOfMemoryError) as caught:
        support.activate(huge, "relu")
    assert caught.value.nbytes == 4 * 2**50


@pytest.mark.parametrize(
    "method", [*dnn.DnnSupport.OPERATIONS, "copy_to_host_quantized", "copy_to_device_quantized"]
)
def test_an_unknown_keyword_is_named_with_its_method(reference, method):
    x, function = np.ones((2, 1, 2), np.float32), getattr(reference, method)
    rnn = dnn.RnnDescriptor("relu", 2, 1)
    forward = reference.rnn_forward(x, np.ones(5, np.float32), rnn, training=True)
    valid = {
        "norm": dnn.BatchNorm(x, x),
        "forward": forward,
        "tensors": [x],
        "padding": 0,
        "trim": 0,
        "size": 1,
        "x_shape": x.shape,
    }
    parameters = inspect.signature(function).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    with pytest.raises(
        TypeError, match=rf"^{method}\(\) got an unexpected keyword argument 'algo'"
    ):
        function(*[valid.get(name, x) for name in required], algo="direct")


@pytest.mark.parametrize("error", [dnn.OutOfMemoryError(5), dnn.LibraryError("f", 7, "why")])
def test_errors_cross_process_boundaries(error):
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_cached_plan_does_not_excuse_a_wrong_type(support):
    x = put(support, 1, (1, 1, 2))
    assert support.concatenate([x, x], 1).shape == (1, 2, 2)
    with pytest.raises(dnn.InvalidArgumentError, match="axis must be an integer"):
        support.concatenate([x, x], 1.0)


def test_a_reserve_from_another_pooling_is_refused(support):
    x, pooling = put(support, 1, (1, 2, 6, 6)), Pool("max", 2)
    y, reserve = support.pool_training(x, pooling)
    assert get(support.pool_backward(x, y, y, Pool("max", (2, 2), 2), reserve=reserve)).sum() == 18
    other = support.pool_training(put(support, 1, (1, 2, 9, 9)), Pool("max", 3)).reserve
    with pytest.raises(dnn.InvalidArgumentError, match="reserve is from another forward pass"):
        support.pool_backward(x, y, y, pooling, reserve=other)


@pytest.mark.parametrize("far", [10**6, 2**32])
def test_a_padded_copy_too_large_for_the_host(reference, far):
    x, w, conv = np.ones((1, 2, 4, 4)), np.ones((1, 2, 1, 1)), Conv(padding=far, stride=far)
    with pytest.raises(dnn.OutOfMemoryError):
        reference.convolve(x, w, conv, algorithm="direct")
    assert get(reference.convolve(x, w, conv)).tolist() == [[[[0, 0, 0], [0, 2, 0], [0, 0, 0]]]]
    assert get(reference.pool(x, Pool("max", 5, far, ceil_mode=True))).tolist() == [[[[1]], [[1]]]]
