"""Layer norm and RMS norm."""

import math
from collections.abc import Iterable, Mapping
from typing import Unpack

import attrs

from dnnbackend.arguments import as_axis, as_finite, as_flag
from dnnbackend.errors import InvalidArgumentError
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
from dnnbackend.ops.problem import Axis, required, sample_axis
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor

RMS = "rms"
_FEATURES = *NORM_FEATURES, RMS


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class LayerNormProblem(NormProblem):
    """It normalises over the axes from `axis` on. `axis` is never negative."""

    FAMILY = "layer_norm"

    axis: int
    rms: bool = False

    @property
    def statistics_shape(self) -> Shape:
        return self.x.shape[: self.axis]

    @property
    def grouped_shape(self) -> Shape:
        return math.prod(self.statistics_shape), 1, math.prod(self.x.shape[self.axis :]), 1

    @property
    def is_centred(self) -> bool:
        return not self.rms

    def independent_axes(self) -> Iterable[Axis]:
        return (sample_axis(self, axis, AFFINE_OPERANDS) for axis in range(self.axis))

    def own_features(self) -> Mapping[str, bool]:
        return {**super().own_features(), RMS: self.rms}


def layer_norm(
    x: TensorSpec | None,
    scale: TensorSpec | None,
    offset: TensorSpec | None,
    axis: int,
    epsilon: float,
    rms: bool,
) -> LayerNormProblem:
    x = required("x", x)
    axis = as_axis("axis", axis, "x", x.shape)
    if 0 in x.shape[axis:]:
        raise InvalidArgumentError(f"x {x.shape} has nothing to normalise from axis {axis} on")
    check_affine(x, x.shape[axis:], scale, offset)
    return LayerNormProblem(
        x=x,
        y=TensorSpec(x.shape, x.dtype),
        scale=scale,
        offset=offset,
        axis=axis,
        epsilon=as_finite("epsilon", epsilon, 0),
        rms=as_flag("rms", rms),
    )


def layer_norm_training(
    x: TensorSpec | None,
    scale: TensorSpec | None,
    offset: TensorSpec | None,
    axis: int,
    epsilon: float,
    rms: bool,
) -> LayerNormProblem:
    return layer_norm(x, scale, offset, axis, epsilon, rms).as_training()


def layer_norm_backward(
    x: TensorSpec | None,
    dy: TensorSpec | None,
    scale: TensorSpec | None,
    offset: TensorSpec | None,
    saved_mean: TensorSpec | None,
    saved_inv_std: TensorSpec | None,
    axis: int,
    epsilon: float,
    rms: bool,
) -> LayerNormProblem:
    forward = layer_norm(x, scale, offset, axis, epsilon, rms)
    return forward.as_backward(dy, saved_mean, saved_inv_std)


class LayerNormMethods(Methods):
    def layer_norm(
        self,
        x: Operand,
        scale: Operand = None,
        offset: Operand = None,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
        rms: bool = False,
        **options: Unpack[Options],
    ) -> Tensor:
        """`(x - mean) / sqrt(variance + epsilon) * scale + offset`, over the last axes.

        Args:
            x: A float tensor. It may also be `out`.
            scale: In the shape `x.shape[axis:]`, and the type of `x` or, for 16-bit data, float32.
            offset: Likewise.
            axis: The first of the axes that are normalised. A negative one counts from the end.
            epsilon: Added to the variance, which is the biased one.
            rms: Whether to take the mean as zero, which gives RMS norm.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, row-major, in the shape and type of `x`.

        Raises:
            InvalidArgumentError: `axis` is out of range, or a parameter does not fit `x`.
            UnsupportedError: This backend cannot run the call.
        """
        inputs, settings = (x, scale, offset), (axis, epsilon, rms)
        return self.run_operation(LAYER_NORM, inputs, settings, None, options)

    def layer_norm_training(
        self,
        x: Operand,
        scale: Operand = None,
        offset: Operand = None,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
        rms: bool = False,
        **options: Unpack[Options],
    ) -> NormResult:
        """`layer_norm`, which also keeps its statistics for `layer_norm_backward`.

        Args:
            x: A float tensor.
            scale: As for `layer_norm`.
            offset: Likewise.
            axis: Likewise.
            epsilon: Likewise.
            rms: Likewise.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `saved_mean` (None with `rms`) and `saved_inv_std`. The last two have the shape
            `x.shape[:axis]`, and are float32 for 16-bit data.

        Raises:
            InvalidArgumentError: `axis` is out of range, or a parameter does not fit `x`.
            UnsupportedError: This backend cannot run the call.
        """
        inputs, settings = (x, scale, offset), (axis, epsilon, rms)
        return self.run_operation(LAYER_NORM_TRAINING, inputs, settings, None, options)

    def layer_norm_backward(
        self,
        x: Operand,
        dy: Operand,
        scale: Operand = None,
        offset: Operand = None,
        saved_mean: Operand = None,
        saved_inv_std: Operand = None,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
        rms: bool = False,
        **options: Unpack[Options],
    ) -> NormGradients:
        """The gradients of `layer_norm`.

        Args:
            x: The forward pass's input.
            dy: The gradient of its result.
            scale: The forward pass's.
            offset: Likewise.
            saved_mean: From `layer_norm_training`. The statistics are optional, and only save work.
            saved_inv_std: Likewise.
            axis: The forward pass's.
            epsilon: Likewise.
            rms: Likewise.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `dx`, `dscale` and `doffset`. A parameter that is not given has None for its gradient.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other or `axis`.
            UnsupportedError: This backend cannot run the call.
        """
        inputs, settings = (x, dy, scale, offset, saved_mean, saved_inv_std), (axis, epsilon, rms)
        return self.run_operation(LAYER_NORM_BACKWARD, inputs, settings, None, options)


LAYER_NORM = register_operation(
    Operation(
        "layer_norm",
        LayerNormProblem,
        layer_norm,
        LayerNormMethods.layer_norm,
        inputs="x scale offset",
        outputs="y",
        reusable="x",
        features=_FEATURES,
    )
)
LAYER_NORM_TRAINING = register_operation(
    Operation(
        "layer_norm_training",
        LayerNormProblem,
        layer_norm_training,
        LayerNormMethods.layer_norm_training,
        inputs="x scale offset",
        outputs="y saved_mean saved_inv_std",
        result=NormResult,
        kinds="training",
        features=_FEATURES,
    )
)
LAYER_NORM_BACKWARD = register_operation(
    Operation(
        "layer_norm_backward",
        LayerNormProblem,
        layer_norm_backward,
        LayerNormMethods.layer_norm_backward,
        inputs="x dy scale offset saved_mean saved_inv_std",
        outputs="dx dscale doffset",
        result=NormGradients,
        kinds="backward",
        features=_FEATURES,
    )
)
