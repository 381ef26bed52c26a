"""cuDNN's objects are freed, and threads and streams may share them."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.binding import live_objects
from dnnbackend.cuda.execution import PACKS_PER_PLAN
from dnnbackend.cuda.rnn.network import BATCHES_KEPT

pytestmark = pytest.mark.backend("cuda")

CONV = dnn.ConvolutionDescriptor()


def ones(support, *shape):
    return support.device.to_device(numpy.ones(shape, "float32"))


def alive():
    while gc.collect():  # an object's finalizer lets go of those that it needed
        pass
    return +live_objects


def run_gru(support, lengths, steps=3):
    gru = dnn.RnnDescriptor("gru", 8, 8)
    shapes = (steps, 2, 8), gru.parameter_count
    x, params = (support.device.to_device(numpy.zeros(shape, "float16")) for shape in shapes)
    forward = support.rnn_forward(x, params, gru, lengths=lengths, training=True)
    support.rnn_backward(x, params, gru, forward, x)


def test_close_frees_every_descriptor_and_the_handle(support):
    before = alive()
    with type(support)() as own:
        x, w, channel = ones(own, 2, 8, 4, 4), ones(own, 8, 8, 1, 1), ones(own, 8)
        own.fused_convolve(x, w, CONV, bias=channel, conv_scale=2, activation="relu")
        own.convolve_backward_data(x, w, CONV, x.shape)
        own.pool(x, dnn.PoolingDescriptor("average", 2), algorithm="cudnn")
        own.batch_norm_inference(x, dnn.BatchNorm(*[channel] * 4), algorithm="cudnn")
        half = own.transform(x, dtype="float16", layout="channels_last")
        own.convolve(half, own.transform(w, dtype="float16"), CONV, algorithm="gemm0")
        norm = dnn.BatchNorm(channel, channel)
        y, *saved = own.batch_norm_training(half, norm, activation="relu", algorithm="cudnn")
        own.batch_norm_backward(half, y, norm, *saved, algorithm="cudnn")
        own.ctc_loss(ones(own, 3, 1, 2), [1], [1], [3], algorithm="cudnn")
        run_gru(own, lengths=[3, 1])
        run_gru(own, lengths=None)
        assert (alive() - before)["cudnn handle"] == 1
    assert alive() == before


def test_a_copy_shares_the_handle_and_outlives_the_original(support):
    before, first = alive(), type(support)()
    with first.with_config(deterministic=True) as second:
        first.close()
        y = second.convolve(ones(second, 1, 8, 4, 4), ones(second, 8, 8, 1, 1), CONV)
        assert (y.numpy() == 8).all()
        assert (alive() - before)["cudnn handle"] == 1
    assert alive() == before


def test_ever_new_addresses_keep_a_bounded_number_of_packs(support):
    count = 3 * PACKS_PER_PLAN
    x, w = ones(support, 1, 8, 4, 4), ones(support, 8, 8, 1, 1)
    support.convolve(x, w, CONV)
    before = alive().total()
    results = [support.convolve(x, w, CONV) for _ in range(count)]
    assert alive().total() - before <= PACKS_PER_PLAN
    assert all((y.numpy() == 8).all() for y in results)


def test_ever_new_lengths_keep_a_bounded_number_of_descriptors(support):
    steps = 3 * BATCHES_KEPT
    counts = []
    for length in range(1, steps):
        run_gru(support, [length, 1], steps)
        if length in (BATCHES_KEPT, steps - 1):
            counts.append(alive())
    assert counts[0] == counts[1]


def test_a_stream_and_its_tensors_may_be_collected_in_one_cycle(support):
    allocator = support.device.allocator
    x = ones(support, 8)
    gc.collect()
    before = allocator.current_bytes
    cycle = [support.activate(x, "abs", stream=support.device.create_stream())]
    cycle += [support.activate(cycle[0], "abs"), cycle]
    del cycle, x  # x would keep the stream alive
    gc.collect()
    assert allocator.current_bytes < before


def test_threads_share_a_support_each_on_its_own_stream(support):
    w = ones(support, 8, 8, 1, 1)

    def work(number):
        with support.device.create_stream() as stream:
            x = numpy.full((1 + number % 2, 8, 5, 5), number, "float32")
            x = support.device.to_device(x, stream=stream)
            for _ in range(200):
                y = support.convolve(x, w, CONV, stream=stream)
                y = support.activate(y, "abs", stream=stream)
                assert (y.numpy() == 8 * abs(number)).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [-1, 2, -3, 4]))


@pytest.mark.parametrize("operation", ["convolve", "activate"])
def test_a_launch_may_be_a_threads_first_use_of_cuda(support, operation):
    stream = support.device.wrap_stream(0)  # the null stream belongs to no context of its own
    x, w, y = ones(support, 1, 8, 4, 4), ones(support, 8, 8, 1, 1), ones(support, 1, 8, 4, 4)
    arguments, want = ((x, w, CONV), 8) if operation == "convolve" else ((x, "relu"), 1)

    def launch():
        getattr(support, operation)(*arguments, out=y, stream=stream)

    launch()
    support.transform(x, scale=0, out=y, stream=stream)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch).result()
    assert (y.numpy() == want).all()
