"""Attention by cuDNN's fused kernels, or ours for short sequences, for 16-bit data."""

from collections.abc import Iterator
from itertools import chain

import numpy

from dnnbackend.cuda import attention_graph
from dnnbackend.cuda.attention_graph import four_axes
from dnnbackend.cuda.device import AMPERE, HOPPER
from dnnbackend.cuda.handle import Handle
from dnnbackend.cuda.selection import EngineSelector
from dnnbackend.cuda.tensor_cores import attention as short
from dnnbackend.gpu.kernels.source import VECTOR_BYTES
from dnnbackend.ops.attention import AttentionProblem
from dnnbackend.ops.features import Feature
from dnnbackend.planning.candidates import place_of
from dnnbackend.planning.lowerings.attention_masks import has_aligned_rows
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.dtypes import HALVES, bool_
from dnnbackend.runtime.spec import TensorSpec

_OLDEST_CUDNN = 9, 16  # before it, the backward pass needs whole blocks of keys
_MANY_QUERIES = 32
_SMALLEST_SCALE = float(numpy.finfo(numpy.float32).smallest_normal)


def _suits(handle: Handle, problem: AttentionProblem) -> bool:
    """Whether cuDNN gets it right, once the operands are in the form that it takes."""
    capability, mask, dmask = handle.device.capability, problem.mask, problem.dmask
    widths, lengths = (problem.q.shape[3], problem.v.shape[3]), problem.scores_shape[2:]
    return (
        capability >= AMPERE
        and handle.cudnn.version >= _OLDEST_CUDNN
        and problem.dtype in HALVES
        and Feature.LARGE not in problem.features
        and all(width * problem.dtype.itemsize % VECTOR_BYTES == 0 for width in widths)
        and max(widths) <= (256 if capability == HOPPER else 128)
        and lengths != (1, 1)
        and (problem.kind != "training" or lengths[0] > 1)  # its log-sum-exp for one query can vary
        and problem.scale >= _SMALLEST_SCALE  # it scales hidden scores too, and -inf must stay so
        # It reads a mask as if it had an element for each key.
        and (mask is None or (mask.shape[-1:] == lengths[1:] and mask.strides[-1] != 0))
        and (dmask is None or (dmask.shape[-2:] == lengths and dmask.dtype == problem.dtype))
    )


def _is_readable(name: str, spec: TensorSpec) -> bool:
    if name in ("log_sum", "dmask"):
        return spec.aligned and spec.is_packed()
    *outer, inner = four_axes(spec)[1]
    if name == "mask":
        return spec.aligned and inner == 1 and min(outer) >= 0
    lanes = VECTOR_BYTES // spec.dtype.itemsize
    return spec.aligned and inner == 1 and all(step > 0 and step % lanes == 0 for step in outer)


def _lowering_to_cudnn(problem: AttentionProblem) -> str | None:
    """The first thing that keeps cuDNN from a problem that suits it."""
    if problem.lacks_log_sum:
        return "recomputed_log_sum"
    if problem.mask and problem.mask.dtype == bool_:  # its kernel for one does not compile
        return "additive_mask"
    # Its forward kernel takes twice as long with a mask whose rows are unaligned.
    repays_a_copy = problem.kind != "backward" and problem.q.shape[2] >= _MANY_QUERIES
    if problem.mask and repays_a_copy and not has_aligned_rows(problem.mask):
        return "additive_mask"
    if problem.dmask and problem.dmask.shape != problem.scores_shape:  # it sums 10 times slower
        return "whole_mask_gradient"
    if not all(_is_readable(name, spec) for name, spec in problem.operands.items()):
        return "packed_copies"
    return None


def _cudnns(selector: EngineSelector, problem: AttentionProblem) -> Iterator[Runner]:
    if not _suits(selector.handle, problem):
        return
    if lowering := _lowering_to_cudnn(problem):
        # A packed copy of a mask that repeats could be as large as all the scores.
        if not (lowering == "packed_copies" and problem.mask and problem.mask.overlaps_itself()):
            yield place_of(lowering)
    elif problem.kind == "backward":
        yield from selector.favourite_compiled_at_run_time(attention_graph.backward, problem)
    else:
        yield from selector.favourite_compiled_at_run_time(attention_graph.forward, problem)


def runners(selector: EngineSelector, problem: AttentionProblem) -> Iterator[Runner]:
    device = selector.handle.device
    ours, cudnns = short.runners(device, problem), _cudnns(selector, problem)
    return chain(ours, cudnns) if short.beats_cudnn(device, problem) else chain(cudnns, ours)
