"""Gives every batch norm wide parameters, which are all that the later passes know."""

from dnnbackend.ops.batch_norm import NARROW_PARAMETERS
from dnnbackend.planning.lowerings.batch_norm import write_widened
from dnnbackend.programs.listing import Listing
from dnnbackend.programs.target import Target


def widen_parameters(listing: Listing, target: Target) -> Listing:
    writer = listing.writer()
    for step in listing.steps:
        if NARROW_PARAMETERS in step.problem.features and not step.algorithm:
            write_widened(writer, step)
        else:
            writer.steps.append(step)
    return listing.with_steps(writer.steps, writer)
