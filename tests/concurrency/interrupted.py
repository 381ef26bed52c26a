"""Interrupts a scenario at each of its lines in turn, and prints how many interrupts landed."""

import faulthandler
import itertools
import math
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import threadpoolctl
from numpy.testing import assert_array_equal

import dnnbackend as dnn
from dnnbackend.reference.fast import blas, blocks, shares, threads
from tests.concurrency.lines import at_visit, visits
from tests.helpers import get, put

CONV, POOLING = dnn.ConvolutionDescriptor(padding=1), dnn.PoolingDescriptor("max", 2)
LIBRARIES = threadpoolctl.ThreadpoolController()
working = set()  # the helper threads that are at work


def integers(support, seed, *shape):
    """Every algorithm sums these exactly."""
    return put(support, (np.arange(math.prod(shape)) ** 2 + seed) % 7 - 3, shape)


def use_slow_helpers():
    """Small problems get threads, and those are still at work when the caller is done."""
    threadpoolctl.threadpool_limits(2)
    threads.thread_count = blas.thread_count = lambda: 2
    shares.FEWEST_FLOPS, shares.FEWEST_SAMPLES = 0, 1
    blocks.BLOCK_ELEMENTS, blocks.FEWEST_FOR_THREADS = 100, 0
    in_threads, main = threads.in_threads, threading.get_ident()

    def slowly(work, *arguments):
        def late(item):
            if (thread := threading.get_ident()) == main:
                time.sleep(0.0005)  # so that a helper gets an item
                return work(item)
            working.add(thread)
            time.sleep(0.002)
            result = work(item)
            working.remove(thread)
            return result

        return in_threads(late, *arguments)

    threads.in_threads = blocks.in_threads = slowly


def in_threads(support):
    use_slow_helpers()
    w = integers(support, 0, 2, 2, 3, 3)

    def run(seed):
        x = integers(support, seed, 2, 2, 6, 6)
        y = support.convolve(x, w, CONV, algorithm="gemm_in_threads")
        return get(support.activate(y, "relu"))

    return run


def on_streams(support):
    w, side = integers(support, 0, 2, 2, 3, 3), support.device.create_stream()

    def run(seed):
        x = support.convolve(integers(support, seed, 2, 2, 6, 6), w, CONV)
        x = support.convolve(x, w, CONV, stream=side)
        y = support.pool(x, POOLING)
        return get(support.pool_backward(x, y, y, POOLING, stream=side))

    return run


def capturing(support):
    def run(seed):
        x = integers(support, seed, 8)
        support.activate(x, "relu")
        with support.device.capture() as graph:
            y = support.activate(x, "relu")
        graph.replay()
        return get(y)

    return run


def planning(support):
    w = integers(support, 0, 2, 2, 3, 3)
    x = integers(support, 0, 1, 2, 5, 5).spec

    def run(seed):
        fresh = support.with_config(denied_algorithms=["winograd*"])
        plan = fresh.plan(fresh.problem("convolve", x, w, CONV))
        return get(plan(integers(support, seed, *x.shape), w))

    return run


def tuning(support):
    limits = itertools.count(10**9)  # each is part of a new record's key

    def run(seed):
        fresh = support.with_config(algorithm_mode="find", scratch_limit=next(limits))
        return get(fresh.activate(integers(support, seed, 8), "relu"))

    return run


def process_state():
    return (
        np.geterr(),
        np.getbufsize(),
        [each["num_threads"] for each in LIBRARIES.info()],
        os.fstat(2).st_ino,
    )


def interrupt():
    raise KeyboardInterrupt


def main(backend, scenario, folder):
    config = dnn.Config(tuning_dir=folder, find_time_limit=0)
    support = dnn.get_backend(backend, config=config)
    run = globals()[scenario](support)
    _, expected, state, landed = run(1), run(2), process_state(), 0
    sys.unraisablehook = lambda unraisable: None  # Python drops an interrupt in a finalizer
    for visit in visits(lambda: run(1), last_too=scenario not in ("planning", "tuning")):
        faulthandler.dump_traceback_later(30, exit=True)
        try:
            at_visit(visit, lambda: run(1), interrupt)
        except KeyboardInterrupt:
            landed += 1
            assert not working, visit
            assert threading.enumerate() == [threading.current_thread()], visit
            assert os.fstat(2).st_ino == state[-1], visit
        assert process_state() == state, visit
        assert_array_equal(run(2), expected, str(visit))
    with ThreadPoolExecutor(1) as other_thread:  # no lock was left held
        assert_array_equal(other_thread.submit(run, 2).result(), expected)
    print(landed)


if __name__ == "__main__":
    main(*sys.argv[1:])
