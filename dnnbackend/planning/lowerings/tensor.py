"""Copies and arithmetic for backends that have only the basic types and operations."""

from collections.abc import Callable, Iterable
from typing import Any

from dnnbackend.ops.activation import WITH_ANY_ACTIVATION, ActivationProblem
from dnnbackend.ops.elementwise_backward import ElementwiseBackwardProblem
from dnnbackend.ops.features import WITH_ANY_TYPE
from dnnbackend.ops.problem import Problem
from dnnbackend.ops.tensor import (
    WITH_ANY_ARITHMETIC,
    ElementwiseProblem,
    FillProblem,
    TransformProblem,
)
from dnnbackend.planning.lowerings.activation import basic_activations
from dnnbackend.planning.lowerings.arithmetic import (
    basic_arithmetic,
    basic_gradients,
    summed_gradients,
)
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.steps import Slot
from dnnbackend.runtime.dtypes import bool_, int32, int64, uint8
from dnnbackend.runtime.spec import MAX_RANK


def _reinterpreted(slot: Slot) -> Slot:
    """A view of bools as bytes, or of each int64 as its two halves."""
    if slot.dtype == bool_:
        return slot.pieces(uint8)[..., 0]
    return slot.pieces(int32) if slot.dtype == int64 else slot


def reinterpreted(problem: TransformProblem | FillProblem, recipe: Recipe) -> bool:
    """Moves bool and int64 data as other integers, where the bits need no conversion."""
    source, target = problem.dtype, problem.y.dtype
    is_verbatim = source == target and not problem.scaled
    if source == bool_:
        applies = is_verbatim or target not in (bool_, int64)
    else:
        is_copy = isinstance(problem, TransformProblem) and is_verbatim
        applies = source == int64 and is_copy and problem.y.rank < MAX_RANK
    if applies:
        recipe.rerun({name: _reinterpreted(slot) for name, slot in recipe.operands.items()})
    return applies


def _stand_in(
    name: str, problem: Any, build: Callable[[Any, Recipe], bool], handles: Iterable[str]
) -> Lowering:
    """A lowering that is offered only without a runner, since it could never beat one."""

    def build_if_needed(problem: Problem, recipe: Recipe) -> bool:
        return not recipe.is_offered(problem) and build(problem, recipe)

    return Lowering(name, problem, build_if_needed, handles)


REINTERPRETED = _stand_in(
    "reinterpreted", (TransformProblem, FillProblem), reinterpreted, WITH_ANY_TYPE
)
SUMMED_GRADIENTS = Lowering("summed_gradients", ElementwiseBackwardProblem, summed_gradients)
FROM_BASIC_OPERATIONS = (
    _stand_in("basic_arithmetic", ElementwiseProblem, basic_arithmetic, WITH_ANY_ARITHMETIC),
    _stand_in("basic_gradients", ElementwiseBackwardProblem, basic_gradients, WITH_ANY_ARITHMETIC),
    _stand_in("basic_activations", ActivationProblem, basic_activations, WITH_ANY_ACTIVATION),
)
