"""Batch normalisation, with one parameter for each channel."""

from collections.abc import Iterator
from typing import Any

import numpy

from dnnbackend import Activation, Call, Feature, Layout, Runner, Trait
from dnnbackend.extend import Slot
from dnnbackend.onednn import activation
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.normalising import (
    Norm,
    deliver,
    finish,
    floats,
    gradients,
    layout_for,
    moments,
    normalise,
    planes,
    room,
    staged,
    variance_from,
)
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule
from dnnbackend.ops.batch_norm import BatchNormProblem

_OPTIONS = {Feature.SIDE_INPUT, Feature.IN_PLACE, Feature.FROZEN, "narrow_parameters"}


def _planes(slot: Slot, layout: Layout) -> Slot:
    return planes(slot, layout, 1 if layout == Layout.CHANNELS_LAST else None)


def _norm(schedule: Schedule, mean: Slot, variance: Slot, epsilon: float) -> Norm:
    vectors = mean, variance, schedule["scale"], schedule["offset"]
    mean, variance, scale, offset = (each.reshape((-1,)) for each in vectors)
    return Norm(mean, variance, scale, offset, epsilon)


def _of_the_batch(
    schedule: Schedule, problem: BatchNormProblem, x: Slot, layout: Layout, spare: Slot | None
) -> Norm:
    found = moments(schedule, x, layout, spare)
    correction = problem.count / max(problem.count - 1, 1)

    def pool(call: Call, table: Any, statistics: Any, *outputs: Any) -> None:
        mean, variance = (each[0] for each in found.pooled(table, 0))
        statistics[0], statistics[1] = mean, variance
        inv_std = 1 / numpy.sqrt(variance + problem.epsilon)
        for saved, values in zip(outputs, (mean, inv_std), strict=False):
            saved[...] = values
        for running, values in zip(outputs[2:], (mean, variance * correction), strict=False):
            running[...] = (1 - call.factor) * running.astype(values.dtype) + call.factor * values

    names = ("saved_mean", "saved_inv_std", *problem.updated) if problem.kind == "training" else ()
    statistics = floats(schedule, 2, x.shape[1])
    schedule.in_numpy(pool, found.table, statistics, *(schedule[n].reshape((-1,)) for n in names))
    return _norm(schedule, statistics[0], statistics[1], problem.epsilon)


def _forward(schedule: Schedule, problem: BatchNormProblem) -> None:
    layout, side = layout_for(problem.x, problem.epsilon), schedule.get("side_input")
    y = room(schedule, schedule["y"], layout, is_free=not (side and problem.in_place))
    if problem.kind == "inference":
        # A slice of a wider buffer is gathered where it is needed next, to stay in the cache.
        x = _planes(staged(schedule, schedule["x"], layout, into=y), layout)
        norm = _norm(schedule, schedule["mean"], schedule["variance"], problem.epsilon)
    else:
        x = _planes(staged(schedule, schedule["x"], layout), layout)
        norm = _of_the_batch(schedule, problem, x, layout, spare=y)
    normalise(schedule, x, norm, _planes(y, layout), layout)
    finish(schedule, y, side, problem.activation)
    deliver(schedule, y, schedule["y"])


def _backward(schedule: Schedule, problem: BatchNormProblem) -> None:
    layout = layout_for(problem.x, problem.epsilon)
    x, dz = (staged(schedule, schedule[name], layout) for name in ("x", "dy"))
    x, dx = _planes(x, layout), room(schedule, schedule["dx"], layout)
    if problem.frozen:
        norm = _norm(schedule, schedule["mean"], schedule["variance"], problem.epsilon)
    elif problem.saved_mean:
        variance = floats(schedule, *problem.scale.shape)
        schedule.in_numpy(variance_from, schedule["saved_inv_std"], variance)
        norm = _norm(schedule, schedule["saved_mean"], variance, 0)
    else:
        norm = _of_the_batch(schedule, problem, x, layout, None)
    if problem.activation:
        dy, dz = dz, room(schedule, schedule.get("dside") or dz, layout, bool(problem.dside))
        if problem.y and problem.activation == Activation("relu"):
            z = schedule["y"]
        else:
            normalise(schedule, x, norm, _planes(z := dx, layout), layout)
            finish(schedule, z, schedule.get("side_input"), Activation("identity"))
        activation.differentiate(schedule, problem.activation, z, dy, dz)
    if problem.dside:
        deliver(schedule, dz, schedule["dside"])
    results = _planes(dx, layout), *(schedule[n].reshape((-1,)) for n in ("dscale", "doffset"))
    gradients(schedule, x, _planes(dz, layout), norm, results, problem.frozen)
    deliver(schedule, dx, schedule["dx"])


def runners(library: OneDnn, problem: BatchNormProblem) -> Iterator[Runner]:
    is_backward = problem.kind == "backward"
    traits = activation.own_traits(problem.activation, is_backward)
    if problem.kind != "inference" and not problem.frozen:
        traits |= {Trait.OVERFLOW}
    handles = ANY_STRIDES | activation.ACTIVATIONS | _OPTIONS
    write = _backward if is_backward else _forward
    return offer(library, "onednn", problem, write, handles, traits=traits)
