"""DLPack in both directions, on every device, without a framework."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend.runtime import dlpack
from dnnbackend.runtime.dtypes import DTYPES
from tests.frameworks import Foreign, run_python
from tests.helpers import Ledger, put, randn

on_gpus = pytest.mark.backend("rocm", "cuda")
VIEWS = {
    "packed": lambda x: x,
    "strided": lambda x: x[:, 1:, ::-2].permute((2, 0, 1)),
    "broadcast": lambda x: x[:1].broadcast_to((3, 3, 4)),
    "scalar": lambda x: x[1, 2, 3],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_round_trip_keeps_address_spec_and_values(support, dtype, view):
    x = VIEWS[view](put(support, np.arange(24), (2, 3, 4), dtype))
    back = support.device.as_tensor(Foreign(x))
    assert (back.pointer, back.spec) == (x.pointer, x.spec)
    np.testing.assert_array_equal(back.numpy(), x.numpy())


def test_an_empty_tensor_has_a_null_pointer(support):
    back = support.device.as_tensor(Foreign(put(support, 1, (2, 3))[:0]))
    assert (back.pointer, back.shape) == (0, (0, 3))


def test_read_only_memory_stays_so(support):
    x = put(support, 1, (2, 3))
    frozen = support.device.wrap(x.pointer, x.spec, owner=x, read_only=True)
    with pytest.raises(dnn.InvalidArgumentError, match="read-only"):
        support.activate(x, "relu", out=Foreign(frozen))
    with pytest.raises(BufferError):
        frozen.__dlpack__()  # an unversioned capsule could not say so


def test_a_producer_from_before_version_1_is_understood(support):
    class Old(Foreign):
        def __dlpack__(self, stream=None):
            return self.tensor.__dlpack__(stream=stream)

    assert support.activate(Old(put(support, [-1, 2])), "relu").numpy().tolist() == [0, 2]


def test_a_later_major_version_is_refused_and_released(reference):
    class Later(Foreign):
        def __dlpack__(self, **options):
            capsule = super().__dlpack__(**options)
            ctypes.c_uint32.from_address(dlpack._address(capsule, b"dltensor_versioned")).value = 2
            return capsule

    array = randn(3)
    alive = weakref.ref(array)
    with pytest.raises(dnn.InvalidArgumentError, match="DLPack 2"):
        reference.activate(Later(array), "relu")
    del array
    gc.collect()
    assert alive() is None


def test_other_devices_and_types_are_refused_by_name(support):
    class Elsewhere(Foreign):
        def __dlpack_device__(self):
            return 4, 0

    with pytest.raises(dnn.InvalidArgumentError, match=r"x cannot be used .* device type 4"):
        support.activate(Elsewhere(None), "relu")
    with pytest.raises(dnn.InvalidArgumentError, match=r"its type|to_device"):
        support.activate(Foreign(np.zeros(2, np.complex64)), "relu")


def test_requests_that_cannot_be_met_raise_buffer_error(support):
    x = put(support, [1])
    forbidden = {"host": [0, 1, -1], "cuda": [0, -2], "rocm": [1, 2, -2]}[support.device.platform]
    for options in [{"dl_device": (4, 0)}, *({"stream": each} for each in forbidden)]:
        with pytest.raises(BufferError):
            x.__dlpack__(**options)
    is_cuda = support.name == "cuda"
    assert hasattr(x, "__cuda_array_interface__") == is_cuda
    assert hasattr(support.device.default_stream, "__cuda_stream__") == is_cuda


@on_gpus
def test_a_wrapper_of_our_own_stream_closes_with_it(support):
    with support.device.create_stream() as ours:
        wrapper = support.device.wrap_stream(ours.handle)
    assert wrapper.closed
    support.device.synchronize()  # which asks each open wrapper whether it is being captured


def test_numpy_shares_or_copies_as_asked(reference):
    x = put(reference, [1, 2])
    shared, copied = np.from_dlpack(x), np.from_dlpack(x, copy=True)
    reference.transform(put(reference, [3, 4]), out=x)
    assert (shared.tolist(), copied.tolist()) == ([3, 4], [1, 2])


STEPS = {
    "export": lambda device, x: np.from_dlpack(x),
    "import": lambda device, x: device.as_tensor(Foreign(x)),
    "view": lambda device, x: x[::-1],
}


@given(
    ours=st.booleans(),
    steps=st.lists(st.tuples(st.sampled_from([*STEPS, "capsule"]), st.integers(0, 9)), max_size=8),
    data=st.data(),
)
def test_memory_is_freed_once_by_whoever_lets_go_last(ours, steps, data):
    device = dnn.get_backend("reference", config=dnn.Config()).device
    ledger, frees = Ledger(device), []  # the ledger fails on a second free
    holders = [device.empty((5,), allocator=ledger) if ours else np.empty(5, np.float32)]
    np.asarray(holders[0])[...] = 7
    weakref.finalize(holders[0].memory if ours else holders[0], frees.append, "freed")
    tensors = 1
    for step, at in steps:
        if step == "capsule":  # which nobody takes
            holders.append(holders[at % tensors].__dlpack__(max_version=(1, 0) if at else None))
        else:
            holders.insert(0, STEPS[step](device, holders[at % tensors]))
            tensors += 1
    for at in data.draw(st.permutations(range(len(holders)))):
        assert (frees, len(ledger.lent)) == ([], ours)
        assert at >= tensors or (np.asarray(holders[at]) == 7).all()
        holders[at] = None
    assert (frees, ledger.lent) == (["freed"], {})


def test_loans_may_outlive_the_interpreter(support):
    program = f"""
