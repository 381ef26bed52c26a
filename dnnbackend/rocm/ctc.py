"""MIOpen's CTC loss. Our own kernels compute the parts of the result that it cannot."""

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
        apply_softmax = True
        handle.miopen.miopenSetCTCLossDescriptor(
            self._descriptor, DATA_TYPES[float32], problem.blank, apply_softmax
        )
        self._finish = CtcKernels(handle.device, problem)

    def scratch_bytes(self, longest: int) -> int:
        """The scratch for labels up to this length. MIOpen uses it first, then our kernels."""
        steps, batch, _ = self._problem.logits.shape
        label = numpy.arange(max(longest, 1)) % 2  # feasible, as it has no repeats
        lengths = numpy.full(batch, len(label)), numpy.full(batch, steps)
        targets = _host_arrays(CtcTargets(numpy.tile(label, batch), *lengths))
        handle, logits = self._handle, self._logits
        arguments = handle, logits, logits, *targets, CTCLossAlgo.DETERMINISTIC, self._descriptor
        miopen_bytes = queried_size(handle.miopen.miopenGetCTCLossWorkspaceSize, *arguments)
        return max(miopen_bytes, CtcKernels.scratch_bytes(self._problem, longest))

    def enqueue(self, call: Call, targets: CtcTargets) -> None:
        """Enqueues MIOpen's call, without our finishing kernels."""
        # MIOpen copies the labels to the workspace immediately, while earlier work on the stream
        # may still be using that memory.
        call.stream.synchronize()
        with self._handle.on(call.stream):
            self._handle.miopen.miopenCTCLoss(
                *(self._handle, self._logits, call.logits.pointer, *_host_arrays(targets)),
                *(call.loss.pointer, self._logits, call.gradient.pointer),
                *(CTCLossAlgo.DETERMINISTIC, self._descriptor),
                *(call.scratch.pointer, call.scratch.nbytes),
            )

    def __call__(self, call: Call) -> None:
        # MIOpen fails the whole batch for one infeasible sample, and needs at least one label in
        # each. Such samples are replaced by placeholders, and our kernels compute their results.
        supported = call.targets.feasible & (call.targets.label_lengths > 0)
        if supported.any():
            non_blank = 1 if self._problem.blank == 0 else 0
            self.enqueue(call, with_stand_ins(call.targets, supported, non_blank))
        self._finish(call, done=supported)


# MIOpen sums gradients with atomics, despite the name DETERMINISTIC. Its maxima skip NaN.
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
    # No float16: MIOpen would keep its scores in that type. A placeholder needs a non-blank class.
    if problem.dtype == float32 and problem.logits.shape[2] > 1:
        yield _runner(prepare=partial(_prepare, handle, problem))
