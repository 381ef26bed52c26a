"""Tensors, views, streams and memory, on every device."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from numpy.testing import assert_array_equal

import dnnbackend as dnn
from dnnbackend.runtime.dtypes import DTYPES
from tests.conformance.queued_device import QueuedDevice
from tests.helpers import get, put, randn, spec


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", list(dnn.Layout))
def test_an_array_goes_there_and_back_in_its_layout(support, dtype, layout):
    array = np.arange(120).reshape(2, 3, 4, 5).astype(dtype)
    back = support.device.to_device(array, layout=layout).numpy()
    assert_array_equal(back, array, strict=True)
    again = support.device.to_device(back)
    assert again.spec == dnn.TensorSpec.packed(array.shape, dtype, layout)
    assert_array_equal(again.numpy(), array)


@pytest.mark.parametrize(
    "array",
    [
        np.float32(3),
        np.zeros((0, 3)),
        np.arange(6.0)[::-2],
        np.arange(4, dtype=">f4"),
        np.broadcast_to(1.0, (2, 3)),
        np.array([(1, 0), (2, 0), (3, 0)], "f4, u1")["f0"],
    ],
    ids=["scalar", "empty", "reversed", "big-endian", "broadcast", "a record's field"],
)
def test_odd_arrays(support, array):
    back = support.device.to_device(array).numpy()
    assert (back.shape, back.tolist()) == (array.shape, array.tolist())


def test_copies_do_not_alias(support):
    array = np.ones(3)
    tensor = support.device.to_device(array)
    array[:] = tensor.numpy()[:] = 2
    assert_array_equal(tensor.numpy(), 1)


def test_a_strided_view_stays_within_its_tensor(support):
    x = put(support, np.arange(10, dtype=np.float32))[2:8]
    assert_array_equal(x.as_strided((2, 3), (-1, 2), 1).numpy(), [[3, 5, 7], [2, 4, 6]])
    for offset in 0, 2:
        with pytest.raises(dnn.InvalidArgumentError, match="reaches outside"):
            x.as_strided((2, 3), (-1, 2), offset)


def test_views_follow_numpy(support):
    @given(array_shapes(max_dims=4), st.data())
    def follows(shape, data):
        array, index = randn(*shape), data.draw(basic_indices(shape, allow_newaxis=True))
        view, want = put(support, array)[index], np.asarray(array[index])
        axes = data.draw(st.permutations(range(want.ndim)))
        view, want = view.permute(axes), want.transpose(axes)
        assert_array_equal(view.numpy(), want, strict=True)
        for new in (-1,), (*want.shape[:1], 1, -1):
            if want.size and np.shares_memory(want.reshape(new), want):
                assert_array_equal(view.reshape(new).numpy(), want.reshape(new), strict=True)
            elif want.size:
                with pytest.raises(dnn.InvalidArgumentError, match="not a view"):
                    view.reshape(new)

    follows()


def test_interleaved_slices_do_not_overlap(support):
    both = put(support, -1, (2, 4, 3))
    support.activate(both[:, :2], "abs", out=both[:, 2:])
    assert_array_equal(get(both)[0, :, 0], [-1, -1, 1, 1])


def test_equal_specs_are_equal_however_they_were_written():
    tie = spec(2, 1, 3, 3, layout="channels_last")
    assert tie == spec(2, 1, 3, 3) == pickle.loads(pickle.dumps(tie)) == copy.deepcopy(tie)
    assert tie.layout == "channels_first"
    assert spec(2, 2, 3, 3, layout="channels_last") != spec(2, 2, 3, 3)


def test_numpy_operands_are_not_copied(reference):
    x = np.array([-1.0, 2.0, -3.0, 4.0])
    y = reference.activate(x[::-2], "tanh", out=x[::2])
    assert np.shares_memory(np.asarray(y), x)
    assert_array_equal(x, [np.tanh(4), 2, np.tanh(2), 4])


def test_borrowed_memory_keeps_its_owner_alive(support):
    owner = put(support, [1, 2])
    watcher, borrowed = (
        weakref.ref(owner),
        support.device.wrap(owner.pointer, owner.spec, owner=owner),
    )
    del owner
    assert_array_equal(get(borrowed), [1, 2])
    del borrowed
    assert watcher() is None


def test_streams_wait_for_each_others_reads_and_writes(support):
    x = put(support, 1, (1 << 16,))
    with support.device.create_stream() as first, support.device.create_stream() as second:
        doubled = support.transform(x, scale=2, stream=first)
        seen = support.transform(doubled, stream=second)  # a read after a write
        support.transform(x, scale=5, out=doubled, stream=first)  # a write after a read
        assert_array_equal(get(doubled), 5)
        assert_array_equal(get(seen), 2)


def test_freed_memory_is_not_reused_while_another_stream_reads_it(support):
    x = put(support, 1, (1 << 16,))
    with support.device.create_stream() as first, support.device.create_stream() as second:
        short_lived = support.transform(x, scale=2, stream=first)
        address, seen = short_lived.pointer, support.transform(short_lived, stream=second)
        del short_lived
        successor = support.transform(x, scale=7, stream=first)
        assert successor.pointer == address
        assert_array_equal(get(successor), 7)
        assert_array_equal(get(seen), 2)


def test_a_tensor_outlives_its_stream(support):
    with support.device.create_stream() as stream:
        y = support.transform(put(support, [1]), scale=2, stream=stream)
    assert_array_equal(get(support.transform(y, scale=2, out=y)), 4)
    with pytest.raises(dnn.InvalidArgumentError, match="stream is closed"):
        support.transform(y, stream=stream)


def test_a_borrowed_stream_is_left_open(support):
    with support.device.create_stream() as lender:
        with support.device.wrap_stream(lender.handle, owner=lender) as borrowed:
            y = support.transform(put(support, [1]), scale=2, stream=borrowed)
        assert_array_equal(get(support.transform(y, scale=2, stream=lender)), 4)


def test_events_time_a_stream(support):
    stream = support.device.default_stream
    start, _, end = (
        stream.record(timing=True),
        support.activate(put(support, [1]), "tanh"),
        stream.record(timing=True),
    )
    assert 0 < end.seconds_since(start) < 600
    with pytest.raises(dnn.InvalidArgumentError, match="timing=True"):
        stream.record().seconds_since(start)


def test_the_allocator_counts_reuses_and_trims(support):
    device, allocator = support.device, dnn.CachingAllocator(support.device)
    first = device.empty((1000,), allocator=allocator)
    address, second = first.pointer, device.empty((1000,), allocator=allocator)
    del first
    assert (allocator.current_bytes, allocator.cached_bytes, allocator.peak_bytes) == (
        4096,
        4096,
        8192,
    )
    assert device.empty((990,), allocator=allocator).pointer == address
    del second
    allocator.trim()
    assert (allocator.current_bytes, allocator.cached_bytes, allocator.peak_bytes) == (0, 0, 8192)


def test_a_dropped_stream_gives_its_cached_memory_back(support):
    gc.collect()
    before = support.device.allocator.cached_bytes
    for _ in range(20):
        support.device.empty((12345,), stream=support.device.create_stream())
    assert support.device.allocator.cached_bytes <= before


def test_a_device_may_set_is_simulated_itself():
    device = QueuedDevice()
    assert not device.is_simulated
    device.is_simulated = True
    assert device.is_simulated
