"""Batch normalisation."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import attrs

from dnnbackend.arguments import as_finite, as_flag, checked
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.activation import IDENTITY, Activation, ActivationLike, as_activation
from dnnbackend.ops.problem import (
    Feature,
    Problem,
    Signature,
    check_image,
    check_operand,
    refuse_others,
    required,
    signature,
)
from dnnbackend.runtime.dtypes import DType, float32, float64
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor

NORM_OPERANDS = ("scale", "offset", "mean", "variance")
DEFAULT_FACTOR = 0.1


@attrs.frozen(eq=False)
class BatchNorm:
    """A layer's tensors: of shape `(C,)` for spatial, or `(C, *spatial)` for per-activation.

    They are float32, or float64 for float64 data.
    """

    scale: Any
    offset: Any
    mean: Any = None
    variance: Any = None
    epsilon: float = checked(as_finite, 0, default=1e-5)


def parameter_dtype(data: DType) -> DType:
    return float64 if data == float64 else float32


def parameter_shape(parameter: TensorSpec, data: TensorSpec) -> Shape:
    """The shape in which a per-channel or per-activation parameter broadcasts over the data."""
    return (1, *parameter.shape, *[1] * (data.rank - 1 - parameter.rank))


def check_parameters(data: TensorSpec, **parameters: TensorSpec | None) -> None:
    """All must be given, and shaped like `scale`."""
    dtype = parameter_dtype(data.dtype)
    shape = required("the batch norm's scale", parameters["scale"], [dtype]).shape
    if shape not in (data.shape[1:2], data.shape[1:]):
        raise InvalidArgumentError(
            f"the batch norm's scale must have shape {data.shape[1:2]} (spatial) "
            f"or {data.shape[1:]} (per-activation), not {shape}"
        )
    for name, spec in parameters.items():
        check_operand(f"the batch norm's {name}", spec, shape, dtype)


class BatchNormResult(NamedTuple):
    y: Tensor
    saved_mean: Tensor
    saved_inv_std: Tensor


class BatchNormGradients(NamedTuple):
    dx: Tensor
    dscale: Tensor
    doffset: Tensor
    dside: Tensor | None  # where there is a side input


_FORWARD_INPUTS = "x scale offset mean variance side_input"


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class BatchNormProblem(Problem):
    """`y = activation(normalised x + side_input)`.

    A backward pass has `mean` and `variance` exactly when it is frozen. Otherwise it has the
    saved statistics, or must compute them again. Its `y` is optional.
    """

    FAMILY = "batch_norm"
    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "inference": signature(
            "batch_norm_inference", _FORWARD_INPUTS, "y", reusable="x side_input"
        ),
        "training": signature(
            "batch_norm_training",
            _FORWARD_INPUTS,
            "y saved_mean saved_inv_std",
            BatchNormResult,
            reusable="side_input",
        ),
        "backward": signature(
            "batch_norm_backward",
            "x dy scale offset mean variance saved_mean saved_inv_std y side_input",
            "dx dscale doffset dside",
            BatchNormGradients,
        ),
    }
    PARAMETERS = (*NORM_OPERANDS, "saved_mean", "saved_inv_std", "dscale", "doffset")
    VALUES = ("factor",)

    x: TensorSpec
    scale: TensorSpec
    offset: TensorSpec
    y: TensorSpec | None = None
    mean: TensorSpec | None = None
    variance: TensorSpec | None = None
    side_input: TensorSpec | None = None
    saved_mean: TensorSpec | None = None
    saved_inv_std: TensorSpec | None = None
    dy: TensorSpec | None = None
    dx: TensorSpec | None = None
    dscale: TensorSpec | None = None
    doffset: TensorSpec | None = None
    dside: TensorSpec | None = None
    epsilon: float
    activation: Activation = IDENTITY

    @property
    def frozen(self) -> bool:
        return self.kind == "backward" and self.mean is not None

    @property
    def count(self) -> int:
        """How many values each statistic is taken over."""
        return self.x.size // self.scale.size

    @property
    def updated(self) -> tuple[str, ...]:
        return ("mean", "variance") if self.kind == "training" and self.mean is not None else ()

    @property
    def batched(self) -> tuple[str, ...]:
        return super().batched if self.kind == "inference" else ()

    def _options(self) -> Mapping[Feature, bool]:
        return {
            Feature.PER_ACTIVATION: self.scale.size != self.x.shape[1],
            Feature.SIDE_INPUT: self.side_input is not None,
            Feature.ACTIVATION: bool(self.activation),
            Feature.FROZEN: self.frozen,
        }

    @property
    def flops(self) -> int:
        return {"inference": 2, "training": 6, "backward": 10}[self.kind] * self.x.size

    def launch_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        refuse_others(self, given, self.VALUES if self.kind == "training" else ())
        return {"factor": as_finite("factor", given.get("factor", DEFAULT_FACTOR), 0, 1)}


def _problem(
    kind: str, epsilon: float, activation: ActivationLike, **given: TensorSpec | None
) -> BatchNormProblem:
    """Checks the operands that `given` names; those that may be absent are left out of it."""
    x = required("x", given["x"])
    check_image("x", x.shape, min_rank=2)
    check_parameters(x, **{n: s for n, s in given.items() if n in BatchNormProblem.PARAMETERS})
    for name, spec in given.items():
        if name not in BatchNormProblem.PARAMETERS:
            check_operand(name, spec, x.shape, x.dtype)
    operands: dict[str, Any] = given
    activation = as_activation(activation)
    return BatchNormProblem(kind=kind, epsilon=epsilon, activation=activation, **operands)


def _if_any(**specs: TensorSpec | None) -> dict[str, TensorSpec | None]:
    """Optional operands that come together or not at all."""
    return specs if any(specs.values()) else {}


def batch_norm_inference(
    x: TensorSpec | None,
    scale: TensorSpec | None,
    offset: TensorSpec | None,
    mean: TensorSpec | None,
    variance: TensorSpec | None,
    side_input: TensorSpec | None,
    epsilon: float,
    activation: ActivationLike,
) -> BatchNormProblem:
    given = {"mean": mean, "variance": variance, **_if_any(side_input=side_input)}
    problem = _problem("inference", epsilon, activation, x=x, scale=scale, offset=offset, **given)
    return attrs.evolve(problem, y=problem.x.like())


def batch_norm_training(
    x: TensorSpec | None,
    scale: TensorSpec | None,
    offset: TensorSpec | None,
    mean: TensorSpec | None,
    variance: TensorSpec | None,
    side_input: TensorSpec | None,
    epsilon: float,
    activation: ActivationLike,
) -> BatchNormProblem:
    given = _if_any(mean=mean, variance=variance) | _if_any(side_input=side_input)
    problem = _problem("training", epsilon, activation, x=x, scale=scale, offset=offset, **given)
    for name in problem.updated:
        if problem.operands[name].overlaps_itself():
            raise InvalidArgumentError(f"the batch norm's {name} is updated, but overlaps itself")
    saved = TensorSpec(problem.scale.shape, problem.scale.dtype)
    return attrs.evolve(problem, y=problem.x.like(), saved_mean=saved, saved_inv_std=saved)


def batch_norm_backward(
    x: TensorSpec | None,
    dy: TensorSpec | None,
    scale: TensorSpec | None,
    offset: TensorSpec | None,
    mean: TensorSpec | None,
    variance: TensorSpec | None,
    saved_mean: TensorSpec | None,
    saved_inv_std: TensorSpec | None,
    y: TensorSpec | None,
    side_input: TensorSpec | None,
    epsilon: float,
    activation: ActivationLike,
    frozen: bool,
) -> BatchNormProblem:
    given = _if_any(saved_mean=saved_mean, saved_inv_std=saved_inv_std)
    if as_flag("frozen", frozen):
        if given:
            raise InvalidArgumentError("frozen uses norm's statistics; leave out the saved ones")
        given = {"mean": mean, "variance": variance}
    given |= {"dy": dy, **_if_any(y=y), **_if_any(side_input=side_input)}
    problem = _problem("backward", epsilon, activation, x=x, scale=scale, offset=offset, **given)
    dx, sums = problem.operands["dy"].like(), TensorSpec(problem.scale.shape, problem.scale.dtype)
    return attrs.evolve(problem, dx=dx, dscale=sums, doffset=sums, dside=side_input and dx)
