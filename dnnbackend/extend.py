"""The public names for adding an operation, a lowering or a fast runner from another package."""

from dnnbackend.ops.methods import Options
from dnnbackend.ops.operation import Operation, operations, register_operation
from dnnbackend.ops.problem import Axis, ImageProblem, check_operand, required
from dnnbackend.planning.candidates import place_of
from dnnbackend.planning.lowerings import register_lowering
from dnnbackend.planning.lowerings.lowering import Lowering
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.planning.runner import Packing
from dnnbackend.planning.shortcut import AddressLaunch
from dnnbackend.planning.steps import Passed, Slot
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.runtime.dtypes import ignoring_float_errors
from dnnbackend.support.describing import describe

__all__ = [
    "AddressLaunch",
    "Axis",
    "ImageProblem",
    "Lowering",
    "Operation",
    "Options",
    "Packing",
    "Passed",
    "Recipe",
    "Slot",
    "check_operand",
    "describe",
    "ignoring_float_errors",
    "operations",
    "place_of",
    "register_formula",
    "register_lowering",
    "register_operation",
    "required",
]
