"""Group norm, as a batch norm of each sample whose statistics are pooled over the groups."""

from collections.abc import Iterator
from typing import Any

import numpy

from dnnbackend import Call, Feature, Layout, Runner
from dnnbackend.extend import Slot
from dnnbackend.onednn import activation
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.descriptors import Binary
from dnnbackend.onednn.enums import Algorithm, Arg, Propagation
from dnnbackend.onednn.normalising import (
    LONGEST_ROW,
    PARAMETERS,
    Norm,
    binary,
    describe_layer_norm,
    finish,
    gradients,
    layout_for,
    moments,
    normalise,
    planes,
)
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule
from dnnbackend.ops.group_norm import GroupNormProblem

_SMALL_SAMPLE = 2048  # channels-last takes steps for each sample, which cost more than this many


def _layout(problem: GroupNormProblem) -> Layout:
    samples, layout = problem.x.shape[0], layout_for(problem.x, problem.epsilon)
    are_small = samples > 4 and problem.x.size < samples * _SMALL_SAMPLE
    return Layout.CHANNELS_FIRST if are_small and problem.epsilon else layout


def _samples(layout: Layout, table: Slot, *images: Slot) -> Iterator[tuple[Slot, ...]]:
    """The table's vectors, and the images, for each step. In channels-first, one does all."""
    if layout == Layout.CHANNELS_FIRST:
        yield table.reshape((table.shape[0], -1)), *(planes(x, layout, 1) for x in images)
        return
    for n in range(table.shape[1]):
        vectors = table[:, n].reshape((table.shape[0], -1))
        yield vectors, *(planes(x[n : n + 1], layout) for x in images)


def _norm(vectors: Slot) -> Norm:
    return Norm(vectors[0], vectors[1], vectors[2], vectors[3], epsilon=0)


def _normalise(schedule: Schedule, x: Slot, table: Slot, y: Slot, layout: Layout) -> None:
    for vectors, source, target in _samples(layout, table, x, y):
        normalise(schedule, source, _norm(vectors), target, layout)


def _table(
    schedule: Schedule, problem: GroupNormProblem, x: Slot, layout: Layout, spare: Slot | None
) -> Slot:
    """The four vectors of a `Norm`, for each sample, group and channel. Two more are left free."""
    shape = problem.grouped_shape[:3]

    def fill(call: Call, table: Any, mean: Any, variance: Any) -> None:
        table[0], table[1] = mean, variance
        for row, given, default in (table[2], call.scale, 1), (table[3], call.offset, 0):
            row[...] = default if given is None else numpy.asarray(given).reshape(shape[1:])

    def from_saved(call: Call, table: Any, mean: Any, inv_std: Any) -> None:
        fill(call, table, mean[..., None], inv_std[..., None].astype(numpy.float64) ** -2)

    def from_moments(call: Call, table: Any, parts: Any, *saved: Any) -> None:
        mean, variance = found.pooled(parts, 2)
        fill(call, table, mean, variance := variance + problem.epsilon)
        if saved:
            saved[0][...], saved[1][...] = mean[..., 0], variance[..., 0] ** -0.5

    table = schedule.floats(6, *shape)
    saved = [schedule[name] for name in ("saved_mean", "saved_inv_std") if problem.saved_mean]
    if saved and problem.kind == "backward":
        schedule.in_numpy(from_saved, table, *saved)
    else:
        found = moments(schedule, planes(x, layout), layout, spare)
        schedule.in_numpy(from_moments, table, found.table.reshape((2, *shape, -1)), *saved)
    return table


def _as_layer_norm(schedule: Schedule, problem: GroupNormProblem, x: Slot, y: Slot) -> None:
    """Each group is a row. The parameters take a second pass."""
    x, rows = x.reshape((-1, problem.count)), y.reshape((-1, problem.count))
    description = describe_layer_norm(schedule, Propagation.FORWARD_INFERENCE, x, problem.epsilon)
    schedule.run(description, {Arg.SRC: x}, {Arg.DST: rows})
    y = planes(y, Layout.CHANNELS_FIRST)
    if y.shape[2] == 1:  # with that axis, oneDNN misplaces a post-operation's operand
        y = y[..., 0]
    shape = (1, -1, 1)[: y.ndim]
    steps = [
        Binary(algorithm, schedule.staged(schedule[name]).reshape(shape))
        for name, algorithm in (("scale", Algorithm.BINARY_MUL), ("offset", Algorithm.BINARY_ADD))
        if name in problem.operands
    ]
    if steps:
        binary(schedule, steps[0].algorithm, y, steps[0].operand, y, *steps[1:])


def _forward(schedule: Schedule, problem: GroupNormProblem) -> None:
    layout = _layout(problem)
    x, y = schedule.staged(schedule["x"], layout), schedule.room(schedule["y"], layout)
    has_rows = layout == Layout.CHANNELS_FIRST and problem.count <= LONGEST_ROW
    if has_rows and problem.kind == "forward":
        _as_layer_norm(schedule, problem, x, y)
    else:
        table = _table(schedule, problem, x, layout, None if problem.in_place else y)
        _normalise(schedule, x, table, y, layout)
    finish(schedule, y, None, problem.activation)
    schedule.deliver(y, schedule["y"])


def _backward(schedule: Schedule, problem: GroupNormProblem) -> None:
    """The gradient with the statistics frozen, plus a linear function of x for their part."""

    def through_statistics(call: Call, table: Any) -> None:
        _, variance, scale, _, dscale, doffset = table.astype(numpy.float64)
        for result, sums in (call.dscale, dscale), (call.doffset, doffset):
            if result is not None:
                numpy.asarray(result)[...] = sums.sum(0).reshape(-1)
        weights = scale / (-problem.count * numpy.sqrt(variance))
        table[2], table[3] = ((weights * each).sum(2, keepdims=True) for each in (dscale, doffset))

    layout = _layout(problem)
    x, dz = (schedule.staged(schedule[name], layout) for name in ("x", "dy"))
    dx = schedule.room(schedule["dx"], layout)
    table, other = _table(schedule, problem, x, layout, dx), schedule.temporary_like(x, layout)
    if problem.activation:
        _normalise(schedule, x, table, dx, layout)
        activation.differentiate(schedule, problem.activation, dx, dz, dz := other)
    for vectors, source, gradient, target in _samples(layout, table, x, dz, dx):
        results = target, vectors[4], vectors[5]
        gradients(schedule, source, gradient, _norm(vectors), results, frozen=True)
    schedule.in_numpy(through_statistics, table)
    _normalise(schedule, x, table, other, layout)
    binary(schedule, Algorithm.BINARY_ADD, dx, other, dx)
    schedule.deliver(dx, schedule["dx"])


def runners(library: OneDnn, problem: GroupNormProblem) -> Iterator[Runner]:
    is_backward = problem.kind == "backward"
    handles = ANY_STRIDES | activation.ACTIVATIONS | PARAMETERS | {Feature.IN_PLACE}
    traits = activation.own_traits(problem.activation, is_backward)
    write = _backward if is_backward else _forward
    return offer(library, "onednn", problem, write, handles, traits=traits)
