"""Fuses a bias, a batch norm, a residual and an activation into the product or norm before them."""

from collections.abc import Iterator, Sequence

import attrs

from dnnbackend.ops.activation import ActivationProblem
from dnnbackend.ops.batch_norm import BATCH_NORM_INFERENCE, BatchNormProblem
from dnnbackend.ops.composite import BIAS_ADD
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.group_norm import GROUP_NORM
from dnnbackend.ops.tensor import NUMBER, ElementwiseProblem
from dnnbackend.planning.steps import Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.passes.followers import PRODUCTS, Follower, followers
from dnnbackend.programs.target import Target
from dnnbackend.runtime.dtypes import FLOATS

_NORMS = BATCH_NORM_INFERENCE, GROUP_NORM


def fuse_epilogues(listing: Listing, target: Target) -> Listing:
    replacements: dict[int, Sequence[Step]] = {}
    # Of two products that are added, the later takes the sum. A norm gets what no product took.
    heads = [at for at, step in enumerate(listing.steps) if step.problem.op in PRODUCTS][::-1]
    heads += [at for at, step in enumerate(listing.steps) if step.problem.op in _NORMS][::-1]
    for at in heads:
        for fused, positions in reversed(list(epilogue_fusions(listing, at))):
            is_free = replacements.keys().isdisjoint(positions)
            if is_free and target.keeps_fusion(fused, [listing.steps[each] for each in positions]):
                replacements |= {**dict.fromkeys(positions, ()), positions[-1]: [fused]}
                break
    return listing.replacing(replacements)


def epilogue_fusions(listing: Listing, at: int) -> Iterator[tuple[Step, list[int]]]:
    """Each is longer than the last, and comes with the positions of its parts."""
    step, positions = _as_fused(listing.steps[at]), [at]
    for each in followers(listing, at):
        if step.problem.dtype not in FLOATS or getattr(step.problem, "activation", None):
            return
        if (longer := _extended(step, each)) is None:
            return
        step = longer.with_slots({"y": each.operands["y"]})
        if _overwrites_an_input(step):
            return
        step = attrs.evolve(step, replaces=step.replaces + each.step.replaces)
        positions = [*positions, each.at]
        yield step, positions


def _overwrites_an_input(step: Step) -> bool:
    """A part that was in place may be so in the fusion too only if the operation allows that."""
    others = set(step.problem.input_names).difference(step.problem.op.reusable)
    return any(step.slots[name].source == step.slots["y"].source for name in others)


def _as_fused(step: Step) -> Step:
    if not isinstance(plain := step.problem, ConvolutionProblem):
        return step
    problem = FusedConvolutionProblem(x=plain.x, w=plain.w, y=plain.y, conv=plain.conv)
    return attrs.evolve(step, problem=problem, values=problem.launch_values({}))


def _has_room(step: Step, operand: str, *later: str) -> bool:
    """Whether the step could take the operand, and has none that comes later in its formula."""
    return operand in step.problem.op.inputs and step.slots.keys().isdisjoint([operand, *later])


def _extended(step: Step, each: Follower) -> Step | None:
    problem = each.step.problem
    if isinstance(problem, ActivationProblem):
        return step.with_slots({}, activation=problem.activation)
    if isinstance(problem, BatchNormProblem):
        if (norm := each.norm()) is None or not _has_room(step, "variance", "side_input"):
            return None
        side = {name: slot for name, slot in each.operands.items() if name == "side_input"}
        return step.with_slots(norm | side, epsilon=problem.epsilon, activation=problem.activation)
    if problem.op is BIAS_ADD and each.taking == "x":
        return _with_addend(step, each, "bias", 1.0)
    if isinstance(problem, ElementwiseProblem) and problem.operation == "add":
        values = each.step.values
        if NUMBER not in values and values[f"{each.taking}_scale"] == 1:
            return _with_addend(step, each, each.other, values[f"{each.other}_scale"])
    return None


def _with_addend(step: Step, each: Follower, name: str, scale: float) -> Step | None:
    if (bias := each.vector(name)) and scale == 1 and _has_room(step, "bias", "variance"):
        return step.with_slots({"bias": bias})
    if not _has_room(step, "side_input"):
        return None
    step = step.with_slots({"side_input": each.operands[name]})
    if scale == 1:
        return step
    if "side_scale" not in step.problem.SCALES:
        return None
    step = step.with_slots({}, scaled=step.problem.scaled | {"side_scale"})
    return attrs.evolve(step, values={**step.values, "side_scale": scale})
