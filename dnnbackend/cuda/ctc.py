"""CTC by cuDNN for the samples that it gets right, and by our kernels for the rest."""

import ctypes
from collections.abc import Iterator
from functools import partial

import numpy

from dnnbackend.cuda import legacy
from dnnbackend.cuda.enums import CtcAlgorithm, CtcGradientMode, DataType, LossNormalization
from dnnbackend.cuda.handle import Handle
from dnnbackend.gpu.arguments import queried_size
from dnnbackend.gpu.kernels.ctc import CtcKernels, by_longest_label, with_stand_ins
from dnnbackend.ops.ctc import CtcProblem, CtcTargets
from dnnbackend.planning.runner import Call, Runner, Trait
from dnnbackend.runtime.dtypes import Array, float32
from dnnbackend.runtime.regions import Regions

LONGEST_LABEL = 255  # the limit of cuDNN's deterministic algorithm
_INTS = ctypes.POINTER(ctypes.c_int)

# cuDNN works from float32 probabilities, and one that underflows makes the loss infinite.
_runner = partial(Runner, "cudnn", deterministic=True, traits=[Trait.UNDERFLOW])


class CudnnCtc:
    """cuDNN's call without our corrections. It uses the first `scratch_bytes` of the scratch."""

    def __init__(self, handle: Handle, problem: CtcProblem) -> None:
        cudnn, (steps, batch, _) = handle.cudnn, problem.logits.shape
        longest = min(steps, LONGEST_LABEL)
        with handle.planning():
            loss, data = legacy.descriptor(cudnn, "CTCLoss"), legacy.array(cudnn, problem.logits)
            modes = LossNormalization.SOFTMAX, CtcGradientMode.ZERO
            cudnn.cudnnSetCTCLossDescriptor_v9(loss, DataType.FLOAT, *modes, longest)
            self._handle, self._data = handle, data
            self._settings = CtcAlgorithm.DETERMINISTIC, loss
            query = cudnn.cudnnGetCTCLossWorkspaceSize_v8
            self._work_bytes = queried_size(query, handle, *self._settings, data, data)
        regions = Regions()
        regions.add(self._work_bytes)
        self._table_offset = regions.add(4 * batch * (2 + longest)).offset
        self.scratch_bytes = regions.nbytes

    def __call__(self, call: Call, targets: CtcTargets) -> None:
        handle, data, scratch = self._handle, self._data, call.scratch.pointer
        parts = targets.input_lengths, targets.label_lengths, targets.labels
        table, at = numpy.concatenate(parts, dtype=numpy.int32), scratch + self._table_offset
        handle.device.raw_upload(at, table.ctypes.data, table.nbytes, call.stream.handle)
        row_bytes = table.itemsize * len(targets.input_lengths)
        integers = [ctypes.cast(at + row * row_bytes, _INTS) for row in (2, 1, 0)]
        inputs = *self._settings, data, call.logits.pointer, *integers
        outputs = call.loss.pointer, data, call.gradient.pointer, self._work_bytes, scratch
        handle.enqueue(call.stream, handle.cudnn.cudnnCTCLoss_v8, *inputs, *outputs)


def _samples_for_cudnn(targets: CtcTargets) -> Array:
    """A mask of the samples that cuDNN gets right. It gives infeasible or empty labels loss 0."""
    fit = (targets.label_lengths > 0) & (targets.label_lengths <= LONGEST_LABEL)
    return numpy.asarray(targets.feasible & fit)


def _prepare(handle: Handle, problem: CtcProblem) -> Runner:
    theirs, ours = CudnnCtc(handle, problem), CtcKernels(handle.device, problem)
    steps = problem.logits.shape[0]

    def launch(call: Call) -> None:
        targets: CtcTargets = call.targets
        done = _samples_for_cudnn(targets)
        theirs(call, targets if done.all() else with_stand_ins(targets, done))
        # cuDNN leaves the gradient unwritten past an input's length.
        if not done.all() or targets.input_lengths.min() < steps:
            ours(call, done)

    def scratch_bytes(longest: int) -> int:
        return max(theirs.scratch_bytes, CtcKernels.scratch_bytes(problem, longest))

    scratch_for = by_longest_label(scratch_bytes)
    return _runner(launch, scratch_bytes=scratch_bytes(steps), scratch_for=scratch_for)


def runners(handle: Handle, problem: CtcProblem) -> Iterator[Runner]:
    if problem.dtype == float32 and problem.blank == 0:  # cuDNN has no other blank
        yield _runner(prepare=partial(_prepare, handle, problem))
