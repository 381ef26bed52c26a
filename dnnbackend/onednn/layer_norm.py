"""Layer norm, and the forward pass of RMS norm."""

from collections.abc import Iterator
from typing import Any

import numpy

from dnnbackend import Call, Feature, Runner, UnsupportedError
from dnnbackend.extend import Slot
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.enums import Arg, Normalization, Propagation
from dnnbackend.onednn.normalising import (
    LONGEST_ROW,
    PARAMETERS,
    describe_layer_norm,
    variance_from,
)
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule, packed
from dnnbackend.ops.layer_norm import LayerNormProblem


def _rows(schedule: Schedule, problem: LayerNormProblem, name: str) -> Slot:
    if problem.count > LONGEST_ROW:
        raise UnsupportedError("the row is too long for oneDNN's layer norm")
    slot, shape = schedule[name], (-1, problem.count)
    return schedule.reshaped(slot, shape, may_copy=name in problem.input_names)


def _vector(schedule: Schedule, problem: LayerNormProblem, name: str) -> Slot | None:
    slot = schedule.get(name)
    return slot and schedule.reshaped(slot, (-1,), may_copy=name in problem.input_names)


def _flags(problem: LayerNormProblem) -> int:
    scale = Normalization.USE_SCALE if problem.scale else 0
    return scale | (Normalization.USE_SHIFT if problem.offset else 0)


def _mean_squares(_: Call, x: Any, statistics: Any) -> None:
    statistics[0], statistics[1] = 0, numpy.vecdot(x, x) / x.shape[1]


def _forward(schedule: Schedule, problem: LayerNormProblem) -> None:
    def save(_: Call, statistics: Any, inv_std: Any, *mean: Any) -> None:
        inv_std[...] = (statistics[1].reshape(inv_std.shape) + problem.epsilon) ** -0.5
        for each in mean:
            each[...] = statistics[0].reshape(each.shape)

    x, y = _rows(schedule, problem, "x"), _rows(schedule, problem, "y")
    reads = {Arg.SRC: x, Arg.SCALE: _vector(schedule, problem, "scale")}
    reads[Arg.SHIFT], writes = _vector(schedule, problem, "offset"), {Arg.DST: y}
    kind, flags = Propagation.FORWARD_INFERENCE, _flags(problem)
    if problem.rms or problem.kind == "training":
        statistics = schedule.floats(2, x.shape[0])
        roles = {Arg.MEAN: statistics[0], Arg.VARIANCE: statistics[1]}
    if problem.rms:  # oneDNN 3.2 lacks it, but takes given statistics
        with schedule.scope():
            schedule.in_numpy(_mean_squares, schedule.staged(x), statistics)
        reads, flags = {**reads, **roles}, flags | Normalization.USE_GLOBAL_STATS
    elif problem.kind == "training":
        writes, kind = writes | roles, Propagation.FORWARD_TRAINING
    schedule.run(describe_layer_norm(schedule, kind, x, problem.epsilon, flags), reads, writes)
    if problem.kind == "training":
        saved = filter(None, map(schedule.get, ("saved_inv_std", "saved_mean")))
        schedule.in_numpy(save, statistics, *saved)


def _backward(schedule: Schedule, problem: LayerNormProblem) -> None:
    x, dy, dx = (_rows(schedule, problem, name) for name in ("x", "dy", "dx"))
    kind, flags = Propagation.FORWARD_TRAINING, _flags(problem)
    mean, variance = _vector(schedule, problem, "saved_mean"), schedule.floats(x.shape[0])
    if mean:
        epsilon, shape = 0.0, problem.statistics_shape
        schedule.in_numpy(variance_from, schedule["saved_inv_std"], variance.reshape(shape))
    else:
        epsilon, mean = problem.epsilon, schedule.floats(x.shape[0])
        writes = {Arg.DST: dx, Arg.MEAN: mean, Arg.VARIANCE: variance}
        schedule.run(describe_layer_norm(schedule, kind, x, epsilon), {Arg.SRC: x}, writes)
    forward = describe_layer_norm(schedule, kind, x, epsilon, flags)
    kind = Propagation.BACKWARD if flags else Propagation.BACKWARD_DATA
    arguments = kind, *[packed(x)] * 3, None, epsilon, flags, forward
    description = schedule.describe("layer_normalization_backward", *arguments)
    scale, dscale, doffset = (_vector(schedule, problem, n) for n in ("scale", "dscale", "doffset"))
    reads = {Arg.SRC: x, Arg.DIFF_DST: dy, Arg.MEAN: mean, Arg.VARIANCE: variance, Arg.SCALE: scale}
    if description.format_of(Arg.SHIFT).nbytes:  # some versions insist, though none reads it
        reads[Arg.SHIFT] = _vector(schedule, problem, "offset")
    results = {Arg.DIFF_SRC: dx, Arg.DIFF_SCALE: dscale, Arg.DIFF_SHIFT: doffset}
    schedule.run(description, reads, results)


def runners(library: OneDnn, problem: LayerNormProblem) -> Iterator[Runner]:
    handles = ANY_STRIDES | PARAMETERS | {Feature.IN_PLACE}
    if problem.kind == "backward":
        return offer(library, "onednn", problem, _backward, handles)
    return offer(library, "onednn", problem, _forward, handles | {"rms"})
