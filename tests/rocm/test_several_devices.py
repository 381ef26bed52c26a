"""Memory, streams, handles, graphs and threads stay with their own device."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import judge
from tests.helpers import put, randn
from tests.hipsim import control
from tests.rocm.helpers import (
    miopen_problems,
    needs_simulator,
    output_of,
    right_runners,
    spec,
)

pytestmark = [pytest.mark.backend("rocm"), needs_simulator]

X, W, CONV = spec(2, 4, 6, 6), spec(4, 4, 3, 3), dnn.ConvolutionDescriptor(padding=1)
MAX, LSTM = dnn.PoolingDescriptor("max", 2), dnn.RnnDescriptor("lstm", 4, 3)


def open_on(device, allocator=None, **settings):
    config = dnn.Config(device=device, **settings)
    return dnn.get_backend("rocm", config=config, allocator=allocator)


@pytest.fixture(autouse=True)
def _no_mistake_is_reported(support, capfd):
    """MIOpen ignores the status of some calls, so look for the simulator's own complaints too."""
    if control.device_count() < 2:
        pytest.skip("HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES hides a device")
    gc.collect()  # what earlier tests left must not be freed amid a count
    with control.on_device(0):  # so that one failure does not cause the next
        yield
        assert control.clear_fault() is None
        assert "hipsim:" not in capfd.readouterr().err
        assert control.current_device() == 0


@pytest.fixture
def second():
    """A support on device 1. `support` is on device 0, which is the current one."""
    with open_on(1) as opened:
        yield opened


@contextlib.contextmanager
def untouched(device):
    """Nothing is created, freed, launched or waited for on the device, nor is it left."""
    before, current = control.counters(device), control.current_device()
    yield
    assert control.counters(device) == before
    assert control.current_device() == current


class Network:
    """Calls MIOpen, rocBLAS and our own kernels, on integers that all of them sum exactly."""

    def __init__(self, support, value, stream=None):
        self.support, self.stream = support, stream
        self.x, self.w = put(support, value, X.shape), put(support, 1, W.shape)
        self.a, self.b = put(support, value, (3, 4)), put(support, 1, (4, 5))
        self.expected = [36 * value, 4 * value]

    def __call__(self):
        support, stream = self.support, self.stream
        y = support.convolve(self.x, self.w, CONV, stream=stream)
        y = support.pool(support.activate(y, "relu", stream=stream), MAX, stream=stream)
        return y, support.matmul(self.a, self.b, stream=stream)

    def is_right(self, results):
        pairs = zip(results, self.expected, strict=True)
        return all(y.device is self.support.device and (y.numpy() == v).all() for y, v in pairs)


# Results


def test_miopen_and_rocblas_are_right_on_device_1(second):
    with untouched(0):
        wanted = {}
        for problem, algorithm in miopen_problems(second):
            wanted.setdefault(problem, set()).add(algorithm)
        for problem, algorithms in wanted.items():
            verdicts = judge(second, Case(problem, {}, Data.NORMAL))  # every runner, ours too
            assert algorithms <= {verdict.algorithm for verdict in verdicts}


def test_the_other_families_are_right_on_device_1(second):
    targets = {"labels": [1, 2, 2], "label_lengths": [2, 1], "input_lengths": [6, 4]}
    with untouched(0):
        ctc = second.problem("ctc_loss", spec(6, 2, 4))
        assert {"kernel", "miopen"} <= right_runners(second, ctc, **targets)
        for problem in [
            second.problem("convolve_backward_bias", X),
            second.problem("elementwise", "add", X, X),
            second.problem("transform", X, layout="channels_last"),
            second.problem("pad", X, 1),
            second.problem("convolve", X, spec(4, 1, 3, 3), dnn.ConvolutionDescriptor(groups=4)),
        ]:
            assert right_runners(second, problem)


