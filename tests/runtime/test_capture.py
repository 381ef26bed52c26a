"""Graphs: the same program records and replays on every backend."""

import gc
import threading
import weakref

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.ops.features import BASE_FEATURES
from dnnbackend.runtime import dlpack
from tests.frameworks import NO_TORCH, Foreign, framework_capture, replay_framework_graph
from tests.helpers import Ledger, put, randn, unit_norm
from tests.hipsim import control

on_gpus = pytest.mark.backend("rocm", "cuda")
CONV, POOLING = dnn.ConvolutionDescriptor(padding=1), dnn.PoolingDescriptor("max", 2)
SHAPE = 2, 4, 6, 6


def fill(support, tensor, values):
    support.transform(put(support, values, tensor.shape, tensor.dtype), out=tensor)


def block(support):
    """A residual block with pooling. The function holds the only references to its weights."""
    w, bias, norm = (
        put(support, randn(4, 4, 3, 3)),
        put(support, randn(4)),
        unit_norm(support, (4,)),
    )

    def run(x):
        y = support.fused_convolve(x, w, CONV, bias=bias, batch_norm=norm, activation="relu")
        return support.pool(support.fused_convolve(y, w, CONV, side_input=x), POOLING)

    return run


def test_a_block_replays_on_new_input_with_what_the_graph_alone_keeps(support):
    support, x = support.with_config(), put(support, 0, SHAPE)
    run, inputs = block(support), [randn(*SHAPE, seed=seed) for seed in (1, 2)]
    expected = [run(put(support, each)).numpy() for each in inputs]
    with support.device.capture() as graph:
        y = run(x)
    other = support.with_config()
    support.close()
    del run, support
    gc.collect()
    other.device.free_caches()
    for values, wanted in zip(inputs, expected, strict=True):
        fill(other, x, values)
        before = (
            control.counters().launches if other.name == "rocm" and control.is_active() else None
        )
        graph.replay()
        assert before is None or control.counters().launches == before + 1
        np.testing.assert_array_equal(y.numpy(), wanted)


@pytest.mark.backend("cuda")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_resnet50_replays_on_new_input(support, dtype):
    torch = pytest.importorskip("torch", reason=NO_TORCH)
    from benchmarks.torch_resnet50 import TorchResNet50, random_weights
    from examples.resnet50 import ResNet50

    weights = random_weights()
    net = ResNet50(support, weights, dtype, "channels_last")
    net(x := net.put(randn(2, 3, 224, 224)))
    with support.device.capture() as graph:
        logits = net(x)
    seen = []
    for seed in 1, 2:
        fill(support, x, image := seed * randn(*x.shape, seed=seed))
        graph.replay()
        seen.append(logits.numpy().reshape(2, -1))
        np.testing.assert_array_equal(seen[-1], net(x).numpy().reshape(2, -1))
        expected = TorchResNet50(weights)(torch.from_numpy(image)).detach().numpy()
        limit = 1e-2 if dtype == "float16" else 1e-5
        assert np.linalg.norm(seen[-1] - expected) < limit * np.linalg.norm(expected)
    assert not np.array_equal(*seen)


def test_recording_runs_nothing_and_each_replay_updates_the_statistics(support):
    x, norm = put(support, 8, SHAPE), unit_norm(support, (4,))
    support.batch_norm_training(x, unit_norm(support, (4,)), factor=0.5)
    with support.device.capture() as graph:
        support.batch_norm_training(x, norm, factor=0.5)
    for mean in 0, 4, 6:
        np.testing.assert_allclose(norm.mean.numpy(), mean, rtol=1e-6)
        graph.replay()


def test_an_rnn_trains_in_a_graph(support):
    rnn = dnn.RnnDescriptor("lstm", 4, 3)
    x, dy = put(support, 0, (3, 2, 4)), put(support, randn(3, 2, 3))
    params = put(support, randn(rnn.parameter_count))

    def step():
        forward = support.rnn_forward(x, params, rnn, training=True)
        return support.rnn_backward(x, params, rnn, forward, dy).dparams

    step()
    with support.device.capture() as graph:
        dparams = step()
    for first in range(3):  # more batches than a backend keeps descriptors for
        for second in range(4):
            support.rnn_forward(x, params, rnn, training=True, lengths=[first, second])
    fill(support, x, randn(*x.shape))
    graph.replay()
    np.testing.assert_array_equal(dparams.numpy(), step().numpy())


