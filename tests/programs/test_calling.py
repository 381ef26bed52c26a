"""Calling a program: its results, constants, streams, threads and graphs."""

import concurrent.futures
import gc
import weakref

import numpy as np
import pytest

import dnnbackend as dnn
from tests.frameworks import Foreign, framework_capture, replay_framework_graph
from tests.helpers import Ledger, put, spec
from tests.hipsim import control
from tests.programs.networks import SHAPE, assert_same, checked, drawn, residual_block

on_gpus = pytest.mark.backend("rocm", "cuda")


@pytest.fixture
def block(support):
    return residual_block(support)[0]


def inputs(support, count):
    return [drawn(support, *SHAPE, seed=seed) for seed in range(count)]


def test_no_call_overwrites_an_earlier_result(support, block):
    """With this many addresses, a GPU gives up having a graph for each."""
    xs = inputs(support, 12)
    program = support.compile(block, xs[0])
    assert_same([program(x) for x in xs], [block(x) for x in xs])


def test_written_arguments_may_move_between_calls(support):
    def double(packed, gapped):
        return [support.transform(each, scale=2, out=each) for each in (packed, gapped)]

    pairs = [(put(support, at, (2,)), put(support, at, (4,))) for at in range(12)]
    program = support.compile(double, pairs[0][0], pairs[0][1][::2])
    for at, (packed, whole) in enumerate(pairs):
        results = program(packed, whole[::2])
        assert [each.numpy().tolist() for each in (packed, *results)] == [[2 * at] * 2] * 3
        assert whole.numpy().tolist() == [2 * at, at] * 2


@pytest.mark.backend("rocm")
@pytest.mark.skipif(not control.is_active(), reason=control.SKIP_REASON)
@pytest.mark.parametrize("freeze", [True, False])
def test_a_steady_call_is_one_launch_without_allocating_or_waiting(support, block, freeze):
    x = drawn(support, *SHAPE)
    program = checked(support, block, x, freeze=freeze)
    assert len(program.steps) > 1
    program(x)
    before = control.counters()
    program(x)
    after = control.counters()
    assert after.launches == before.launches + 1
    assert (after.allocations, after.waits) == (before.allocations, before.waits)


def test_results_go_to_out_whatever_its_strides(support):
    def function(x):
        return support.activate(x, "relu"), support.transform(x[::-1], scale=2)

    x, packed, wide = put(support, [-1, 2]), put(support, [0, 0]), put(support, [9] * 4)
    program = support.compile(function, x)
    first, second = program(x, out=(packed, None))
    assert first is packed
    assert [first.numpy().tolist(), second.numpy().tolist()] == [[0, 2], [4, -2]]
    program(x, out=(x, wide[::2]))
    assert [x.numpy().tolist(), wide.numpy().tolist()] == [[0, 2], [4, 9, -2, 9]]


def test_each_target_gets_its_own_result_whichever_others_are_allocated(support):
    def function(x):
        return {"a": support.activate(x, "relu"), "b": (None, support.transform(x, scale=2))}

    x, y, z = put(support, [-1, 2]), put(support, [0, 0]), put(support, [0, 0])
    program, expected = support.compile(function, x), function(x)
    for out in (y, None), (None, y), {"b": (None, y), "a": z}, {"b": None, "a": y}:
        assert_same(program(x, out=out), expected)  # the next call gets the same new address
    assert program(x, out={"b": (None, y), "a": z})["a"] is z
    for out in {"a": y}, {"a": y, "c": z}, {"a": y, "b": z}, {"a": y, "b": (z, None)}:
        with pytest.raises(dnn.InvalidArgumentError, match=r"form {'a': 0, 'b': \(None, 1\)}"):
            program(x, out=out)


def test_frozen_constants_are_copied_and_live_ones_are_read_in_each_call(support):
    (block, w, norm), x = residual_block(support), drawn(support, *SHAPE)
    frozen, live = (support.compile(block, x, freeze=freeze) for freeze in (True, False))
    before = block(x)
    assert_same([frozen(x), live(x)], [before, before])
    for each in w, norm.variance:
        support.transform(each, scale=3, out=each)
    assert_same([frozen(x), live(x)], [before, block(x)])
    assert (frozen.constant_bytes >= w.nbytes, live.constant_bytes) == (True, 0)


