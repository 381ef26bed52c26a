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
    finish,
    gradients,
    layout_for,
    moments,
    normalise,
    planes,
    variance_from,
)
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule
from dnnbackend.ops.batch_norm import BatchNormProblem

_OPTIONS = {Feature.SIDE_INPUT, Feature.IN_PLACE, Feature.FROZEN, "narrow_parameters"}
_FLAT = 1e-8  # with less variance, beside the mean's square, the error of oneDNN's sums would show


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

    def pool(call: Call, x: Any, table: Any, statistics: Any, *outputs: Any) -> None:
        mean, variance = (each[0] for each in found.pooled(table, 0))
        if (is_flat := variance < _FLAT * mean * mean).any():
            values = x[:, is_flat].astype(numpy.float64)
            mean[is_flat], variance[is_flat] = values.mean((0, 2)), values.var((0, 2))
        statistics[0], statistics[1] = mean, variance
        inv_std = 1 / numpy.sqrt(variance + problem.epsilon)
        for saved, values in zip(outputs, (mean, inv_std), strict=False):
            saved[...] = values
        for running, values in zip(outputs[2:], (mean, variance * correction), strict=False):
            running[...] = (1 - call.factor) * running.astype(values.dtype) + call.factor * values

    names = ("saved_mean", "saved_inv_std", *problem.updated) if problem.kind == "training" else ()
    statistics = schedule.floats(2, x.shape[1])
    schedule.in_numpy(
        pool, x, found.table, statistics, *(schedule[n].reshape((-1,)) for n in names)
    )
    return _norm(schedule, statistics[0], statistics[1], problem.epsilon)


def _forward(schedule: Schedule, problem: BatchNormProblem) -> None:
    layout, side = layout_for(problem.x, problem.epsilon), schedule.get("side_input")
    if side and problem.in_place:  # y may be the side input, which is read last
        y = schedule.temporary_like(schedule["y"], layout)
    else:
        y = schedule.room(schedule["y"], layout)
    if problem.kind == "inference":
        x = schedule["x"]
        if x.dtype != y.dtype or not x.spec.is_packed(layout):
            schedule.copy(x, y)  # gathered where it is needed next, to stay in the cache
            x = y
        x = _planes(x, layout)
        norm = _norm(schedule, schedule["mean"], schedule["variance"], problem.epsilon)
    else:
        x = _planes(schedule.staged(schedule["x"], layout), layout)
        norm = _of_the_batch(schedule, problem, x, layout, spare=y)
    normalise(schedule, x, norm, _planes(y, layout), layout)
    finish(schedule, y, side, problem.activation)
    schedule.deliver(y, schedule["y"])


def _backward(schedule: Schedule, problem: BatchNormProblem) -> None:
    layout = layout_for(problem.x, problem.epsilon)
    x, dz = (schedule.staged(schedule[name], layout) for name in ("x", "dy"))
    x, dx = _planes(x, layout), schedule.room(schedule["dx"], layout)
    if problem.frozen:
        norm = _norm(schedule, schedule["mean"], schedule["variance"], problem.epsilon)
    elif problem.saved_mean:
        variance = schedule.floats(*problem.scale.shape)
        schedule.in_numpy(variance_from, schedule["saved_inv_std"], variance)
        norm = _norm(schedule, schedule["saved_mean"], variance, 0)
    else:
        norm = _of_the_batch(schedule, problem, x, layout, None)
    if problem.activation:
        dy, dside = dz, schedule.get("dside")
        dz = schedule.room(dside, layout) if dside else schedule.temporary_like(dy, layout)
        if problem.y and problem.activation == Activation("relu"):
            z = schedule["y"]
        else:
            normalise(schedule, x, norm, _planes(z := dx, layout), layout)
            finish(schedule, z, schedule.get("side_input"), Activation("identity"))
        activation.differentiate(schedule, problem.activation, z, dy, dz)
    if problem.dside:
        schedule.deliver(dz, schedule["dside"])
    results = _planes(dx, layout), *(schedule[n].reshape((-1,)) for n in ("dscale", "doffset"))
    gradients(schedule, x, _planes(dz, layout), norm, results, problem.frozen)
    schedule.deliver(dx, schedule["dx"])


def runners(library: OneDnn, problem: BatchNormProblem) -> Iterator[Runner]:
    is_backward = problem.kind == "backward"
    traits = activation.own_traits(problem.activation, is_backward)
    if problem.kind != "inference" and not problem.frozen:
        traits |= {Trait.OVERFLOW}
    handles = ANY_STRIDES | activation.ACTIVATIONS | _OPTIONS
    write = _backward if is_backward else _forward
    return offer(library, "onednn", problem, write, handles, traits=traits)
