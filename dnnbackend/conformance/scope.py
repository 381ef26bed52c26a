"""What the strategies may draw, so that a backend that supports little still gets real cases."""

from collections.abc import Iterable

import attrs

from dnnbackend.ops.problem import Problem
from dnnbackend.runtime.dtypes import DType, bfloat16, float16, float32, float64

RANKS = ("0-D", "1-D", "2-D", "3-D")  # by the number of spatial axes
THIN = "thin"  # one axis is longer than a block or a grid of threads
SQUARE = "square"  # wide windows, the same on every axis; drawn only when favoured
THIN_SIZES = (257, 769, 65_537)
CHANNEL_COUNTS = (1, 2, 3, 8, 5, 16, 4)  # multiples of 8 reach vectorised kernels


@attrs.frozen
class Scope:
    """Narrows what the strategies draw.

    Args:
        dtypes: The types of the first operand.
        without: What to leave out: features, ranks such as "3-D", and "thin" shapes.
        favoured: The options to draw far more often than usual.
    """

    dtypes: tuple[DType, ...] = (float32, float16, bfloat16, float64)
    without: frozenset[str] = frozenset()
    favoured: frozenset[str] = frozenset()

    def narrowed(self, supported: Iterable[Problem], unsupported: Iterable[Problem]) -> "Scope":
        """Leaves out each feature and rank that has occurred only in unsupported problems."""
        refused = {each for problem in unsupported for each in _properties(problem)}
        taken = {each for problem in supported for each in _properties(problem)}
        # Until something is supported, no rank can be blamed.
        return attrs.evolve(self, without=frozenset(refused - (taken or set(RANKS))))


def _properties(problem: Problem) -> set[str]:
    spatial_axes = problem.inputs[0].rank - 2
    rank = [RANKS[spatial_axes]] if 0 <= spatial_axes < len(RANKS) else []
    return {*problem.features, *rank, "plain"}


EVERYTHING = Scope()
