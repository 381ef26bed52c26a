"""The `reduce` command: sums, means, maxima and minima."""

from dnnbackend.driver import flags
from dnnbackend.driver.activation import FORWARD_FIRST, read_passes, write_pass
from dnnbackend.driver.command import Job, OutsideInterfaceError
from dnnbackend.driver.flags import COUNT, SWITCH, Family, Flag, Given, Values, shown
from dnnbackend.ops.reduce import ReduceProblem, reduce, reduce_backward
from dnnbackend.runtime.dtypes import DType, bfloat16, float16, float32, float64
from dnnbackend.runtime.spec import TensorSpec

# miopenReduceTensorOp_t also has the product, the largest magnitude and two norms.
_OPERATIONS = {0: "sum", 2: "min", 3: "max", 5: "mean"}
_TYPE_CODES = {float16: 0, float32: 1, bfloat16: 5, float64: 6}  # miopenDataType_t
_LOST_SCALES = "MIOpen logs only half of a float64 -A and -B, so they are taken as 1 and 0"


def _check_blending(given: Given, dtype: DType) -> None:
    if given.logged and dtype == float64 and given["alpha"] == 0:
        given.notes.append(_LOST_SCALES)
    elif given["alpha"] != 1:
        raise given.error("alpha", f"it cannot be honoured: {flags.NOT_BLENDED}")


def _check_arithmetic(given: Given, problem: ReduceProblem) -> None:
    if problem.selects and given["IndicesUsed"]:
        raise given.error("IndicesUsed", "it cannot be honoured: reduce gives no indices")
    # In float64 the driver overrides the flag's default.
    own_type_is_right = problem.selects or problem.dtype == float64
    right_types = (float32, problem.dtype) if own_type_is_right else (float32,)
    if given["CompType"] not in [_TYPE_CODES[each] for each in right_types]:
        raise given.error(
            "CompType", "it cannot be honoured: only float64 data is not computed in float32"
        )


def _read(given: Given, dtype: DType) -> list[Job]:
    shape, axes = given["DimLengths"], tuple(set(given["DimsToReduce"]))
    if not shape:
        raise given.error("DimLengths", "give the sizes, such as 8,64,49")
    if not axes or max(axes) >= len(shape):
        raise given.error("DimsToReduce", f"give one or more axes from 0 to {len(shape) - 1}")
    if (operation := _OPERATIONS.get(given["ReduceOp"])) is None:
        raise OutsideInterfaceError(f"reduce -O {given['ReduceOp']}")
    forward = reduce(x := TensorSpec(shape, dtype), operation, axes, False)
    _check_blending(given, dtype)
    _check_arithmetic(given, forward)
    backward = reduce_backward(x, forward.y, forward.y, operation, axes, False)
    return read_passes(given, Job(forward), Job(backward))


def write(problem: ReduceProblem) -> Values:
    return {
        "DimLengths": problem.x.shape,
        "DimsToReduce": problem.axes,
        "ReduceOp": next(code for code, name in _OPERATIONS.items() if name == problem.operation),
        **write_pass(problem.kind),
    }


REDUCE = Family(
    "a sum, mean, maximum or minimum",
    {
        "reduce": float32,
        "reducefp16": float16,
        "reducebfp16": bfloat16,
        "reducefp64": float64,
        "reducefp": float32,  # as MIOpen logs it
    },
    (
        shown("D", "DimLengths", "100,60,16,240", flags.integers(1), "the input's sizes"),
        shown("R", "DimsToReduce", "0,2", flags.integers(0), "the axes to reduce"),
        shown("O", "ReduceOp", 0, flags.integer(0, 7), "0 sum, 2 min, 3 max, 5 mean"),
        Flag("C", "CompType", "1", COUNT, "the arithmetic: 1 float32, or 6 for float64 data"),
        Flag("I", "IndicesUsed", "0", SWITCH, "only 0 with min and max: there are no indices"),
        Flag("A", "alpha", "1", flags.real, f"only 1: {flags.NOT_BLENDED}"),
        FORWARD_FIRST,
        *flags.control_flags(1),
        flags.inert("N", "NanPropagation", "0", "a NaN always propagates", SWITCH),
        flags.DUMP_OUTPUT,
        flags.refused("B", "beta", "0", flags.NOT_BLENDED, flags.real),
        flags.refused("d", "in_data", "", flags.NO_FILES),
    ),
    _read,
    size_flags="D",
)
