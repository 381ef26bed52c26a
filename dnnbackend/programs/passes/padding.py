"""Folds a border of zeros into the padding of the convolutions that read it."""

import attrs

from dnnbackend.ops.composite import BorderProblem
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.planning.steps import Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.passes.dead_steps import drop_dead_steps
from dnnbackend.programs.target import Target


def fold_padding(listing: Listing, target: Target) -> Listing:
    replacements = {}
    for at, step in enumerate(listing.steps):
        if not isinstance(step.problem, ConvolutionBase) or "x" not in step.slots:
            continue
        x = step.slots["x"]
        if not listing.is_value(x) or (pad_at := listing.writers[x.source][0]) >= at:
            continue
        pad = listing.steps[pad_at]
        if pad.writes != [x] or not listing.is_unchanged(pad.reads, pad_at, at + 1):
            continue
        new = _with_border(step, pad)
        if new and target.may_replace(new, step, pad) and target.is_no_slower(new, step):
            replacements[at] = [new]
    return drop_dead_steps(listing.replacing(replacements)) if replacements else listing


def _with_border(step: Step, pad: Step) -> Step | None:
    problem, border = step.problem, pad.problem
    assert isinstance(problem, ConvolutionBase)
    is_constant = type(border) is BorderProblem and border.kind == "pad"
    if not is_constant or pad.values["value"] != 0:
        return None
    assert isinstance(border, BorderProblem)
    both = zip(problem.conv.padding, border.amounts, strict=True)
    conv = attrs.evolve(problem.conv, padding=tuple((a + c, b + d) for (a, b), (c, d) in both))
    new = step.with_slots({"x": pad.slots["x"]}, conv=conv)
    return attrs.evolve(new, replaces=pad.replaces + step.replaces)
