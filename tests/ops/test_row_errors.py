"""Softmax, cross-entropy, the norms and reductions name what is wrong with their input."""

import re

import pytest

import dnnbackend as dnn
from tests.helpers import spec

X, HALF = spec(2, 4, 3), spec(2, 4, 3, dtype="float16")
LABELS, PLACES, ROWS = spec(2, 3, dtype="int64"), spec(2, 3), spec(2, 4)


def call(operation, *arguments, **keywords):
    return operation, arguments, keywords


CALLS = {
    "axis 3 is outside x, which is (2, 4, 3)": call("softmax", X, 3),
    "axis -4 is outside y": call("softmax_backward", X, X, -4),
    "axis -1 is outside x, which is ()": call("softmax", spec()),
    "axis must be an integer, not 1.0": call("softmax", X, 1.0),
    "axis must be an integer, not (1,)": call("softmax", X, (1,)),
    "log must be True or False": call("softmax", X, log="no"),
    "x must have type float16 or": call("softmax", LABELS),
    "dy must have shape (2, 4, 3), not (2, 4)": call("softmax_backward", X, ROWS),
    "dy must have type float32, not float16": call("softmax_backward", X, HALF),
    "logits must be (N, C, *spatial)": call("cross_entropy", spec(4), spec(dtype="int32")),
    "logits may be empty only in the batch": call("cross_entropy", spec(2, 0, 3), LABELS),
    "logits must have type float16 or": call("cross_entropy", LABELS, LABELS),
    "labels must be a tensor, not None": call("cross_entropy", X, None),
    "labels must have type int32 or int64, not float32": call("cross_entropy", X, PLACES),
    "labels must have shape (2,), not (2, 3)": call("cross_entropy", ROWS, LABELS),
    "ignore must fit in int64": call("cross_entropy", X, LABELS, ignore=2**63),
    "ignore must be an integer, not None": call("cross_entropy", X, LABELS, ignore=None),
    "smoothing must be at most 1": call("cross_entropy", X, LABELS, smoothing=1.5),
    "smoothing must be at least 0": call("cross_entropy", X, LABELS, smoothing=-0.1),
    "dloss must have shape (2, 3), not ()": call("cross_entropy_backward", X, LABELS, spec()),
    "dloss must have type float32": call("cross_entropy_backward", HALF, LABELS, HALF),
    "axis -4 is outside x": call("layer_norm", X, axis=-4),
    "x (2, 0) has nothing to normalise from axis 1 on": call("layer_norm", spec(2, 0)),
    "scale must have shape (4, 3), not (3,)": call("layer_norm", X, spec(3), axis=1),
    "offset must have shape (3,), not (4,)": call("layer_norm_training", X, None, spec(4)),
    "scale must have type float32, not float16": call("layer_norm", X, spec(3, dtype="float16")),
    "scale must have type float16 or float32": call("layer_norm", HALF, spec(3, dtype="bfloat16")),
    "epsilon must be at least 0": call("layer_norm", X, epsilon=-1),
    "rms must be True or False": call("layer_norm", X, rms=1),
    "dy must have shape (2, 4, 3), not (2, 3)": call("layer_norm_backward", X, PLACES),
    "give both saved_mean and saved_inv_std": call("layer_norm_backward", X, X, saved_mean=ROWS),
    "saved_mean is given, but RMS": call("layer_norm_backward", X, X, saved_mean=ROWS, rms=True),
    "saved_inv_std must have shape (2, 4)": call(
        "layer_norm_backward", X, X, saved_inv_std=PLACES, rms=True
    ),
    "groups 3 must divide the 4 channels of x": call("group_norm", X, 3),
    "groups 8 must divide": call("group_norm_backward", X, X, 8),
    "groups must be at least 1, not 0": call("group_norm_training", X, 0),
    "groups must be an integer, not 2.0": call("group_norm", X, 2.0),
    "x must be (N, C, *spatial)": call("group_norm", spec(4), 2),
    "x may be empty only in the batch": call("group_norm", spec(2, 4, 0), 2),
    "scale must have shape (4,), not (2,)": call("group_norm", X, 2, spec(2)),
    "epsilon must be finite": call("group_norm", X, 2, epsilon=float("nan")),
    "activation cannot be 'swish'": call("group_norm", X, 2, activation="swish"),
    "saved_mean must have shape (2, 2)": call(
        "group_norm_backward", X, X, 2, None, None, ROWS, ROWS
    ),
    "operation cannot be 'prod'": call("reduce", "prod", X),
    "axes (0, 5): axis 5 is outside x": call("reduce", "sum", X, (0, 5)),
    "axes (1, -2) names an axis of x twice": call("reduce", "sum", X, (1, -2)),
    "each entry of axes must be an integer, not True": call("reduce", "sum", X, (True,)),
    "axes must be an integer, not '1'": call("reduce", "sum", X, "1"),
    "axes (1,) of x (2, 0) hold no elements, so they have no max": call(
        "reduce", "max", spec(2, 0), 1
    ),
    "so they have no min": call("reduce", "min", spec(0)),
    "keepdims must be True or False": call("reduce", "sum", X, keepdims=None),
    "y must have shape (2, 1, 3)": call(
        "reduce_backward", "max", X, PLACES, PLACES, 1, keepdims=True
    ),
    "dy must have shape (2, 3), not (2, 4)": call("reduce_backward", "sum", X, PLACES, ROWS, 1),
}


@pytest.mark.parametrize("message", CALLS)
def test_bad_input_is_named(reference, message):
    operation, arguments, keywords = CALLS[message]
    tensors = [
        reference.device.empty(each.shape, each.dtype) if isinstance(each, dnn.TensorSpec) else each
        for each in (*arguments, *keywords.values())
    ]
    keywords = dict(zip(keywords, tensors[len(arguments) :], strict=True))
    with pytest.raises(dnn.InvalidArgumentError, match=re.escape(message)):
        getattr(reference, operation)(*tensors[: len(arguments)], **keywords)


@pytest.mark.parametrize("axes", [True, 1.0, (True,), (1.0,)], ids=repr)
def test_a_planned_call_does_not_let_an_equal_value_of_another_type_through(reference, axes):
    x = reference.device.zeros((2, 3), "float32")
    assert reference.reduce("sum", x, 1).shape == reference.reduce("sum", x, (1,)).shape
    with pytest.raises(dnn.InvalidArgumentError, match="axes must be an integer"):
        reference.reduce("sum", x, axes)