@pytest.mark.parametrize(
    ("rnn", "steps"),
    # MIOpen spreads a long and deep LSTM over streams and rocBLAS handles of its own.
    [(LSTM, 3), (dnn.RnnDescriptor("lstm", 3, 3, num_layers=2), 33)],
    ids=["short", "long"],
)
def test_an_rnn_trains_on_device_1_as_on_device_0(support, second, rnn, steps):
    def train(on):
        x = put(on, randn(steps, 3, rnn.input_size))
        params = put(on, randn(rnn.parameter_count) / 4)
        result = on.rnn_forward(x, params, rnn, training=True)
        gradients = on.rnn_backward(x, params, rnn, result, result.y)
        return [each.numpy() for each in (result.y, gradients.dx, gradients.dparams)]

    with untouched(0):
        found = train(second.with_config(deterministic=True))
    expected = train(support.with_config(deterministic=True))
    assert all(map(numpy.array_equal, found, expected))


def test_find_mode_searches_and_times_on_device_1(tmp_path, caplog):
    with untouched(0), open_on(1, algorithm_mode="find", tuning_dir=tmp_path) as finding:
        x, w = put(finding, 1, X.shape), put(finding, 1, W.shape)
        plan = finding.plan(finding.problem("convolve", x, w, CONV))
        assert "the fastest found" in plan.explain()
        assert plan(x, w).numpy().max() == 36
    assert not caplog.records  # a search that fails is only logged


def test_the_hooks_may_be_called_with_another_device_current(second):
    for problem, algorithm in miopen_problems(second):
        with untouched(0):
            for runner in second.offered_runners(problem):
                if runner.name == algorithm:
                    assert runner.prepared().launch


# What belongs to a device


@pytest.mark.parametrize(("variable", "ordinal"), [(None, 1), ("1", 0)])
def test_a_process_that_uses_one_device_creates_nothing_elsewhere(variable, ordinal):
    code = f"""
import dnnbackend as dnn, numpy
from tests.hipsim import control
with dnn.get_backend("rocm", config=dnn.Config(device={ordinal})) as support:
    x = support.device.to_device(numpy.ones((3, 3), "f4"))
    print(support.activate(support.matmul(x, x), "relu").numpy().max())
    print([n for n in range(support.device.count()) if any(control.counters(n))])
"""
    assert output_of(code, HIP_VISIBLE_DEVICES=variable) == f"3.0\n[{ordinal}]\n"


@pytest.mark.parametrize("ordinal", [0, 1])
@pytest.mark.parametrize("ending", ["close", "collection"])
def test_everything_is_freed_on_its_own_device(ordinal, ending):
    def live():
        gc.collect()
        device.free_caches()
        now = control.counters(ordinal)
        return now.live_bytes, now.live_streams, now.live_events, now.live_modules, now.live_graphs

    def use():
        opened = open_on(ordinal)
        stream = opened.device.create_stream()
        network = Network(opened, 1, stream)
        network()
        with opened.device.capture() as graph:
            results = network()
        graph.replay(stream=stream)
        network.cycle = network, graph, stream.record()
        assert network.is_right(results)
        if ending == "close":
            stream.close()
            opened.close()
        return opened.device

    with control.on_device(1 - ordinal), untouched(1 - ordinal):
        device = use()  # our kernels, and the stream for captures, stay with the device
        before = live()
        use()
        assert live() == before


def test_a_device_waits_only_for_its_own_work(support, second):
    first, other = Network(support, 1), Network(second, 2)
    results = first(), other()
    with untouched(0):
        second.device.synchronize()
    assert control.counters(1).queued == 0 < control.counters(0).queued
    assert first.is_right(results[0])
    assert other.is_right(results[1])


def test_a_full_device_leaves_room_on_the_other(support, second):
    most = 14 << 30
    held = second.device.allocate(most)
    with untouched(0), pytest.raises(dnn.OutOfMemoryError, match="rocm:1"):
        second.device.allocate(most)
    assert support.device.allocate(most).nbytes == held.nbytes
    support.device.free_caches()


