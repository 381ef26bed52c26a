"""Group norm, and so instance norm."""

import math
from collections.abc import Iterable, Mapping
from typing import Unpack

import attrs

from dnnbackend.arguments import as_finite, as_int
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.activation import IDENTITY, Activation, ActivationLike, as_activation
from dnnbackend.ops.features import Feature
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.norm import (
    AFFINE_OPERANDS,
    NORM_FEATURES,
    NormGradients,
    NormProblem,
    NormResult,
    check_affine,
)
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, ImageProblem, check_image, required, sample_axis
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class GroupNormProblem(NormProblem, ImageProblem):
    """Each sample's channels form `groups` runs, and each run is normalised by itself."""

    FAMILY = "group_norm"
    PARAMETERS = (*AFFINE_OPERANDS, "saved_mean", "saved_inv_std")

    groups: int
    activation: Activation = IDENTITY

    @property
    def statistics_shape(self) -> Shape:
        return self.x.shape[0], self.groups

    @property
    def grouped_shape(self) -> Shape:
        samples, channels, *spatial = self.x.shape
        return samples, self.groups, channels // self.groups, math.prod(spatial)

    def independent_axes(self) -> Iterable[Axis]:
        return (sample_axis(self, 0, AFFINE_OPERANDS),)

    def own_features(self) -> Mapping[str, bool]:
        return {
            **super().own_features(),
            Feature.ACTIVATION: bool(self.activation),
            **self.activation.mode_feature(),
        }


def group_norm(
    x: TensorSpec | None,
    scale: TensorSpec | None,
    offset: TensorSpec | None,
    groups: int,
    epsilon: float,
    activation: ActivationLike,
) -> GroupNormProblem:
    x = required("x", x)
    check_image("x", x.shape, min_rank=2)
    if x.shape[1] % (groups := as_int("groups", groups, 1)):
        raise InvalidArgumentError(f"groups {groups} must divide the {x.shape[1]} channels of x")
    check_affine(x, x.shape[1:2], scale, offset)
    return GroupNormProblem(
        x=x,
        y=x.like(),
        scale=scale,
        offset=offset,
        groups=groups,
        epsilon=as_finite("epsilon", epsilon, 0),
        activation=as_activation(activation),
    )


def group_norm_training(
    x: TensorSpec | None,
    scale: TensorSpec | None,
    offset: TensorSpec | None,
    groups: int,
    epsilon: float,
    activation: ActivationLike,
) -> GroupNormProblem:
    return group_norm(x, scale, offset, groups, epsilon, activation).as_training()


def group_norm_backward(
    x: TensorSpec | None,
    dy: TensorSpec | None,
    scale: TensorSpec | None,
    offset: TensorSpec | None,
    saved_mean: TensorSpec | None,
    saved_inv_std: TensorSpec | None,
    groups: int,
    epsilon: float,
    activation: ActivationLike,
) -> GroupNormProblem:
    forward = group_norm(x, scale, offset, groups, epsilon, activation)
    return forward.as_backward(dy, saved_mean, saved_inv_std)


class GroupNormMethods(Methods):
    def group_norm(
        self,
        x: Operand,
        groups: int,
        scale: Operand = None,
        offset: Operand = None,
        *,
        epsilon: float = 1e-5,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> Tensor:
        """`activation((x - mean) / sqrt(variance + epsilon) * scale + offset)`, for each group.

        Args:
            x: `(N, C, *spatial)`, with 0 to 3 spatial axes. It may also be `out`.
            groups: How many groups each sample's channels form. Instance norm has C.
            scale: `(C,)`, in the type of `x` or, for 16-bit data, float32.
            offset: Likewise.
            epsilon: Added to the variance, which is the biased one.
            activation: An `Activation`, the name of its mode, or None.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, in the shape, type and layout of `x`.

        Raises:
            InvalidArgumentError: `groups` does not divide C, or a parameter does not fit `x`.
            UnsupportedError: This backend cannot run the call.
        """
        inputs, settings = (x, scale, offset), (groups, epsilon, activation)
        return self.run_operation(GROUP_NORM, inputs, settings, None, options)

    def group_norm_training(
        self,
        x: Operand,
        groups: int,
        scale: Operand = None,
        offset: Operand = None,
        *,
        epsilon: float = 1e-5,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> NormResult:
        """`group_norm`, which also keeps its statistics for `group_norm_backward`.

        Args:
            x: `(N, C, *spatial)`, with 0 to 3 spatial axes.
            groups: As for `group_norm`.
            scale: Likewise.
            offset: Likewise.
            epsilon: Likewise.
            activation: Likewise.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `saved_mean` and `saved_inv_std`. The last two are `(N, groups)`, and float32 for
            16-bit data.

        Raises:
            InvalidArgumentError: `groups` does not divide C, or a parameter does not fit `x`.
            UnsupportedError: This backend cannot run the call.
        """
        inputs, settings = (x, scale, offset), (groups, epsilon, activation)
        return self.run_operation(GROUP_NORM_TRAINING, inputs, settings, None, options)

    def group_norm_backward(
        self,
        x: Operand,
        dy: Operand,
        groups: int,
        scale: Operand = None,
        offset: Operand = None,
        saved_mean: Operand = None,
        saved_inv_std: Operand = None,
        *,
        epsilon: float = 1e-5,
        activation: ActivationLike = None,
        **options: Unpack[Options],
    ) -> NormGradients:
        """The gradients of `group_norm`, through its activation too.

        Args:
            x: The forward pass's input.
            dy: The gradient of its result.
            groups: The forward pass's.
            scale: Likewise.
            offset: Likewise.
            saved_mean: From `group_norm_training`. The statistics are optional, and only save work.
            saved_inv_std: Likewise.
            epsilon: The forward pass's.
            activation: Likewise.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, `dscale` and `doffset`. A parameter that is not given has None for its gradient.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other or `groups`.
            UnsupportedError: This backend cannot run the call.
        """
        inputs = x, dy, scale, offset, saved_mean, saved_inv_std
        settings = groups, epsilon, activation
        return self.run_operation(GROUP_NORM_BACKWARD, inputs, settings, None, options)


GROUP_NORM = register_operation(
    Operation(
        "group_norm",
        GroupNormProblem,
        group_norm,
        GroupNormMethods.group_norm,
        inputs="x scale offset",
        outputs="y",
        reusable="x",
        features=NORM_FEATURES,
    )
)
GROUP_NORM_TRAINING = register_operation(
    Operation(
        "group_norm_training",
        GroupNormProblem,
        group_norm_training,
        GroupNormMethods.group_norm_training,
        inputs="x scale offset",
        outputs="y saved_mean saved_inv_std",
        result=NormResult,
        kinds="training",
        features=NORM_FEATURES,
    )
)
GROUP_NORM_BACKWARD = register_operation(
    Operation(
        "group_norm_backward",
        GroupNormProblem,
        group_norm_backward,
        GroupNormMethods.group_norm_backward,
        inputs="x dy scale offset saved_mean saved_inv_std",
        outputs="dx dscale doffset",
        result=NormGradients,
        kinds="backward",
        features=NORM_FEATURES,
    )
)
