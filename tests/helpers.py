"""What several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import dnnbackend as dnn
from dnnbackend.conformance.check import oracle_inputs
from dnnbackend.conformance.strategies import Scope, cases
from dnnbackend.reference.formulas import evaluate

KINDS = ["convolve", "convolve_backward_data", "convolve_backward_filter"]
SMALL = Scope(without=frozenset({"thin"}))
CASES = {operation: cases(operation, SMALL) for operation in dnn.DnnSupport.OPERATIONS}


def put(support, values, shape=None, dtype="float32", layout=None):
    """A tensor of these values, in `shape` if given. One value fills it."""
    array = np.asarray(values, np.float64)
    if shape is not None:
        array = np.full(shape, array) if array.ndim == 0 else array.reshape(shape)
    return support.device.to_device(array, dtype=dtype, layout=layout)


def get(tensor):
    return tensor.numpy().astype(np.float64)


def spec(*shape, dtype="float32", layout="channels_first"):
    return dnn.TensorSpec.packed(shape, dtype, layout)


def convolution(support, kind, x, w, dtype="float32", layout="channels_first", **settings):
    conv = dnn.ConvolutionDescriptor(**settings)
    y = conv.output_shape(x, w)
    x, w, y = (spec(*shape, dtype=dtype, layout=layout) for shape in (x, w, y))
    arguments = [(x, w, conv), (y, w, conv, x.shape), (x, y, conv, w.shape)]
    return support.problem(kind, *arguments[KINDS.index(kind)])


def randn(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def unit_norm(support, shape, epsilon=1e-5):
    """Scale 1, offset 0, mean 0 and variance 1."""
    return dnn.BatchNorm(*(put(support, value, shape) for value in (1, 0, 0, 1)), epsilon)


def oracle(case):
    """The oracle's inputs, in float64, and its results."""
    arrays = {n: a if n == "indices" else a.astype(np.float64) for n, a in case.arrays().items()}
    given = oracle_inputs(case, arrays)
    return given, evaluate(case.problem, given)


class Ledger(dnn.Allocator):
    """Counts what it lends, and refuses what `refuses(nbytes, how many were asked before)` says."""

    def __init__(self, device, refuses=lambda nbytes, asked: False):
        self.device, self.refuses, self.asked, self.lent = device, refuses, [], {}

    def allocate(self, nbytes, stream):
        self.asked.append(nbytes)
        if self.refuses(nbytes, len(self.asked) - 1):
            raise dnn.OutOfMemoryError(nbytes)
        pointer = self.device.allocator.allocate(nbytes, stream)
        self.lent[pointer] = nbytes
        return pointer

    def deallocate(self, pointer, nbytes, stream):
        assert self.lent.pop(pointer) == nbytes
        self.device.allocator.deallocate(pointer, nbytes, stream)


def in_child(module, *arguments):
    """The last word that a module prints. A hang, or damage to its process, stays in the child."""
    done = subprocess.run(
        [sys.executable, "-m", f"tests.{module}", *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.split()[-1]
