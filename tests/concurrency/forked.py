"""Forks while another thread stands in each `with` block in turn, and counts the children."""

import faulthandler
import itertools
import linecache
import os
import sys
import threading
import time
import traceback
import warnings

import numpy as np

import dnnbackend as dnn
from tests.concurrency.lines import at_visit, visits

SIZES = itertools.count(1)


def work(support):
    """A new problem each time, which is tuned and stored, and then captured on two streams."""
    x = np.ones(next(SIZES), np.float32)
    with support.device.create_stream() as stream:
        y = support.activate(x, "relu", stream=stream)
    with support.device.capture() as graph:
        z = support.activate(y, "relu")
    graph.replay()
    assert (z.numpy() == x).all()


def child(support):
    faulthandler.dump_traceback_later(20, exit=True)
    try:
        work(support)
        failures = []
        threading.excepthook = failures.append
        thread = threading.Thread(target=work, args=[support])  # it may get the lost thread's id
        thread.start()
        thread.join()
        assert not failures
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def fork_at(visit, support):
    """Whether the thread came to that line."""
    stands, may_go_on, came = threading.Event(), threading.Event(), []

    def stand():
        came.append(True)
        stands.set()
        may_go_on.wait()

    def run():
        try:
            at_visit(visit, lambda: work(support), stand)
        finally:
            stands.set()

    thread = threading.Thread(target=run)
    thread.start()
    stands.wait()
    if not (process := os.fork()):
        child(support)
    status = os.waitpid(process, 0)[1]
    may_go_on.set()
    thread.join()
    assert status == 0, visit
    return bool(came)


def fork_during_the_first_import():
    importing = threading.Event()

    def stand(frame, event, argument):
        if frame.f_globals["__name__"] == "dnnbackend.reference.support" and not importing.is_set():
            importing.set()
            time.sleep(0.2)

    def open_backend():
        sys.settrace(stand)
        dnn.get_backend("reference")

    threading.Thread(target=open_backend).start()
    assert importing.wait(20)
    if not (process := os.fork()):
        faulthandler.dump_traceback_later(20, exit=True)
        child(dnn.get_backend("reference"))
    assert os.waitpid(process, 0)[1] == 0


def starts_a_with_block(file, number):
    return linecache.getline(file, number - 1).lstrip().startswith("with ")


def main(folder):
    warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about fork with threads
    fork_during_the_first_import()
    config = dnn.Config(algorithm_mode="find", find_time_limit=0, tuning_dir=folder)
    support = dnn.get_backend("reference", config=config)
    modules = set(sys.modules)
    work(support)
    assert set(sys.modules) == modules, "a child would find a module's import lock held"
    every = visits(lambda: work(support))
    chosen = [visit for visit in every if starts_a_with_block(*visit[0])]
    print(sum(fork_at(visit, support) for visit in chosen))


if __name__ == "__main__":
    main(*sys.argv[1:])
