"""The rules that HIP and rocBLAS set for a handle's streams. The simulator enforces them."""

import numpy
import pytest

import dnnbackend as dnn
from tests.frameworks import framework_capture, replay_framework_graph
from tests.helpers import get, put, randn
from tests.hipsim import control
from tests.rocm.helpers import needs_simulator

pytestmark = [pytest.mark.backend("rocm"), needs_simulator]

CONV, LSTM = dnn.ConvolutionDescriptor(), dnn.RnnDescriptor("lstm", 3, 3)
# Each reaches rocBLAS: through MIOpen's handle, or through our own.
CALLS = {
    "convolve": ([(1, 2, 5, 5), (2, 2, 3, 3)], [CONV], {"algorithm": "gemm_91"}),
    "rnn_forward": ([(2, 2, 3), (LSTM.parameter_count,)], [LSTM], {}),
    "matmul": ([(3, 4), (4, 5)], [], {}),
}


@pytest.fixture(params=CALLS)
def call(support, request, capfd):
    """Runs the operation on a stream, with operands of its own, and gives its first result."""
    shapes, settings, options = CALLS[request.param]

    def call(stream, backend=support):
        arrays = [randn(*shape) for shape in shapes]
        operands = [support.device.to_device(each, stream=stream) for each in arrays]
        result = getattr(backend, request.param)(*operands, *settings, stream=stream, **options)
        return result[0] if isinstance(result, tuple) else result

    yield call
    assert (control.clear_fault(), capfd.readouterr().err) == (None, "")


def test_a_handle_leaves_our_stream_before_it_is_closed(support, call):
    with support.device.create_stream() as stream:
        first = get(call(stream))
    assert get(call(None)) == pytest.approx(first, abs=1e-5)


def test_a_handle_leaves_a_borrowed_stream_at_once(support, call):
    device = support.device
    raw = device.raw_stream_create()
    with device.wrap_stream(raw) as stream:
        first = get(call(stream))
    device.raw_stream_destroy(raw)
    assert get(call(None)) == pytest.approx(first, abs=1e-5)


def test_a_handle_leaves_find_modes_private_stream(support, call, tmp_path):
    finding = support.with_config(algorithm_mode="find", tuning_dir=tmp_path)
    x = put(finding, 1, (1, 2, 6, 5))
    assert get(finding.convolve(x, x, CONV)).item() == 60
    assert numpy.isfinite(get(call(None, finding))).all()


@pytest.mark.parametrize("order", [1, -1])
def test_streams_take_turns_at_rocblass_workspace(support, call, order):
    with support.device.create_stream() as first, support.device.create_stream() as second:
        results = [call(stream) for stream in (None, first, second, first, None)]
        values = [get(each) for each in results[::order]]
    assert all(each == pytest.approx(values[0], abs=1e-5) for each in values)


@pytest.mark.parametrize("batch", [2, 256])
def test_an_lstm_that_forks_to_miopens_streams_trains_in_a_graph(support, batch):
    rnn = dnn.RnnDescriptor("lstm", 3, 3, num_layers=2)
    x, params = put(support, randn(33, batch, 3)), put(support, randn(rnn.parameter_count) / 2)
    dy = put(support, randn(33, batch, 3, seed=1))

    def step():
        forward = support.rnn_forward(x, params, rnn, training=True)
        return forward.y, support.rnn_backward(x, params, rnn, forward, dy).dparams

    expected = [get(each) for each in step()]
    with support.device.capture() as graph:
        results = step()
    streams = control.counters().live_streams
    with support.device.capture():
        step()
    assert control.counters().live_streams <= streams
    graph.replay()
    for result, wanted in zip(results, expected, strict=True):
        assert get(result) == pytest.approx(wanted, rel=1e-3, abs=1e-3)


def test_such_an_lstm_meets_a_new_stream_in_a_frameworks_capture(support):
    rnn, device, graphs = dnn.RnnDescriptor("lstm", 3, 3, num_layers=2), support.device, []
    x, params = put(support, randn(33, 2, 3)), put(support, randn(rnn.parameter_count) / 2)
    plan = support.plan(support.problem("rnn_forward", x, params, rnn))
    outputs, scratch = [*map(device.empty, plan.problem.outputs)], device.empty(plan.scratch_spec)
    with device.create_stream() as theirs, device.wrap_stream(theirs.handle) as stream:
        with framework_capture(device, theirs.handle, graphs):
            plan(x, params, *outputs, stream=stream, scratch=scratch)
        replay_framework_graph(device, *graphs, theirs.handle)
        assert get(outputs[0]) == pytest.approx(get(plan(x, params).y), abs=1e-5)
