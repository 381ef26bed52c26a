"""Allocators that fail, many shapes, and many threads."""

import contextlib
import gc
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

import dnnbackend as dnn
from dnnbackend.binding import live_objects
from dnnbackend.conformance.bounds import allowed
from dnnbackend.conformance.check import oracle_inputs
from dnnbackend.conformance.compare import compare
from dnnbackend.conformance.fenced import Fenced
from dnnbackend.conformance.launching import trials
from dnnbackend.reference.formulas import evaluate
from tests.helpers import CASES, Ledger, get, put, randn, unit_norm
from tests.hipsim import control

CONV = dnn.ConvolutionDescriptor(padding=1)


def fails_at(nth):
    """The retry fails too, or the failure would never show."""
    return lambda nbytes, asked: asked in (nth, nth + 1)


@pytest.mark.parametrize("operation", CASES)
def test_a_failed_allocation_gives_the_answer_or_an_error_and_leaks_nothing(support, operation):
    ledger = Ledger(support.device)
    lender = dnn.get_backend(support.name, config=dnn.Config(), allocator=ledger)

    @settings(max_examples=max(settings().max_examples // 10, 2))
    @given(CASES[operation])
    def survives(case):
        ledger.refuses, arrays = lambda nbytes, asked: False, case.arrays()
        inputs = oracle_inputs(case, arrays)
        expected = evaluate(case.problem, inputs)
        offered = list(trials(lender, case, arrays))
        if not offered or case.data == "non_finite":
            return
        bounds = allowed(
            case, inputs, expected, frozenset().union(*(t.plan.traits for t in offered))
        )
        problem, held = offered[0].plan.problem, dict(ledger.lent)
        plan, names = lender.plan(problem), [*problem.input_names]
        names += problem.output_names if set(problem.updated) & set(problem.output_names) else []

        def attempt(refuses, **options):
            """Whether the call succeeded."""
            tensors = {
                n: Fenced(support.device, problem.operands[n], offered[0].arrays[n]).tensor
                for n in names
            }
            values = offered[0].values if "reserve" in offered[0].values else case.fresh_values()
            ledger.refuses, ledger.asked = refuses, []
            try:
                returned = plan(*tensors.values(), **values, **options)
            except dnn.OutOfMemoryError:
                for name, tensor in tensors.items():
                    assert_array_equal(get(tensor), offered[0].arrays[name].astype(float))
                return False
            results = returned if isinstance(returned, tuple) else [returned]
            tensors |= zip(problem.op.outputs, results, strict=False)
            for name, want in expected.items():
                compare(name, tensors[name].numpy(), want, bounds[name])
            return True

        refusing = Ledger(support.device, lambda nbytes, asked: True)
        assert attempt(lambda nbytes, asked: False, scratch=refusing) or plan.scratch_bytes
        for nth in itertools.count():
            succeeded = attempt(fails_at(nth))
            assert ledger.lent == held
            if len(ledger.asked) <= nth:
                assert succeeded
                break

    survives()


def test_running_out_frees_the_caches_and_retries(support, monkeypatch):
    device, failures = support.device, [dnn.OutOfMemoryError(1)]
    support, x, pooling = (
        support.with_config(),
        put(support, randn(2, 2, 4, 4)),
        dnn.PoolingDescriptor("max", 2),
    )
    for _ in range(2):
        y = support.pool(x, pooling)
        support.pool_backward(x, y, y, pooling)
    assert device.allocator.cached_bytes
    assert support.pooling_cache.stats.entries == (not device.is_host)

    def allocate(nbytes, real=device.raw_allocate):
        if failures:
            raise failures.pop()
        return real(nbytes)

    monkeypatch.setattr(device, "raw_allocate", allocate)
    kept = device.empty((7_654_321,), "uint8")
    assert (kept.nbytes, failures) == (7_654_321, [])
    assert (device.allocator.cached_bytes, support.pooling_cache.stats.entries) == (0, 0)


@pytest.mark.backend("rocm")
@pytest.mark.skipif(not control.is_active(), reason=control.SKIP_REASON)
@pytest.mark.parametrize("mode", ["immediate", "find"])
def test_each_hip_allocation_may_fail(support, reference, mode, tmp_path):
    arrays = np.rint(randn(2, 4, 6, 6)), np.rint(randn(4, 4, 3, 3))
    want, (x, w) = get(reference.convolve(*arrays, CONV)), (put(support, array) for array in arrays)
    for nth in itertools.count(1):
        fresh = support.with_config(algorithm_mode=mode, tuning_dir=tmp_path / str(nth))
        gc.collect()
        support.device.free_caches()
        before = control.counters()
        with control.failing_allocation(nth), contextlib.suppress(dnn.OutOfMemoryError):
            assert_array_equal(get(fresh.convolve(x, w, CONV)), want)
        made = control.counters().allocations - before.allocations
        assert_array_equal(get(fresh.convolve(x, w, CONV)), want)
        fresh.close()
        assert control.counters().live_allocations == before.live_allocations
        if made < nth:
            break
    assert nth > 1


def test_scratch_use_can_be_read_and_limited(reference):
    x, w, pool = randn(2, 4, 6, 6), randn(4, 4, 3, 3), dnn.CachingAllocator(reference.device)
    needed = reference.plan(reference.problem("convolve", x, w, CONV)).scratch_bytes
    reference.convolve(x, w, CONV, scratch=pool)
    assert pool.current_bytes == 0
    assert needed <= pool.peak_bytes <= 1.125 * needed
    pool.reset_peak()
    reference.with_config(scratch_limit=0).convolve(x, w, CONV, scratch=pool)
    assert pool.peak_bytes == 0


def test_ever_new_shapes_leave_memory_bounded(support, monkeypatch):
    """With small caches, a few hundred shapes do. benchmarks/many_shapes.py runs 10,000."""
    for module in "planning.planner", "planning.dispatch", "cuda.selection":
        monkeypatch.setattr(f"dnnbackend.{module}.PLAN_CACHE_ENTRIES", 32)
    count = 600
    fresh = dnn.get_backend(support.name, config=dnn.Config())
    flat, w = put(support, 1, (200 * count,)), put(support, 1, (1, 1, 1, 1))

    def usage(sizes):
        for size in sizes:
            fresh.convolve(
                flat[: 7 * size].reshape((1, 1, 7, size)), w, dnn.ConvolutionDescriptor()
            )
        support.device.synchronize()
        gc.collect()
        # Python itself keeps up to 4,096 of the names given to getattr, by their chance addresses.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        pool = support.device.allocator
        return (
            sys.getallocatedblocks(),
            sum(live_objects.values()),
            pool.current_bytes + pool.cached_bytes,
        )

    support.device.free_caches()
    # All sizes are over 256: Python allocates no smaller integer, so those would look cheaper.
    early, late = (usage(range(first, first + count // 2)) for first in (count // 2, count))
    assert late[0] - early[0] < count // 2  # less than one small object for each new shape
    assert late[1] <= early[1] + 16
    assert late[2] - early[2] < 20 * 28 * count


@pytest.mark.parametrize("mode", ["immediate", "find"])
def test_eight_threads_on_eight_streams_get_their_serial_results(support, mode, tmp_path):
    rnn, pooling = dnn.RnnDescriptor("gru", 4, 4), dnn.PoolingDescriptor("max", 2)
    w, params = put(support, randn(1, 1, 3, 3)), put(support, randn(rnn.parameter_count))
    shared = support.with_config(algorithm_mode=mode, tuning_dir=tmp_path, deterministic=True)

    def work(index, rounds):
        results = []
        with support.device.create_stream() as stream:
            on = {"stream": stream}
            x = support.device.to_device(
                randn(*[(1, 1, 4, 4), (2, 1, 5, 5)][index % 2], seed=index), **on
            )
            for _ in range(rounds):
                y = shared.batch_norm_training(
                    shared.convolve(x, w, CONV, **on), unit_norm(support, (1,)), **on
                ).y
                pooled = shared.pool(y, pooling, **on)
                dy = shared.pool_backward(y, pooled, pooled, pooling, **on)
                steps = shared.transform(dy[0, :, :4, :4].permute((1, 0, 2)), **on)
                results.append(
                    shared.rnn_forward(steps, params, rnn, lengths=[1 + index % 4], **on).y
                )
            return {result.numpy().tobytes() for result in results}

    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(work, range(8), [50] * 8))
    assert together == [work(index, 1) for index in range(8)]
    assert len(set.union(*together)) == 8


def test_a_trim_waits_for_another_threads_frees(reference, monkeypatch):
    """Or else the thread's one retry could come before the memory is back."""
    device, begun, freed = reference.device, threading.Event(), []
    allocator, stream, free = dnn.CachingAllocator(device), device.default_stream, device.raw_free
    allocator.deallocate(allocator.allocate(256, stream), 256, stream)

    def slow_free(pointer):
        begun.set()
        time.sleep(0.05)
        freed.append(free(pointer))

    monkeypatch.setattr(device, "raw_free", slow_free)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(allocator.trim)
        assert begun.wait(30)
        allocator.trim()
        assert freed
