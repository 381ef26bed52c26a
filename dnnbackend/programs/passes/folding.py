"""Folds a batch norm, or any fixed scale of each channel, into the weights before it."""

import math
from collections.abc import Sequence

import attrs

from dnnbackend.ops.batch_norm import NORM_OPERANDS, BatchNormProblem
from dnnbackend.ops.composite import BIAS_ADD, bias_add
from dnnbackend.ops.convolution import CONVOLVE
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem
from dnnbackend.ops.tensor import NUMBER, TRANSFORM, ElementwiseProblem
from dnnbackend.ops.transposed_convolution import TransposedConvolutionProblem
from dnnbackend.planning.lowerings.writer import StepWriter
from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.passes.affine import Affine, Term, computed, converted
from dnnbackend.programs.passes.expressions import expression_of
from dnnbackend.programs.passes.followers import PRODUCTS, Follower, followers
from dnnbackend.programs.target import LAUNCH_BYTES, Target
from dnnbackend.runtime.dtypes import FLOATS
from dnnbackend.runtime.spec import TensorSpec


def fold_scales(listing: Listing, target: Target) -> Listing:
    replacements: dict[int, Sequence[Step]] = {}
    writers = []
    for at, head in enumerate(listing.steps):
        if not _can_take_scales(head, listing):
            continue
        if not (target.is_frozen or _pays_in_every_call(head, listing, target)):
            continue
        writer = listing.writer()
        affine, taken = _gathered(at, listing, writer)
        if affine.gain == 1 or any(each.at in replacements for each in taken):
            continue
        product = _write_folded(head, affine, taken, writer)
        old = head, *(each.step for each in taken)
        if target.may_replace(product, *old) and target.can_run(*writer.steps):
            *earlier, last = at, *(each.at for each in taken)
            replacements |= {**dict.fromkeys(earlier, ()), last: writer.steps}
            writers.append(writer)
    return listing.replacing(replacements, *writers)


def _can_take_scales(step: Step, listing: Listing) -> bool:
    if step.problem.op not in PRODUCTS or step.problem.is_empty or listing.is_fixed(step):
        return False
    parameters = (slot for name, slot in step.slots.items() if name in ("w", "bias"))
    return step.problem.dtype in FLOATS and all(slot.source in listing.fixed for slot in parameters)


def _pays_in_every_call(head: Step, listing: Listing, target: Target) -> bool:
    """Whether a copy of live weights costs less than a pass over the product."""
    w, y = head.slots["w"], head.slots["y"]
    if target.planner.device.is_host:
        return w.nbytes <= y.nbytes
    # After a cast or a change of layout, the gain only lengthens a chain.
    is_free = listing.is_value(w) and expression_of(listing.steps[listing.writers[w.source][0]])
    return bool(is_free) or w.nbytes <= y.nbytes + LAUNCH_BYTES


def _ends_linearly(step: Step) -> bool:
    return not ("side_input" in step.slots or getattr(step.problem, "activation", None))


def _gathered(at: int, listing: Listing, writer: StepWriter) -> tuple[Affine, list[Follower]]:
    """All that is done to each channel after the product, and the followers that do it."""
    head, taken = listing.steps[at], list[Follower]()
    problem, affine = head.problem, Affine(shift=head.slots.get("bias", 0.0))
    if isinstance(problem, FusedConvolutionProblem) and problem.epsilon is not None:
        norm = {name: head.slots[name] for name in NORM_OPERANDS}
        if any(each.ndim > 1 or each.source not in listing.fixed for each in norm.values()):
            return affine, taken
        affine = affine.normalised(writer, norm, problem.epsilon)
    for each in followers(listing, at):
        if not _ends_linearly(taken[-1].step if taken else head):
            break
        if (longer := _extended(affine, each, listing, writer)) is None:
            break
        affine = longer
        taken.append(each)
    return affine, taken


