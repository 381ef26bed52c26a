"""Makes one step of a squeeze-and-excitation gate: a mean, and two small layers on the means."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.ops.adaptive_pooling import ADAPTIVE_POOL, AdaptivePoolingProblem
from dnnbackend.ops.convolution import CONVOLVE, ConvolutionBase
from dnnbackend.ops.excitation import ExcitationProblem
from dnnbackend.ops.fused_convolution import FUSED_CONVOLVE
from dnnbackend.ops.linear import LINEAR
from dnnbackend.ops.reduce import REDUCE, ReduceProblem
from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.passes.fusion import epilogue_fusions
from dnnbackend.programs.target import Target
from dnnbackend.runtime.dtypes import FLOATS
from dnnbackend.runtime.views import reshaped_strides


class _Layer(NamedTuple):
    """Some steps as a fully connected layer on matrices."""

    x: Slot
    w: Slot
    bias: Slot | None
    activation: Activation
    y: Slot
    positions: list[int]


def fuse_excitations(listing: Listing, target: Target) -> Listing:
    replacements: dict[int, Sequence[Step]] = {}
    for at in range(len(listing.steps)):
        for fused, positions in _gates(listing, at):
            # Two gates of one sample that are added could each take the other as its bias.
            is_free = replacements.keys().isdisjoint(positions)
            if is_free and target.keeps_fusion(fused, [listing.steps[each] for each in positions]):
                replacements |= {**dict.fromkeys(positions, ()), positions[-1]: [fused]}
                break
    return listing.replacing(replacements)


def _gates(listing: Listing, at: int) -> Iterator[tuple[Step, list[int]]]:
    """With the mean at this position; and without, for an image that needs the whole GPU."""
    if (averaged := _averaged(listing.steps[at])) is None:
        return
    image, means = averaged
    first = _next_layer(listing, means)
    second = first and _next_layer(listing, first.y)
    if first is None or second is None:
        return
    positions = [at, *first.positions, *second.positions]
    one_position = means.reshape((image.shape[0], 1, image.shape[2]))
    for x, parts in (image, positions), (one_position, positions[1:]):
        steps = [listing.steps[each] for each in parts]
        fused = _fused(x, first, second, replaces=sum((step.replaces for step in steps), ()))
        can_wait = all(listing.is_unchanged(listing.steps[n].reads, n, parts[-1]) for n in parts)
        if can_wait and all(slot.source != second.y.source for slot in fused.reads):
            yield fused, parts


def _next_layer(listing: Listing, x: Slot) -> _Layer | None:
    """The layer that alone uses this matrix, with any bias and activation that follow it."""
    at = listing.sole_reader(x)
    if at is None or listing.steps[at].problem.op not in (LINEAR, CONVOLVE, FUSED_CONVOLVE):
        return None
    step, positions = [(listing.steps[at], [at]), *epilogue_fusions(listing, at)][-1]
    layer = _as_layer(step, positions)
    uses = [slot.source for slot in step.reads].count(x.source)
    return layer if layer and layer.x == x and uses == 1 else None


def _fused(x: Slot, first: _Layer, second: _Layer, replaces: tuple[str, ...]) -> Step:
    operands = {"x": x, "w": first.w, "bias": first.bias, "y": second.y}
    operands |= {"gate_w": second.w, "gate_bias": second.bias}
    slots = {name: slot for name, slot in operands.items() if slot is not None}
    problem = ExcitationProblem(
        x=x.spec,
        w=first.w.spec,
        bias=first.bias.spec if first.bias else None,
        gate_w=second.w.spec,
        gate_bias=second.bias.spec if second.bias else None,
        y=second.y.spec,
        activation=first.activation,
        gate_activation=second.activation,
    )
    return Step(problem, slots, {}, replaces=replaces)


def _reshaped(slot: Slot, *shape: int) -> Slot | None:
    return None if reshaped_strides(slot.spec, shape) is None else slot.reshape(shape)


def _averaged(step: Step) -> tuple[Slot, Slot] | None:
    """For a mean that keeps two axes, its input as `(N, positions, C)` and its result."""
    problem = step.problem
    if problem.op is REDUCE and isinstance(problem, ReduceProblem) and problem.operation == "mean":
        axes = problem.axes
    elif problem.op is ADAPTIVE_POOL and isinstance(problem, AdaptivePoolingProblem):
        is_mean = problem.mode == "average" and math.prod(problem.y.shape[2:]) == 1
        axes = tuple(range(2, problem.x.rank)) if is_mean else ()
    else:
        return None
    x, y = step.slots["x"], step.slots["y"]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    if not axes or len(kept) != 2 or problem.is_empty or problem.dtype not in FLOATS:
        return None
    samples, channels = (x.shape[axis] for axis in kept)
    image = _reshaped(x.permute([kept[0], *axes, kept[1]]), samples, x.size // y.size, channels)
    means = _reshaped(y, samples, channels)
    return (image, means) if image and means else None


def _as_layer(step: Step, positions: list[int]) -> _Layer | None:
    problem, slots = step.problem, step.slots
    is_plain = slots.keys() <= {"x", "w", "bias", "y"} and not (problem.scaled or problem.is_empty)
    if not is_plain:
        return None
    if isinstance(problem, ConvolutionBase):
        sizes = (*problem.x.shape[2:], *problem.w.shape[2:], *problem.y.shape[2:])
        if problem.conv.groups > 1 or max(sizes) > 1 or any(map(any, problem.conv.padding)):
            return None
    outs, ins = slots["w"].shape[:2]
    rows = slots["x"].size // ins
    x, y = _reshaped(slots["x"], rows, ins), _reshaped(slots["y"], rows, outs)
    if x is None or y is None or y.dtype != x.dtype:
        return None
    bias = slots["bias"].reshape((outs,)) if "bias" in slots else None
    activation = getattr(problem, "activation", IDENTITY)
    return _Layer(x, slots["w"].reshape((outs, ins)), bias, activation, y, positions)
