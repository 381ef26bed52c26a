"""Batch normalisation."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Unpack

import attrs

from dnnbackend.arguments import as_finite, as_flag, as_instance, checked
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.activation import IDENTITY, Activation, ActivationLike, as_activation
from dnnbackend.ops.features import Feature
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import (
    Axis,
    ImageProblem,
    check_image,
    check_operand,
    refuse_others,
    required,
)
from dnnbackend.runtime.dtypes import HALVES, DType, float32, float64
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor

NORM_OPERANDS = ("scale", "offset", "mean", "variance")
DEFAULT_FACTOR = 0.1
NARROW_PARAMETERS = "narrow_parameters"  # in the 16-bit type of the data


@attrs.frozen(eq=False)
class BatchNorm:
    """A batch-norm layer's tensors. They are float32, or float64 for float64 data.

    All have shape `(C,)` for spatial batch norm, or `(C, *spatial)` for per-activation. Outside
    a fusion, all may have the data's 16-bit type instead.

    Args:
        scale: Multiplies the normalised values.
        offset: Is added to them.
        mean: The running mean. Training may leave out both running statistics.
        variance: The running variance.
        epsilon: Is added to the variance.
    """

    scale: Any
    offset: Any
    mean: Any = None
    variance: Any = None
    epsilon: float = checked(as_finite, 0, default=1e-5)


def norm_operands(name: str, norm: BatchNorm) -> tuple[Operand, Operand, Operand, Operand]:
    """The tensors of the argument `name`, in the order of `NORM_OPERANDS`."""
    as_instance(name, norm, BatchNorm)
    return norm.scale, norm.offset, norm.mean, norm.variance


def parameter_dtype(data: DType) -> DType:
    return float64 if data == float64 else float32


def parameter_shape(parameter: TensorSpec, data: TensorSpec) -> Shape:
    """The shape in which a per-channel or per-activation parameter broadcasts over the data."""
    return (1, *parameter.shape, *[1] * (data.rank - 1 - parameter.rank))


def check_parameters(data: TensorSpec, **parameters: TensorSpec | None) -> None:
    """All must be given, and shaped like `scale`."""
    _check_parameters(data, parameter_dtype(data.dtype), parameters)


def _check_parameters(
    data: TensorSpec, dtype: DType, parameters: Mapping[str, TensorSpec | None]
) -> None:
    shape = required("the batch norm's scale", parameters["scale"], [dtype]).shape
    if shape not in (data.shape[1:2], data.shape[1:]):
        raise InvalidArgumentError(
            f"the batch norm's scale must have shape {data.shape[1:2]} (spatial) "
            f"or {data.shape[1:]} (per-activation), not {shape}"
        )
    for name, spec in parameters.items():
        wanted = dtype if name in NORM_OPERANDS else parameter_dtype(data.dtype)
        check_operand(f"the batch norm's {name}", spec, shape, wanted)


class BatchNormResult(NamedTuple):
    y: Tensor
    saved_mean: Tensor
    saved_inv_std: Tensor


class BatchNormGradients(NamedTuple):
    dx: Tensor
    dscale: Tensor
    doffset: Tensor
    dside: Tensor | None  # where there is a side input


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class BatchNormProblem(ImageProblem):
    """`y = activation(normalised x + side_input)`.

    A backward pass has `mean` and `variance` exactly when it is frozen. Otherwise it has the
    saved statistics, or must compute them again. Its `y` is optional.
    """

    FAMILY = "batch_norm"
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

    empty_result = 0.0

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

    def independent_axes(self) -> Iterator[Axis]:
        if self.kind == "inference":
            yield self.batch_axis()
        yield self.channel_axis()

    def own_features(self) -> Mapping[Any, bool]:
        return {
            Feature.PER_ACTIVATION: self.scale.size != self.x.shape[1],
            Feature.SIDE_INPUT: self.side_input is not None,
            Feature.ACTIVATION: bool(self.activation),
            Feature.FROZEN: self.frozen,
            NARROW_PARAMETERS: self.scale.dtype in HALVES,
            **self.activation.mode_feature(),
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
    """Requires every operand in `given`, so the caller leaves out the absent optional ones."""
    x = required("x", given["x"])
    check_image("x", x.shape, min_rank=2)
    parameters = {n: s for n, s in given.items() if n in BatchNormProblem.PARAMETERS}
    is_narrow = all(s and s.dtype == x.dtype for n, s in given.items() if n in NORM_OPERANDS)
    _check_parameters(x, x.dtype if is_narrow else parameter_dtype(x.dtype), parameters)
    for name, spec in given.items():
        if name not in BatchNormProblem.PARAMETERS:
            check_operand(name, spec, x.shape, x.dtype)
    operands: dict[str, Any] = given
    activation = as_activation(activation)
    return BatchNormProblem(kind=kind, epsilon=epsilon, activation=activation, **operands)


def _if_any(**specs: TensorSpec | None) -> dict[str, TensorSpec | None]:
    """All of these operands if any is given, and otherwise none."""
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
    saved = TensorSpec(problem.scale.shape, parameter_dtype(problem.dtype))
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


class BatchNormMethods(Methods):
    def batch_norm_inference(
        self,
        x: Operand,
        norm: BatchNorm,
        *,
        side_input: Operand = None,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """Normalises with the running statistics: `activation(normalised x + side_input)`.

        Args:
            x: The input, `(N, C, *spatial)`, with 2 to 5 axes. It may also be `out`.
            norm: The parameters and running statistics.
            side_input: A tensor like `x`, added before the activation.
            activation: An `Activation`, the name of its mode, or None.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, in the shape, type and layout of `x`.

        Raises:
            InvalidArgumentError: A tensor is missing, or has the wrong shape or type.
            UnsupportedError: This backend cannot run the call.
        """
        inputs = x, *norm_operands("norm", norm), side_input
        settings = norm.epsilon, activation
        return self.run_operation(BATCH_NORM_INFERENCE, inputs, settings, None, options)

    def batch_norm_training(
        self,
        x: Operand,
        norm: BatchNorm,
        *,
        factor: float = DEFAULT_FACTOR,
        side_input: Operand = None,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> BatchNormResult:
        """Normalises with the batch's statistics, and updates the running statistics in place.

        Args:
            x: The input, `(N, C, *spatial)`, with 2 to 5 axes.
            norm: The parameters, and the running statistics if there are any.
            factor: From 0 to 1: `running = (1 - factor) * running + factor * batch`.
            side_input: A tensor like `x`, added before the activation.
            activation: An `Activation`, the name of its mode, or None.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, and `saved_mean` and `saved_inv_std` for the backward pass.

        Raises:
            InvalidArgumentError: A tensor is missing, or has the wrong shape or type.
            UnsupportedError: This backend cannot run the call.
        """
        inputs = x, *norm_operands("norm", norm), side_input
        settings, values = (norm.epsilon, activation), {"factor": factor}
        return self.run_operation(BATCH_NORM_TRAINING, inputs, settings, values, options)

    def batch_norm_backward(
        self,
        x: Operand,
        dy: Operand,
        norm: BatchNorm,
        saved_mean: Operand = None,
        saved_inv_std: Operand = None,
        *,
        y: Operand = None,
        side_input: Operand = None,
        activation: ActivationLike = None,
        frozen: bool = False,
        **options: Unpack[Options],
    ) -> BatchNormGradients:
        """The gradients of `batch_norm_training`, or with `frozen` of `batch_norm_inference`.

        Args:
            x: The forward pass's input.
            dy: The gradient of its result.
            norm: The forward pass's.
            saved_mean: From the forward pass. Without it, the statistics are computed again.
            saved_inv_std: Given together with `saved_mean`.
            y: The forward pass's result. It is optional, and may save work.
            side_input: The forward pass's, if it had one.
            activation: Likewise.
            frozen: Whether the forward pass used the running statistics.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, `dscale`, `doffset`, and `dside`, which is None without a side input.

        Raises:
            InvalidArgumentError: A tensor is missing, or has the wrong shape or type.
            UnsupportedError: This backend cannot run the call.
        """
        scale, offset, mean, variance = norm_operands("norm", norm)
        if not as_flag("frozen", frozen):
            mean = variance = None
        inputs = x, dy, scale, offset, mean, variance, saved_mean, saved_inv_std, y, side_input
        settings = norm.epsilon, activation, frozen
        return self.run_operation(BATCH_NORM_BACKWARD, inputs, settings, None, options)


BATCH_NORM_INFERENCE = register_operation(
    Operation(
        "batch_norm_inference",
        BatchNormProblem,
        batch_norm_inference,
        BatchNormMethods.batch_norm_inference,
        inputs="x scale offset mean variance side_input",
        outputs="y",
        kinds="inference",
        reusable="x side_input",
        features=NARROW_PARAMETERS,
    )
)
BATCH_NORM_TRAINING = register_operation(
    Operation(
        "batch_norm_training",
        BatchNormProblem,
        batch_norm_training,
        BatchNormMethods.batch_norm_training,
        inputs="x scale offset mean variance side_input",
        outputs="y saved_mean saved_inv_std",
        result=BatchNormResult,
        kinds="training",
        reusable="side_input",
        features=NARROW_PARAMETERS,
    )
)
BATCH_NORM_BACKWARD = register_operation(
    Operation(
        "batch_norm_backward",
        BatchNormProblem,
        batch_norm_backward,
        BatchNormMethods.batch_norm_backward,
        inputs="x dy scale offset mean variance saved_mean saved_inv_std y side_input",
        outputs="dx dscale doffset dside",
        result=BatchNormGradients,
        kinds="backward",
        features=NARROW_PARAMETERS,
    )
)