def test_a_graph_reuses_dead_results_and_frees_all_when_it_goes(support):
    ledger = Ledger(support.device)
    support, x = type(support)(allocator=ledger), put(support, 1, (64,))
    support.transform(x, scale=2)
    with support.device.capture() as graph:
        y = x
        for _ in range(10):
            y = support.transform(y, scale=2)
    operand = weakref.ref(x.memory)
    del x
    graph.replay()
    assert (len(ledger.lent), operand() is None) == (2, False)
    del graph
    assert (len(ledger.lent), operand() is None) == (1, True)
    assert (y.numpy() == 1024).all()
    del y
    assert not ledger.lent


def test_a_replay_is_ordered_like_a_call(support):
    x = put(support, 0, (64,))
    support.transform(x, scale=2)
    with support.device.capture() as graph:
        y = support.transform(x, scale=2)
    with support.device.create_stream() as first, support.device.create_stream() as second:
        copies = []
        for value in 1, 2:
            fill(support, x, value)
            graph.replay(stream=first)
            copies.append(support.transform(y, stream=second))
        assert [copy.numpy()[0] for copy in reversed(copies)] == [4, 2]


def test_other_libraries_operands_are_ordered_at_each_replay(support):
    x, y = put(support, 0, (64,)), put(support, 0, (64,))
    support.transform(x, scale=2, out=y)
    with support.device.create_stream() as stream:
        # These stand for a framework, which the capture does not forbid to export.
        loans = [Foreign(x), Foreign(y)]
        for loan in loans:
            loan.__dlpack__ = lambda lend=loan.__dlpack__, **options: _in_thread(lend, **options)
        with support.device.capture() as graph:
            support.transform(loans[0], scale=2, out=loans[1])
        fill(support, x, 3)
        graph.replay(stream=stream)
        assert (y.numpy() == 6).all()


def _in_thread(function, **options):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(**options)))
    thread.start()
    thread.join()
    return results[0]


def test_other_threads_go_on_while_one_records(support):
    x = put(support, [-1, 2, -3])
    with support.device.capture():
        assert _in_thread(lambda: support.activate(x, "abs").numpy().tolist()) == [1, 2, 3]


@on_gpus
def test_the_pooling_cache_neither_outlives_a_replay_nor_enters_a_graph(support):
    support, dy = support.with_config(), put(support, 1, (1, 1, 1, 1))
    source = put(support, [4, 1, 1, 1], (1, 1, 2, 2))
    x = support.transform(source)
    support.pool_backward(x, support.pool(x, POOLING), dy, POOLING)
    y = support.pool(x, POOLING)
    with support.device.capture() as graph:
        support.transform(source, out=x)
        inside = support.pool_backward(x, y, dy, POOLING)
    fill(support, source, [1, 1, 1, 4])
    graph.replay()
    for dx in inside, support.pool_backward(x, y, dy, POOLING):
        assert dx.numpy().ravel().tolist() == [0, 0, 0, 1]


def unreplayable(support, stream):
    """What a graph must refuse, by a word of the error. All but the first are planned already."""
    rnn, x = dnn.RnnDescriptor("tanh", 2, 2, 2, dropout=0.5), put(support, 1, (3, 1, 2))
    params, state = put(support, 0, (rnn.parameter_count,)), support.dropout_state(0)
    y, options = support.transform(x, stream=stream), {"stream": stream}
    plan = support.plan(support.problem("transform", x))
    calls = [
        ("labels", lambda: support.ctc_loss(x, [1], [1], [3], **options)),
        ("lengths", lambda: support.rnn_forward(x, params, rnn, lengths=[3], **options)),
        (
            "dropout",
            lambda: support.rnn_forward(
                x, params, rnn, training=True, dropout_state=state, **options
            ),
        ),
        ("a wait", stream.synchronize),
        ("a wait", support.device.synchronize),
        ("to the host", y.numpy),
        ("from the host", lambda: support.device.to_device([1.0], **options)),
        ("timing", lambda: plan.profile(samples=1)),
    ]
    for _, call in calls:
        call()
    return [("planning", lambda: support.activate(x, "softplus", **options)), *calls]


def test_what_cannot_be_replayed_raises_and_the_capture_goes_on(support):
    support, x = support.with_config(), put(support, [1, 2])
    calls = unreplayable(support, support.device.default_stream)
    support.transform(x, scale=2)
    with support.device.capture() as graph:
        calls += [("exporting", x.__dlpack__), ("not ended", graph.replay)]
        for word, call in [*calls, ("already", support.device.capture().__enter__)]:
            with pytest.raises(dnn.CaptureError, match=word):
                call()
        y = support.transform(x, scale=2)
    graph.replay()
    assert y.numpy().tolist() == [2, 4]
    assert calls[0][1]().shape == (3, 1, 2)  # the refusal to plan is not remembered


