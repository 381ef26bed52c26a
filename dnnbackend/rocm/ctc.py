"""MIOpen's CTC loss. Our own kernels finish what it leaves."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy

from dnnbackend.errors import LibraryError, UnsupportedError
from dnnbackend.gpu.arguments import queried_size
from dnnbackend.gpu.kernels.ctc import CtcKernels, by_longest_label, with_stand_ins
from dnnbackend.ops.ctc import CtcProblem, CtcTargets
from dnnbackend.ops.problem import INDEX_LIMIT
from dnnbackend.planning.runner import Call, Runner, Trait
from dnnbackend.rocm.api import CTCLossAlgo, Status
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import DATA_TYPES, describe_array
from dnnbackend.runtime.dtypes import float32


def _host_arrays(targets: CtcTargets) -> list[Any]:
    arrays = targets.labels, targets.label_lengths, targets.input_lengths
    return [numpy.ctypeslib.as_ctypes(numpy.array(each, numpy.int32)) for each in arrays]


class Ctc:
    def __init__(self, handle: Handle, problem: CtcProblem) -> None:
        self._handle, self._problem = handle, problem
        self._logits = describe_array(handle, problem.logits.shape, float32)
        self._descriptor = handle.create("CTCLossDescriptor")
        handle.miopen.miopenSetCTCLossDescriptor(
            self._descriptor, DATA_TYPES[float32], problem.blank, True
        )
        self._finish = CtcKernels(handle.device, problem)

    def scratch_bytes(self, longest: int) -> int:
        """Enough for any labels up to this length. MIOpen and our kernels use it in turn."""
        steps, batch, _ = self._problem.logits.shape
        label = numpy.arange(max(longest, 1)) % 2  # feasible, as it has no repeats
        lengths = numpy.full(batch, len(label)), numpy.full(batch, steps)
        targets = _host_arrays(CtcTargets(numpy.tile(label, batch), *lengths))
        handle, logits = self._handle, self._logits
        arguments = handle, logits, logits, *targets, CTCLossAlgo.DETERMINISTIC, self._descriptor
        theirs = queried_size(handle.miopen.miopenGetCTCLossWorkspaceSize, *arguments)
        return max(theirs, CtcKernels.scratch_bytes(self._problem, longest))

    def enqueue(self, call: Call, targets: CtcTargets) -> None:
        """MIOpen's part alone."""
        # It copies the labels to the workspace at once, while earlier work may yet use that memory.
        call.stream.synchronize()
        with self._handle.on(call.stream):
            self._handle.miopen.miopenCTCLoss(
                *(self._handle, self._logits, call.logits.pointer, *_host_arrays(targets)),
                *(call.loss.pointer, self._logits, call.gradient.pointer),
                *(CTCLossAlgo.DETERMINISTIC, self._descriptor),
                *(call.scratch.pointer, call.scratch.nbytes),
            )

    def __call__(self, call: Call) -> None:
        # One infeasible sample would fail the batch, and its recursion needs at least one label.
        taken = call.targets.feasible & (call.targets.label_lengths > 0)
        if taken.any():
            self.enqueue(call, with_stand_ins(call.targets, taken, int(self._problem.blank == 0)))
        self._finish(call, done=taken)


# It sums gradients with atomics, whatever its algorithm is called. Its maxima skip NaN.
_runner = partial(Runner, "miopen", deterministic=False, traits=[Trait.NON_FINITE])


def _prepare(handle: Handle, problem: CtcProblem) -> Runner:
    ctc = Ctc(handle, problem)
    try:
        most = ctc.scratch_bytes(longest=problem.logits.shape[0])
    except LibraryError as error:
        if error.status != Status.BAD_PARM:
            raise
        raise UnsupportedError("its workspace may exceed the device's memory") from error
    if most // float32.itemsize >= INDEX_LIMIT:
        raise UnsupportedError("its workspace may exceed what MIOpen's 32 bits can count")
    return _runner(ctc, scratch_bytes=most, scratch_for=by_longest_label(ctc.scratch_bytes))


def runners(handle: Handle, problem: CtcProblem) -> Iterator[Runner]:
    # Not float16, in which it would keep its scores. A stand-in needs a class besides the blank.
    if problem.dtype == float32 and problem.logits.shape[2] > 1:
        yield _runner(prepare=partial(_prepare, handle, problem))