def test_the_null_stream_is_that_of_the_wrappers_device(second):
    with untouched(0), second.device.wrap_stream(0) as stream:
        network = Network(second, 2, stream)
        assert network.is_right(network())


def test_a_tensor_is_copied_between_devices(support, second):
    there = second.device.to_device(support.activate(put(support, [-1, 2]), "relu"))
    assert there.device is second.device
    assert support.device.to_device(there).numpy().tolist() == [0, 2]


class Exporter:
    """Like a PyTorch tensor, it exports only while its own device is current."""

    def __init__(self, tensor):
        self.tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__
        self.capsule = tensor.__dlpack__(stream=-1)  # we never consume one, so it can serve again

    def __dlpack__(self, **options):
        if control.current_device() != self.tensor.device.ordinal:
            raise BufferError("another device is current")
        return self.capsule


def test_an_operand_is_imported_with_its_device_current(second):
    with untouched(0):
        x = Exporter(put(second, [-1, 2]))
        assert second.activate(x, "relu").numpy().tolist() == [0, 2]
        with second.device.capture() as graph:
            y = second.activate(x, "relu")
        graph.replay()
        assert y.numpy().tolist() == [0, 2]


@pytest.mark.parametrize("error", [dnn.LibraryError("a launch", 1, ""), KeyboardInterrupt()])
def test_the_current_device_is_restored_after_an_error(second, error):
    def fail(call):
        assert control.current_device() == 1
        raise error

    class Failing(type(second)):
        def activation_runners(self, problem):
            yield dnn.Runner("failing", launch=fail)

    with untouched(0), Failing(second.config) as failing:
        x = put(failing, [1.0])
        with pytest.raises(type(error)):
            failing.activate(x, "relu")
        assert control.current_device() == 0
        with pytest.raises(dnn.InvalidArgumentError, match="not offered"):
            failing.activate(x, "relu", algorithm="absent")


# Graphs and threads


def test_one_thread_alternates_between_the_devices_and_their_graphs(support, second):
    networks, graphs = [Network(support, 1), Network(second, 2)], []
    for network in networks:
        network()
        with network.support.device.capture() as graph:
            graphs.append((graph, network()))
    for current in 0, 1:
        for ordinal, network in enumerate(networks):
            graph, results = graphs[ordinal]
            with control.on_device(current), untouched(1 - ordinal):
                graph.replay()
                assert network.is_right(results)
                assert network.is_right(network())


def test_each_thread_plans_captures_and_runs_on_its_own_device():
    together = threading.Barrier(2, timeout=120)

    def work(ordinal):
        together.wait()
        with open_on(ordinal) as opened, opened.device.create_stream() as stream:
            network, right = Network(opened, 1 + ordinal, stream), []
            for _ in range(10):
                right.append(network.is_right(network()))
                with opened.device.capture() as graph:
                    results = network()
                graph.replay(stream=stream)
                opened.device.synchronize()
                right.append(network.is_right(results))
        return all(right), control.current_device()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [0, 1])) == [(True, 0)] * 2


def test_a_wait_for_one_device_does_not_spoil_a_capture_on_the_other(support, second):
    waits = []

    def enqueue(stream):
        waits.append(pool.submit(support.device.synchronize))
        with pytest.raises(TimeoutError):  # it is held back until the capture ends
            waits[0].result(timeout=0.2)

    with ThreadPoolExecutor(1) as pool:
        assert second.device.build_graph(enqueue)
        assert waits[0].result(timeout=60) is None