import sys, numpy, dnnbackend as dnn
from tests.frameworks import Foreign
device = dnn.get_backend({support.name!r}).device
x = device.to_device(numpy.ones(3, "f"))
sys.cycle = cycle = [x.__dlpack__(), device.as_tensor(Foreign(x)), x]
with device.capture() as graph:
    pass
cycle += [cycle, graph]
"""
    assert run_python("-c", program).stderr == ""


@on_gpus
def test_an_operand_is_ordered_against_the_calls_stream_both_ways(support):
    x, y = put(support, 1, (64,)), put(support, 0, (64,))
    with support.device.create_stream() as theirs, support.device.create_stream() as ours:
        support.transform(x, scale=3, out=(tripled := put(support, 0, (64,))), stream=theirs)
        operand, out = Foreign(tripled), Foreign(y)
        support.transform(operand, scale=2, out=out, stream=ours)
        assert operand.streams == out.streams == [ours.handle]
        assert (y.numpy() == 6).all()  # y knows nothing of that write


@on_gpus
def test_an_imported_tensor_goes_back_only_after_our_work(support):
    x = put(support, 1, (64,))
    with support.device.create_stream() as ours:
        imported = support.device.as_tensor(Foreign(x))
        y = support.transform(imported, scale=2, stream=ours)
        del imported
        support.transform(put(support, 0, (64,)), out=x).numpy()
        assert (y.numpy() == 2).all()


@on_gpus
def test_exported_memory_is_not_reused_under_a_consumer(support):
    device, ledger = support.device, Ledger(support.device)
    x = support.transform(put(support, 5, (64,)), out=device.empty((64,), allocator=ledger))
    with device.create_stream() as theirs:
        loan = dlpack.borrow(x, theirs.handle)
        y = support.transform(device.wrap(loan.pointer, loan.spec), stream=theirs)
        del x, loan
        assert (put(support, 9, (64,)).numpy() == 9).all()
        assert (y.numpy() == 5).all()
    assert ledger.lent
    device.free_caches()
    assert not ledger.lent


@on_gpus
@pytest.mark.parametrize("exported", ["x", "y"])
def test_the_pooling_cache_does_not_serve_what_was_exported(support, exported):
    support, pooling = support.with_config(), dnn.PoolingDescriptor("max", 2)
    x, dy = put(support, [4, 1, 1, 1], (1, 1, 2, 2)), put(support, 1, (1, 1, 1, 1))
    support.pool_backward(x, support.pool(x, pooling), dy, pooling)
    y = support.pool(x, pooling)
    assert support.pooling_cache.stats.entries == 1
    {"x": x, "y": y}[exported].__dlpack__()
    support.transform(
        put(support, [1, 1, 1, 4], x.shape), out=support.device.wrap(x.pointer, x.spec)
    )
    assert support.pool_backward(x, y, dy, pooling).numpy().ravel().tolist() == [0, 0, 0, 1]
    assert support.pooling_cache.stats.hits == 0
