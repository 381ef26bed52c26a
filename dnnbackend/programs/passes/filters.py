"""Repacks a transposed convolution's filters, where the backend then runs it in one launch."""

from collections.abc import Sequence

from dnnbackend.ops.transposed_convolution import CONVOLVE_TRANSPOSED
from dnnbackend.planning.steps import Step
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.target import Target
from dnnbackend.runtime.spec import Layout, TensorSpec


def repack_filters(listing: Listing, target: Target) -> Listing:
    """Tensor cores want the terms of a sum to adjoin, and these are along the first axis."""
    replacements: dict[int, Sequence[Step]] = {}
    writers = []
    for at, step in enumerate(listing.steps):
        if step.problem.op is not CONVOLVE_TRANSPOSED:
            continue
        w, writer = step.slots["w"], listing.writer()
        exchanged = w.permute(order := (1, 0, *range(2, w.ndim)))
        spec = TensorSpec.packed(exchanged.shape, w.dtype, Layout.CHANNELS_LAST)
        packed = writer.copy(exchanged, writer.temporary(spec))
        new = step.with_slots({"w": packed.permute(order)})
        has_runner = target.planner.has_own_runner
        gains_runner = has_runner(new.problem) and not has_runner(step.problem)
        if gains_runner and target.keeps_fusion(new, [step]) and target.can_run(*writer.steps):
            replacements[at] = [*writer.steps, new]
            writers.append(writer)
    return listing.replacing(replacements, *writers)