def test_waits_for_two_devices_overlap_but_hold_a_capture_back(support, second, monkeypatch):
    call, waiting, done = support.device.call, threading.Event(), threading.Event()

    def slow_call(*arguments):
        waiting.set()
        done.wait(60)
        return call(*arguments)

    monkeypatch.setattr(support.device, "call", slow_call)
    with ThreadPoolExecutor(2) as pool:
        try:
            slow = pool.submit(support.device.synchronize)
            assert waiting.wait(60)
            pool.submit(second.device.synchronize).result(timeout=30)
            capture = pool.submit(second.device.build_graph, lambda stream: None)
            with pytest.raises(TimeoutError):
                capture.result(timeout=0.2)
        finally:
            done.set()
        assert slow.result() is None
        assert capture.result()


# Mixing devices


def test_what_belongs_to_the_other_device_is_refused_before_any_work(support, second):
    def prepare(on):
        x, params = put(on, 1, (3, 3, 4)), put(on, 0, (LSTM.parameter_count,))
        result = on.rnn_forward(x, params, LSTM, training=True)
        on.rnn_backward(x, params, LSTM, result, result.y)
        network = Network(on, 1)
        return network, (x, params, LSTM), result, on.pool_training(network.x, MAX)

    theirs, _, their_rnn, their_pool = prepare(support)
    ours, rnn, our_rnn, our_pool = prepare(second)
    x, w, there, here = ours.x, ours.w, support.device, second.device
    plan = second.plan(second.problem("convolve", x, w, CONV), algorithm="im2col")
    stream, event = there.default_stream, there.default_stream.record(timing=True)
    our_event, scratch = here.default_stream.record(timing=True), there.empty(plan.scratch_spec)
    mixed = our_rnn._replace(reserve=their_rnn.reserve)
    exporter = Exporter(put(support, 1, X.shape))
    pooled = x, our_pool.y, our_pool.y, MAX
    second.pool_backward(*pooled, reserve=our_pool.reserve)
    with here.capture() as graph:
        plan(x, w)

    def captured(function):
        with here.capture():
            function()

    mistakes = {
        "tensor": lambda: second.convolve(x, theirs.w, CONV),
        "tensor for a plan": lambda: plan(theirs.x, w),
        "exporter": lambda: plan(exporter, w),
        "out": lambda: second.convolve(x, w, CONV, out=theirs.x),
        "download": lambda: here.to_host(theirs.x),
        "stream": lambda: plan(x, w, stream=stream),
        "stream for memory": lambda: here.empty(X, stream=stream),
        "wait for a stream": lambda: here.default_stream.wait(stream),
        "wait for an event": lambda: here.default_stream.wait(event),
        "timing": lambda: our_event.seconds_since(event),
        "scratch": lambda: plan(x, w, scratch=scratch),
        "scratch allocator": lambda: plan(x, w, scratch=there.allocator),
        "captured allocator": lambda: captured(lambda: plan(x, w, scratch=there.allocator)),
        "allocator": lambda: here.empty(X, allocator=there.allocator),
        "pooling's reserve": lambda: second.pool_backward(*pooled, reserve=their_pool.reserve),
        "RNN's result": lambda: second.rnn_backward(*rnn, their_rnn, our_rnn.y),
        "RNN's reserve": lambda: second.rnn_backward(*rnn, mixed, our_rnn.y),
        "graph": lambda: graph.replay(stream=stream),
    }
    for name, mistake in mistakes.items():
        launches = control.counters().launches
        print(name)  # shown if it is not refused
        with untouched(0), pytest.raises(dnn.InvalidArgumentError, match="rocm:1"):
            mistake()
        assert control.counters().launches == launches, name


def test_a_backend_cannot_use_the_other_devices_allocator(support, second):
    x = put(second, [1.0])
    with untouched(0), pytest.raises(dnn.InvalidArgumentError, match="allocator belongs to rocm:0"):
        open_on(1, support.device.allocator).activate(x, "relu")


def test_a_capture_refuses_work_on_the_other_device(support, second):
    network = Network(support, 1)
    network()
    refusal = pytest.raises(dnn.CaptureError, match="work on rocm:0 with that on rocm:1")
    with untouched(0), refusal, second.device.capture():
        network()
