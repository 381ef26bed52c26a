"""CTC by our own kernels. They also compute the samples that a vendor's library cannot."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs
import numpy

from dnnbackend.gpu.device import GpuDevice
from dnnbackend.gpu.kernels.source import Kernel, blocks_for, common_macros, runner
from dnnbackend.ops.ctc import CtcProblem, CtcTargets
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.runtime.dtypes import Array

_DONE = 2  # `Status::DONE` in ctc.cu
_SAMPLE_FIELDS = 3  # of `Sample` in ctc.cu


class CtcKernels:
    """A CTC launch. It uses the first `scratch_bytes(problem, targets.longest)` of the scratch."""

    def __init__(self, device: GpuDevice, problem: CtcProblem) -> None:
        self._device, self._problem = device, problem
        steps, batch, _ = problem.logits.shape
        fields: list[float] = [*problem.logits.shape, problem.blank, *problem.loss.strides]
        fields += [0.0 if problem.zero_infeasible else math.inf]
        fields += [*problem.logits.strides, *problem.gradient.strides]
        macros = {**common_macros(problem.operands.values()), "T": problem.dtype}
        blocks = {
            "ctc_normalisers": blocks_for(steps * batch),
            "ctc_scores": blocks_for(2 * batch, 1),
            "ctc_gradient": blocks_for(problem.logits.size),
        }
        self._kernels = [
            Kernel(device, "ctc", name, macros, fields, "8Qq", count)
            for name, count in blocks.items()
        ]

    @staticmethod
    def _offsets(problem: CtcProblem, longest: int) -> list[int]:
        """The scratch offsets of the normalisers, totals, scores, samples, labels and the end."""
        steps, batch, _ = problem.logits.shape
        sizes = 8 * steps, 8, 16 * steps * (2 * longest + 1), 4 * _SAMPLE_FIELDS, 4 * longest
        return [batch * sum(sizes[:count]) for count in range(len(sizes) + 1)]

    @classmethod
    def scratch_bytes(cls, problem: CtcProblem, longest: int) -> int:
        return cls._offsets(problem, longest)[-1]

    def __call__(self, call: Call, done: Array | None = None) -> None:
        """Launches. For samples marked `done`, only zeroes the gradient past the input's length."""
        targets: CtcTargets = call.targets
        status = targets.feasible if done is None else numpy.where(done, _DONE, targets.feasible)
        samples = numpy.stack([status, targets.input_lengths, targets.label_lengths], axis=1)
        # Pad each row with whatever follows: entries past a sample's own labels are never read.
        labels = targets.labels.take(
            targets.starts[:, None] + numpy.arange(targets.longest), mode="clip"
        )
        table = numpy.concatenate([samples.ravel(), labels.ravel()], dtype=numpy.int32)
        normalisers, totals, scores, sample_table, label_table, _ = (
            call.scratch.pointer + offset
            for offset in self._offsets(self._problem, targets.longest)
        )
        self._device.raw_upload(sample_table, table.ctypes.data, table.nbytes, call.stream.handle)
        operands = call.logits.pointer, call.gradient.pointer, call.loss.pointer
        buffers = sample_table, label_table, normalisers, totals, scores
        for kernel in self._kernels:
            kernel(call.stream, *operands, *buffers, targets.longest)


def with_stand_ins(targets: CtcTargets, kept: Array, symbol: int | None = None) -> CtcTargets:
    """Replaces each sample that is not `kept` with a dummy that a vendor's library accepts.

    A dummy has one step, and the single label `symbol`, or no label if that is None.
    """
    lengths = numpy.where(kept, targets.label_lengths, int(symbol is not None))
    labels = numpy.full(lengths.sum(), symbol or 0, numpy.int32)
    labels[kept.repeat(lengths)] = targets.labels[kept.repeat(targets.label_lengths)]
    return CtcTargets(labels, lengths, numpy.where(kept, targets.input_lengths, 1))


def by_longest_label(scratch_bytes: Callable[[int], int]) -> Callable[[Mapping[str, Any]], int]:
    """Makes a runner's `scratch_for` from a function of the longest label's length."""
    return lambda values: scratch_bytes(values["targets"].longest)


def ctc_runner(device: GpuDevice, problem: CtcProblem) -> Runner:
    scratch_bytes = partial(CtcKernels.scratch_bytes, problem)
    ours = runner(partial(CtcKernels, device, problem), scratch_bytes(problem.logits.shape[0]))
    return attrs.evolve(ours, scratch_for=by_longest_label(scratch_bytes))