def test_a_program_keeps_neither_frozen_originals_nor_its_arguments_and_results(support):
    (block, w, norm), x = residual_block(support), drawn(support, *SHAPE)
    program, expected = support.compile(block, x), block(x)
    y = program(x)
    watched = [weakref.ref(each.memory) for each in (w, norm.mean, x, y)]
    del block, w, norm, x, y
    gc.collect()
    assert [each() for each in watched] == [None] * 4
    assert_same(program(drawn(support, *SHAPE)), expected)


def test_programs_for_other_shapes_share_constants_until_those_are_written(support):
    ledger = Ledger(support.device)
    support = dnn.get_backend(support.name, config=dnn.Config(), allocator=ledger)
    block, w, _ = residual_block(support)
    first, lent = support.compile(block, spec(*SHAPE)), dict(ledger.lent)
    second = support.compile(block, spec(1, *SHAPE[1:]), share=first)
    assert ledger.lent == lent
    x = drawn(support, 1, *SHAPE[1:])
    del first
    assert_same(second(x), block(x))
    support.transform(w, scale=3, out=w)
    checked(support, block, x, share=second)


def test_what_other_settings_derived_is_not_shared(reference):
    w, ledger = drawn(reference, 4), Ledger(reference.device)
    support = dnn.get_backend("reference", config=dnn.Config(), allocator=ledger)

    def compiled(support, share=None):
        def function(x):
            return support.elementwise("add", x, support.softmax(w))

        return support.compile(function, w, share=share)

    first = compiled(support)
    programs = [compiled(each, first) for each in (support, support.with_config(allow_tf32=True))]
    assert (len(programs), len(ledger.lent)) == (2, 2)


@on_gpus
def test_a_program_on_another_device_cannot_be_shared(support, reference):
    with pytest.raises(dnn.InvalidArgumentError, match="share is on host"):
        support.compile(lambda x: x, spec(2), share=reference.compile(lambda x: x, spec(2)))


def test_temporaries_share_one_block_by_lifetime(support):
    def function(x):
        for _ in range(8):
            x = support.softmax(x)
        return x

    x = drawn(support, 64, 64)
    program = checked(support, function, x)
    own = max(plan.scratch_bytes for plan in program.steps)
    assert program.memory_bytes == program.scratch_bytes == 2 * x.nbytes + own


def test_scratch_may_be_the_callers(support, block):
    x, ledger = drawn(support, *SHAPE), Ledger(support.device)
    program = support.compile(block, x)
    buffer = support.device.empty((program.scratch_bytes,), "uint8")
    assert_same([program(x, scratch=ledger), program(x, scratch=buffer)], [block(x)] * 2)
    assert (len(ledger.asked), ledger.lent) == (1, {})


def test_threads_share_a_program_on_their_own_streams(support, block):
    xs = inputs(support, 4)
    program = support.compile(block, xs[0])

    def work(x):
        stream = support.device.create_stream()
        return [program(x, stream=stream) for _ in range(3)]

    with concurrent.futures.ThreadPoolExecutor(len(xs)) as pool:
        results = list(pool.map(work, xs))
    assert_same(results, [[block(x)] * 3 for x in xs])


def test_other_threads_run_eagerly_while_one_traces(reference):
    constant, seen = put(reference, [-1, 2]), []

    def function(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(reference.activate, constant, "relu").result().numpy().tolist())
        return x

    reference.compile(function, constant)
    assert seen == [[0, 2]]


@pytest.mark.parametrize("freeze", [True, False])
def test_a_capture_records_a_program_and_keeps_it_alive(support, block, freeze):
    x, other = inputs(support, 2)
    program = support.compile(block, x, freeze=freeze)
    with support.device.capture() as graph:
        y = program(x)
        with pytest.raises(dnn.CaptureError, match="compiling"):
            support.compile(block, x)
    del program
    gc.collect()
    support.transform(other, out=x)
    graph.replay()
    assert_same(y, block(other))


