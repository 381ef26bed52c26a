"""Ways to solve a problem through other problems on the same device.

Each lowering fills a recipe and returns True, or returns False where it does not apply.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial

from dnnbackend.ops.problem import Feature
from dnnbackend.planning.lowerings.composite import composed
from dnnbackend.planning.lowerings.convolution import (
    as_float64,
    flip_copy,
    matmul_as_convolution,
    padded_copy,
    unfused,
)
from dnnbackend.planning.lowerings.general import (
    accumulate_after,
    as_2d,
    batch_slices,
    converted,
    recomputed_indices,
)
from dnnbackend.planning.lowerings.im2col import convolution_as_matmul
from dnnbackend.planning.recipe import Recipe

Lowering = Callable[[Recipe], bool]


# In order of preference. A step of the problem's own family uses only later stages, so
# lowering always ends.
_STAGES: tuple[dict[str, Lowering], ...] = (
    {"composed": composed},
    {"as_convolution": matmul_as_convolution},
    {"recomputed_indices": recomputed_indices},
    {"batch_slices": batch_slices},
    {"as_2d": as_2d},
    {"unfused": unfused},
    {"accumulate_after": accumulate_after},
    {"flip_copy": flip_copy},
    {"asymmetric_pad": partial(padded_copy, Feature.ASYMMETRIC)},
    {
        "packed_copies": partial(converted, False, False),
        "other_layout": partial(converted, True, False),
        # In this stage, so that no conversion leads to it: it needs none.
        "im2col": convolution_as_matmul,
        "as_float32": partial(converted, False, True),
        "as_float32_other_layout": partial(converted, True, True),
        "as_float64": as_float64,
    },
    {"explicit_pad": partial(padded_copy, Feature.PADDING)},
)

# Each of these two solves a problem through the other's family, so no step below one may use the
# other.
INVERSES = {"as_convolution": "im2col", "im2col": "as_convolution"}


def lowerings(
    blank: Callable[[], Recipe], first_stage: int, only: str | None, excluded: Collection[str]
) -> Iterator[tuple[str, Recipe, int]]:
    """The name and recipe of each lowering that applies, with the stage that follows its own."""
    for index, stage in enumerate(_STAGES[first_stage:], first_stage):
        for name, lower in stage.items():
            if only in (None, name) and name not in excluded and lower(recipe := blank()):
                yield name, recipe, index + 1