def _extended(
    affine: Affine, each: Follower, listing: Listing, writer: StepWriter
) -> Affine | None:
    problem, values = each.step.problem, each.step.values
    parameters = {name for name in problem.input_names if name not in (each.taking, "side_input")}
    if any(each.operands[name].source not in listing.fixed for name in parameters):
        return None
    if isinstance(problem, BatchNormProblem):
        norm = each.norm()
        return None if norm is None else affine.normalised(writer, norm, problem.epsilon)
    if problem.op is BIAS_ADD:
        bias = each.vector("bias") if each.taking == "x" else None
        return None if bias is None else affine.then(writer, "add", bias)
    if problem.op is TRANSFORM and problem.scaled:
        return affine.then(writer, "multiply", values["scale"])
    if not isinstance(problem, ElementwiseProblem) or problem.scaled:
        return None
    operations = ("add", "multiply", *(("subtract", "divide") if each.taking == "a" else ()))
    operand: Term | None = each.vector(each.other) if parameters else values[NUMBER]
    is_usable = isinstance(operand, Slot) or (operand and math.isfinite(operand))
    if operand is None or not is_usable or problem.operation not in operations:
        return None
    return affine.then(writer, problem.operation, operand)


def _scaled_weights(head: Step, gain: Term, writer: StepWriter) -> Slot:
    w, problem = head.slots["w"], head.problem
    grouped, filters = w, [w.shape[0], 1]
    if isinstance(problem, TransposedConvolutionProblem):
        grouped = w.reshape((problem.conv.groups, -1, *w.shape[1:]))
        filters = [problem.conv.groups, 1, w.shape[1]]
    if isinstance(gain, Slot):
        gain = gain.reshape((*filters, *[1] * (w.ndim - 2)))
    scaled = computed(writer, "multiply", grouped, gain)
    assert isinstance(scaled, Slot)
    result = writer.temporary(w.spec.like())
    writer.copy(scaled, result.reshape(grouped.shape))
    return result


def _write_folded(head: Step, affine: Affine, taken: list[Follower], writer: StepWriter) -> Step:
    """Adds the steps that replace the head and its followers, and gives the new product."""
    y, dtype = taken[-1].operands["y"] if taken else head.slots["y"], head.problem.dtype
    bias = None  # before the weights, so that it joins the chain that computes the gain
    if isinstance(affine.shift, Slot):
        bias = converted(writer, affine.shift, dtype)
    elif affine.shift:
        channels = y.shape[taken[-1].channel_axis]
        bias = writer.fill(writer.temporary(TensorSpec((channels,), dtype)), affine.shift)
    changed = {"w": _scaled_weights(head, affine.gain, writer)}
    if bias and head.problem.op is not CONVOLVE:
        changed["bias"], bias = bias, None

    # The next pass fuses what is left over, if the backend has a runner for that.
    side = taken[-1].operands.get("side_input") if taken else None
    activation = getattr(taken[-1].step.problem, "activation", None) if taken else None
    left_over = sum(map(bool, (bias, side, activation)))
    outputs = iter([*(writer.temporary(head.slots["y"].spec.like()) for _ in range(left_over)), y])
    replaces = head.replaces + tuple(name for each in taken for name in each.step.replaces)
    product = _without_norm(head).with_slots({**changed, "y": (x := next(outputs))})
    writer.steps.append(product := attrs.evolve(product, replaces=replaces))
    if bias:
        writer.run(bias_add(x.spec, bias.spec), {"x": x, "bias": bias, "y": (x := next(outputs))})
    if side:
        x = writer.elementwise("add", x, side, next(outputs))
    if activation:
        writer.activate(x, next(outputs), activation)
    return product


def _without_norm(step: Step) -> Step:
    if "variance" not in step.slots:
        return step
    problem = step.problem.with_operands(dict.fromkeys(NORM_OPERANDS), epsilon=None)
    slots = {name: slot for name, slot in step.slots.items() if name not in NORM_OPERANDS}
    return attrs.evolve(step, problem=problem, slots=slots)