@on_gpus
def test_a_host_fallback_and_a_runner_that_waits_are_refused(support):
    class Odd(type(support)):
        def lrn_runners(self, problem):
            return ()

        def activation_runners(self, problem):
            yield dnn.Runner("waits", lambda call: call.stream.synchronize(), handles=BASE_FEATURES)

    odd, x = Odd(dnn.Config(host_fallback=True)), put(support, 1, SHAPE)
    with pytest.warns(RuntimeWarning, match="on the host"):
        odd.lrn(x, dnn.LrnDescriptor(3))
    odd.activate(x, "relu")
    with pytest.raises(dnn.CaptureError, match="host fallback"), odd.device.capture():
        odd.lrn(x, dnn.LrnDescriptor(3))
    with pytest.raises(dnn.CaptureError, match="a wait"), odd.device.capture() as graph:
        odd.activate(x, "relu")
    with pytest.raises(dnn.CaptureError, match="failed"):
        graph.replay()
    assert (support.transform(x).numpy() == 1).all()


def litter(support, stream):
    """Things whose clean-up frees memory or waits, in a cycle that only the collector ends."""
    other, side = type(support)(), support.device.create_stream()
    x = support.transform(put(support, 1, (64,)), stream=side)
    support.transform(x, stream=stream)
    cycle = [other, side, x, support.device.as_tensor(Foreign(put(support, [1])))]
    cycle.append(cycle)
    return [cycle]


@on_gpus
def test_a_frameworks_capture_survives_refusals_and_garbage(support):
    support, device, graphs = support.with_config(), support.device, []
    x, w, y = put(support, 0, SHAPE), put(support, 1, (4, 4, 3, 3)), put(support, 0, SHAPE)
    plan = support.plan(support.problem("convolve", x, w, CONV))
    scratch = device.empty((plan.scratch_bytes,), "uint8")
    with device.create_stream() as theirs, device.wrap_stream(theirs.handle) as stream:
        calls, garbage = unreplayable(support, stream), litter(support, stream)
        plan(x, w, y, scratch=scratch)  # on another stream, which the graph cannot wait for
        calls.append(("our allocator", lambda: plan(x, w, stream=stream)))
        with framework_capture(device, theirs.handle, graphs):
            for word, call in calls:
                with pytest.raises(dnn.CaptureError, match=word):
                    call()
            garbage.clear()
            gc.collect()
            device.free_caches()
            plan(x, w, y, stream=stream, scratch=scratch)
            with pytest.raises(dnn.CaptureError, match="needs that of"):
                plan(y, w, x, scratch=scratch)
        fill(support, x, 1)
        device.synchronize()
        replay_framework_graph(device, *graphs, theirs.handle)
        assert y.numpy()[0, 0, 1, 1] == pytest.approx(36)


def test_our_capture_survives_garbage(support):
    x, garbage = put(support, [1, 2]), litter(support, None)
    support.transform(x, scale=2)
    with support.device.capture() as graph:
        garbage.clear()
        gc.collect()
        support.device.free_caches()
        y = support.transform(x, scale=2)
    graph.replay()
    assert y.numpy().tolist() == [2, 4]


class Lent:
    """Another library's tensor, which it can export during our capture."""

    def __init__(self, tensor):
        self.tensor = tensor
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, *, stream=None, max_version=None):
        return dlpack.lend(self.tensor._array(), self.__dlpack_device__(), max_version)


def test_partial_outputs_reserves_and_plan_defaults_replay_on_foreign_operands(support):
    x, y = put(support, 0, SHAPE), put(support, 0, (2, 4, 3, 3))
    triple = support.plan(support.problem("transform", Lent(y), scale=3))

    def step():
        pooled, reserve = support.pool_training(Lent(x), POOLING, out=(Lent(y), None))
        return support.pool_backward(Lent(x), pooled, triple(Lent(y)), POOLING, reserve=reserve)

    step()
    with support.device.capture() as graph:
        dx = step()
    for seed in 1, 2:
        fill(support, x, values := randn(*SHAPE, seed=seed))
        graph.replay()
        maxima = y.numpy().repeat(2, 2).repeat(2, 3)
        np.testing.assert_array_equal(dx.numpy(), np.where(values == maxima, 3 * values, 0))
        assert np.count_nonzero(dx.numpy()) == y.spec.size
