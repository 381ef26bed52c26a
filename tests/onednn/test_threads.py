"""OpenMP's threads: the usual variable, PyTorch's setting, Python's threads, and forks."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnbackend as dnn

pytestmark = pytest.mark.backend("onednn")

PRELUDE = """
import os, signal, numpy as np

def convolve(channels=32):
    import dnnbackend as dnn
    global support
    support = globals().get("support") or dnn.get_backend("onednn")
    x, w = np.ones((2, channels, 30, 30), "f4"), np.ones((32, channels, 3, 3), "f4")
    assert (support.convolve(x, w, dnn.ConvolutionDescriptor()).numpy() == 9 * channels).all()

def workers():
    return len(os.listdir("/proc/self/task"))

def in_child(function):
    if not os.fork():
        signal.alarm(20)
        function()
        os._exit(0)
    assert os.wait()[1] == 0
"""


def printed(code, threads=3, **variables):
    limits = {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
    environment = os.environ | limits | {"OMP_WAIT_POLICY": "passive"} | variables
    command = sys.executable, "-uc", PRELUDE + textwrap.dedent(code)
    return subprocess.check_output(command, env=environment, text=True, timeout=120).split()


@pytest.mark.parametrize("threads", [1, 3])
def test_it_obeys_omp_num_threads(support, threads):
    assert printed("convolve(); print(workers())", threads) == [str(threads)]


@pytest.mark.parametrize(
    ("variable", "value", "threads"),
    [("OMP_THREAD_LIMIT", "2", 2), ("OMP_MAX_ACTIVE_LEVELS", "0", 1), ("OMP_DYNAMIC", "true", 5)],
)
def test_it_gets_every_thread_that_it_divides_its_work_among(support, variable, value, threads):
    code = """
        import dnnbackend as dnn
        a, b = np.ones((200, 300), "f4"), np.ones((300, 400), "f4")
        print((dnn.get_backend("onednn").matmul(a, b).numpy() == 300).all(), workers())
    """
    is_right, workers = printed(code, 5, **{variable: value})
    assert is_right == "True"
    assert int(workers) <= threads


def test_without_the_library_a_fork_leaves_pytorchs_threads_alone():
    pytest.importorskip("torch")
    code = """
        import importlib.metadata, torch, dnnbackend as dnn
        importlib.metadata.files = lambda name: None
        print(dnn.get_backend("auto", dlpack_type=1).name)
        torch.ones(1 << 20).exp()
        before = set(os.listdir("/proc/self/task"))
        in_child(lambda: None)
        print(before == set(os.listdir("/proc/self/task")))
    """
    assert printed(code, DNNBACKEND_ONEDNN_LIBRARY="") == ["reference", "True"]


def test_a_forked_child_runs_old_and_new_plans_with_all_its_threads(support):
    code = """
        convolve()
        in_child(lambda: (convolve(), convolve(16), print(workers()), in_child(convolve)))
        convolve()
    """
    assert printed(code) == ["3"]


def test_a_child_that_was_forked_before_the_import_computes_alone(support):
    pytest.importorskip("torch")
    code = """
        import torch
        torch.set_num_threads(3)
        torch.ones(1 << 20).exp()

        def child():
            convolve()
            print(workers())
            support.library.threads.run(3, convolve)  # as for a plan that needs its three

        in_child(child)
    """
    assert printed(code) == ["1"]


def test_a_plan_follows_pytorchs_number_of_threads(support):
    pytest.importorskip("torch")
    code = """
        import torch
        convolve()
        torch.set_num_threads(1)
        in_child(lambda: (convolve(), print(workers(), torch.get_num_threads())))
        torch.set_num_threads(5)
        convolve()
        print(torch.get_num_threads())
    """
    assert printed(code) == ["1", "1", "5"]


def test_the_adapter_has_pytorchs_number_of_threads_in_a_new_thread(support):
    pytest.importorskip("torch")
    code = """
        import threading, torch, dnnbackend.torch
        torch.set_num_threads(1)
        layer, x = dnnbackend.torch.convert(torch.nn.Conv2d(32, 32, 3)), torch.ones(2, 32, 30, 30)
        before = workers()
        threading.Thread(target=lambda: (layer(x), print(workers() - before))).start()
    """
    assert printed(code, DNNBACKEND_BACKEND="onednn") == ["1"]


def test_threads_share_a_plan(support):
    w, conv = np.ones((8, 8, 3, 3), "f4"), dnn.ConvolutionDescriptor()

    def is_right(value):
        x = np.full((1, 8, 40, 40), value, "f4")
        return all((support.convolve(x, w, conv).numpy() == 72 * value).all() for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(8)))


def test_float32_is_strict_whatever_onednns_variable_says(support):
    code = """
        import dnnbackend as dnn
        a, b = np.full((64, 64), 1 + 2**-12, "f4"), np.eye(64, dtype="f4")
        print((dnn.get_backend("onednn").matmul(a, b, algorithm="onednn").numpy() == a).all())
    """
    assert printed(code, ONEDNN_DEFAULT_FPMATH_MODE="BF16") == ["True"]
