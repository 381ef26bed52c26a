"""Each way of calling MIOpen, rocBLAS and hip-python. CI runs this with each hip-python."""

import pytest

import dnnbackend as dnn
from tests.helpers import get, put
from tests.rocm.helpers import miopen_problems, output_of, right_runners

pytestmark = pytest.mark.backend("rocm")


def test_each_way_into_the_vendors_libraries_is_right(support):
    for problem, algorithm in miopen_problems(support):
        assert algorithm in right_runners(support, problem), problem


def test_streams_events_and_graphs(support):
    device, x = support.device, put(support, [-1, 2])
    with device.create_stream() as stream:
        start = stream.record(timing=True)
        support.activate(x, "relu", stream=stream)
        assert stream.record(timing=True).seconds_since(start) >= 0
    with device.capture() as graph:
        y = support.activate(x, "relu")
    graph.replay()
    assert get(y).tolist() == [0, 2]


def test_errors_have_their_names(support):
    with pytest.raises(dnn.LibraryError, match="hipErrorInvalid"):
        support.device.call("SetDevice", 99)
    assert support.device.architecture.startswith("gfx")


def test_a_fusion_after_a_plain_batch_norm_in_a_new_process(support):
    """MIOpen 3.5 would read outside a vector. What a process did before can hide that."""
    code = """
import dnnbackend as dnn
from tests.helpers import put, unit_norm
support = dnn.get_backend("rocm", config=dnn.Config())
x, norm = put(support, 1, (2, 3, 5, 3)), unit_norm(support, (3,), epsilon=0)
support.batch_norm_backward(x, x, norm, norm.scale, norm.scale, algorithm="miopen")
print(support.batch_norm_inference(x, norm, activation="relu", algorithm="fusion_na").numpy().sum())
"""
    assert output_of(code) == "90.0\n"
