"""Batch normalisation."""

from collections.abc import Mapping
from typing import Any, ClassVar

import attrs

from dnnbackend.arguments import as_finite, checked
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.activation import IDENTITY, Activation, ActivationLike, as_activation
from dnnbackend.ops.problem import (
    Feature,
    Problem,
    Signature,
    check_image,
    check_operand,
    required,
    signature,
)
from dnnbackend.runtime.dtypes import DType, float32, float64
from dnnbackend.runtime.spec import Shape, TensorSpec

NORM_OPERANDS = ("scale", "offset", "mean", "variance")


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


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class BatchNormProblem(Problem):
    """`y = activation(normalised x + side_input)`."""

    FAMILY = "batch_norm"
    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "inference": signature(
            "batch_norm_inference", "x scale offset mean variance side_input", "y"
        ),
    }
    PARAMETERS = NORM_OPERANDS
    REUSABLE = ("x", "side_input")

    x: TensorSpec
    y: TensorSpec
    scale: TensorSpec
    offset: TensorSpec
    mean: TensorSpec | None = None
    variance: TensorSpec | None = None
    side_input: TensorSpec | None = None
    epsilon: float
    activation: Activation = IDENTITY

    def _options(self) -> Mapping[Feature, bool]:
        return {
            Feature.PER_ACTIVATION: self.scale.size != self.x.shape[1],
            Feature.SIDE_INPUT: self.side_input is not None,
            Feature.ACTIVATION: bool(self.activation),
        }

    @property
    def flops(self) -> int:
        return 2 * self.x.size


def batch_norm_inference(
    x: TensorSpec | None,
    scale: TensorSpec,
    offset: TensorSpec,
    mean: TensorSpec | None,
    variance: TensorSpec | None,
    side_input: TensorSpec | None,
    epsilon: float,
    activation: ActivationLike,
) -> BatchNormProblem:
    x = required("x", x)
    check_image("x", x.shape, min_rank=2)
    check_parameters(x, scale=scale, offset=offset, mean=mean, variance=variance)
    if side_input is not None:
        check_operand("side_input", side_input, x.shape, x.dtype)
    return BatchNormProblem(
        kind="inference",
        x=x,
        y=x.like(),
        scale=scale,
        offset=offset,
        mean=mean,
        variance=variance,
        side_input=side_input,
        epsilon=epsilon,
        activation=as_activation(activation),
    )
