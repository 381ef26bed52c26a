"""Moves a batch norm, an activation or a gate into the convolution that alone reads its result."""

from collections.abc import Iterator, Sequence

import attrs

from dnnbackend.ops.activation import ACTIVATE
from dnnbackend.ops.batch_norm import BATCH_NORM_INFERENCE, NORM_OPERANDS, BatchNormProblem
from dnnbackend.ops.convolution import CONVOLVE
from dnnbackend.ops.fused_convolution import FUSED_CONVOLVE
from dnnbackend.ops.prologue import PrologueProblem
from dnnbackend.ops.tensor import NUMBER, ElementwiseProblem
from dnnbackend.planning.steps import Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.target import Target
from dnnbackend.runtime.dtypes import FLOATS


def fuse_prologues(listing: Listing, target: Target) -> Listing:
    replacements: dict[int, Sequence[Step]] = {}
    for at, step in enumerate(listing.steps):
        if step.problem.op not in (CONVOLVE, FUSED_CONVOLVE) or step.problem.dtype not in FLOATS:
            continue
        for fused, positions in reversed(list(_fusions(listing, at))):
            parts = [listing.steps[each] for each in positions]
            # No lowering is of any use for it, so do not have them tried.
            if target.planner.has_own_runner(fused.problem) and target.keeps_fusion(fused, parts):
                replacements |= {**dict.fromkeys(positions, ()), at: [fused]}
                break
    return listing.replacing(replacements)


def _fusions(listing: Listing, at: int) -> Iterator[tuple[Step, list[int]]]:
    """Each starts earlier than the last, and comes with the positions of its parts."""
    step, positions = _with_empty_prologue(listing.steps[at]), [at]
    while listing.sole_reader(x := step.slots["x"]) == positions[0]:
        [earlier_at] = listing.writers[x.source]
        earlier = listing.steps[earlier_at]
        if earlier.writes != [x] or sum(slot.source == x.source for slot in step.reads) > 1:
            return
        if (longer := _extended(step, earlier)) is None or longer.problem.is_empty:
            return
        is_overwritten = any(slot.source == step.slots["y"].source for slot in earlier.reads)
        if is_overwritten or not listing.is_unchanged(earlier.reads, earlier_at, at):
            return
        step = attrs.evolve(longer, replaces=earlier.replaces + step.replaces)
        positions = [earlier_at, *positions]
        yield step, positions


def _with_empty_prologue(step: Step) -> Step:
    fields = attrs.asdict(step.problem, recurse=False)
    fields.pop("accumulate", None)  # a plain convolution's, and never set in the forward pass
    problem = PrologueProblem(**fields)
    return attrs.evolve(step, problem=problem, values=problem.launch_values(step.values))


def _extended(step: Step, earlier: Step) -> Step | None:
    """The step, with the one that gives its `x` as the start of its prologue."""
    problem, part, slots = step.problem, earlier.problem, earlier.slots
    assert isinstance(problem, PrologueProblem)
    if problem.x_scale:
        return None
    if isinstance(part, ElementwiseProblem):
        return None if problem.x_activation or problem.gate else _with_gate(step, earlier, part)
    activation = getattr(part, "activation", None)
    if activation and problem.x_activation:
        return None
    activation = activation or problem.x_activation
    if part.op is ACTIVATE:
        return step.with_slots({"x": slots["x"]}, x_activation=activation)
    is_norm = part.op is BATCH_NORM_INFERENCE and "side_input" not in slots
    if is_norm and isinstance(part, BatchNormProblem) and part.scale.rank == 1:
        changed = {"x": slots["x"], **{f"x_{name}": slots[name] for name in NORM_OPERANDS}}
        return step.with_slots(changed, x_epsilon=part.epsilon, x_activation=activation)
    return None


def _with_gate(step: Step, earlier: Step, product: ElementwiseProblem) -> Step | None:
    if product.operation != "multiply" or product.scaled or NUMBER in earlier.values:
        return None
    shape, a, b = product.y.shape, earlier.slots["a"], earlier.slots["b"]
    for x, factor in (a, b), (b, a):
        repeated = factor.broadcast_to(shape)
        if x.shape == shape and not any(repeated.strides[2:]):
            gate = repeated[(..., *[slice(1)] * (len(shape) - 2))]
            return step.with_slots({"x": x, "gate": gate})
    return None