@on_gpus
def test_a_frameworks_capture_records_a_program(support, block):
    device, graphs, (x, other) = support.device, [], inputs(support, 2)
    program, theirs = support.compile(block, x), device.create_stream()
    stream = device.wrap_stream(theirs.handle)
    y, scratch = device.empty(program.results[0]), device.empty((program.scratch_bytes,), "uint8")
    program(x, out=y, stream=stream, scratch=scratch)
    with framework_capture(device, theirs.handle, graphs):
        with pytest.raises(dnn.CaptureError, match="our allocator"):
            program(x, stream=stream)
        program(x, out=y, stream=stream, scratch=scratch)
    support.transform(other, out=x)
    device.synchronize()
    replay_framework_graph(device, *graphs, theirs.handle)
    assert_same(y, block(other))


@on_gpus
def test_a_step_on_the_host_runs_between_the_others(support):
    support = support.with_config(rules=[{"operation": "pool", "run_on": "reference"}])
    x = drawn(support, *SHAPE)
    program = checked(support, residual_block(support)[0], x)
    assert "under rule 1" in program.explain()
    with support.device.capture(), pytest.raises(dnn.CaptureError, match="host"):
        program(x)


def test_arrays_of_other_libraries_are_arguments_constants_and_targets(reference):
    w, x, y = np.ones((2, 3), np.float32), np.ones((1, 3), np.float32), np.empty((1, 2), np.float32)
    program = reference.compile(lambda x: reference.linear(x, w), x, freeze=False)
    w *= 2
    program(x, out=y)
    assert y.tolist() == [[6, 6]]


@on_gpus
def test_a_live_constant_is_borrowed_as_often_as_in_the_eager_calls(support):
    x, raw, imported = put(support, [1]), Foreign(put(support, [2])), Foreign(put(support, [3]))
    tensor = support.device.as_tensor(imported)

    def function(x):
        return support.elementwise("add", support.elementwise("add", x, raw), tensor)

    program = support.compile(function, x, freeze=False)
    for call in function, program:
        raw.streams, imported.streams = [], []
        assert call(x).numpy().tolist() == [6]
        assert (len(raw.streams), len(imported.streams)) == (1, 0)


def test_a_program_outlives_its_backend_but_can_plan_nothing_more(support):
    x, wide = put(support, [-1, 2]), put(support, [9] * 4)
    with support.with_config() as closing:
        program = closing.compile(lambda x: closing.activate(x, "relu"), x)
    assert program(x).numpy().tolist() == [0, 2]
    with pytest.raises(dnn.InvalidArgumentError, match="backend is closed"):
        program(x, out=wide[::2])


def test_a_call_that_does_not_fit_is_refused_before_any_work(reference):
    live = put(reference, 1, (4,))

    def function(total, x):
        reference.elementwise("add", total, live, out=total)
        return reference.activate(x, "relu"), reference.softmax(reference.softmax(x))

    total, x, y = (put(reference, 1, (4,)) for _ in range(3))
    program, wide = reference.compile(function, total, x, freeze=False), put(reference, 1, (8,))
    for arguments, options, message in [
        ([total], {}, r"takes 2 argument\(s\), not 1"),
        ([total, wide], {}, "argument 1"),
        ([total, wide[::2]], {}, "argument 1"),
        ([total, put(reference, 1, (4,), "float64")], {}, "argument 1"),
        ([total, "x"], {}, "argument 1"),
        ([total, total], {}, "argument 0 is written, and overlaps argument 1"),
        ([live, x], {}, "argument 0 is written, and overlaps constant"),
        ([total, x], {"out": y}, "each of the 2 result"),
        ([total, x], {"out": (y, y)}, r"out \(result 1\) is written, and overlaps"),
        ([total, x], {"out": (wide, None)}, r"out \(result 0\)"),
        ([total, x], {"out": (y[:1].broadcast_to((4,)), None)}, "overlaps itself"),
        ([total, x], {"scratch": y[:1]}, "scratch"),
        ([total, x], {"stream": 3.5}, "stream"),
    ]:
        with pytest.raises(dnn.InvalidArgumentError, match=message):
            program(*arguments, **options)
    assert total.numpy().tolist() == [1] * 4
