"""Finds the pointwise steps that alone use a step's result, through any views between them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dnnbackend.ops.activation import ACTIVATE
from dnnbackend.ops.batch_norm import BATCH_NORM_INFERENCE, NORM_OPERANDS, parameter_shape
from dnnbackend.ops.composite import BIAS_ADD
from dnnbackend.ops.convolution import CONVOLVE
from dnnbackend.ops.fused_convolution import FUSED_CONVOLVE
from dnnbackend.ops.linear import LINEAR
from dnnbackend.ops.problem import ImageProblem
from dnnbackend.ops.tensor import ELEMENTWISE, TRANSFORM
from dnnbackend.ops.transposed_convolution import CONVOLVE_TRANSPOSED
from dnnbackend.planning.steps import Slot, Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.views import along_axis, reframed

PRODUCTS = CONVOLVE, FUSED_CONVOLVE, CONVOLVE_TRANSPOSED, LINEAR
POINTWISE = ACTIVATE, BATCH_NORM_INFERENCE, BIAS_ADD, ELEMENTWISE, TRANSFORM


class Follower(NamedTuple):
    at: int
    step: Step
    taking: str  # the operand that takes the earlier result
    operands: Mapping[str, Slot]  # all of them, as views in the shape of the head's result
    channel_axis: int  # of that shape

    @property
    def other(self) -> str:
        """An elementwise step's other operand. It is no slot if it is a number."""
        return "b" if self.taking == "a" else "a"

    def vector(self, name: str) -> Slot | None:
        """An operand as one value for each channel, if it is that."""
        return along_axis(self.operands[name], self.channel_axis)

    def norm(self) -> dict[str, Slot] | None:
        """The parameters of a batch norm over the head's channels."""
        if self.step.problem.op is not BATCH_NORM_INFERENCE or self.taking != "x":
            return None
        vectors = {name: vector for name in NORM_OPERANDS if (vector := self.vector(name))}
        return vectors if len(vectors) == len(NORM_OPERANDS) else None


def broadcastable(step: Step) -> dict[str, Slot]:
    """A pointwise step's slots, with its parameters in shapes that broadcast over its result."""
    problem = step.problem
    assert isinstance(problem, ImageProblem)
    return {
        name: slot.reshape(parameter_shape(slot.spec, problem.outputs[0]))
        if name in problem.PARAMETERS
        else slot
        for name, slot in step.slots.items()
    }


def followers(listing: Listing, at: int) -> Iterator[Follower]:
    """In order. The head and any first few could be one step, in the place of the last."""
    head = listing.steps[at]
    y, read = head.slots["y"], [(at, head.reads)]
    channel_axis = y.ndim - 1 if head.problem.op is LINEAR else 1
    while (at_next := listing.sole_reader(y)) is not None:
        step = listing.steps[at_next]
        taking = [name for name in step.problem.input_names if step.slots[name].source == y.source]
        if step.problem.op not in POINTWISE or len(taking) > 1:
            return
        slots = broadcastable(step)
        x, result = slots[taking[0]], slots["y"]
        if not (listing.is_whole(x) and (x.shape, x.dtype) == (result.shape, result.dtype)):
            return
        views = {name: reframed(slot, x.spec, y.spec) for name, slot in slots.items()}
        operands = {name: view for name, view in views.items() if view}
        overwrites = any(slot.source == result.source for _, slots in read for slot in slots)
        can_wait = all(listing.is_unchanged(slots, since, at_next) for since, slots in read)
        if len(operands) < len(views) or overwrites or not can_wait:
            return
        yield Follower(at_next, step, taking[0], operands, channel_axis)
        y = operands["y"]
        read.append((at_next, step.reads))
