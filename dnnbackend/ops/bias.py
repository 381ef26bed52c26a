"""The gradient of a bias: a sum over all axes but the channels."""

from collections.abc import Iterable, Mapping
from typing import Unpack

import attrs

from dnnbackend.arguments import as_flag
from dnnbackend.ops.features import Feature
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, ImageProblem, check_image, required
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class BiasGradientProblem(ImageProblem):
    FAMILY = "bias_gradient"
    PARAMETERS = ("db",)

    dy: TensorSpec
    db: TensorSpec
    accumulate: bool = False

    empty_result = 0.0

    def independent_axes(self) -> Iterable[Axis]:
        return self.batch_axis(), self.channel_axis()

    @property
    def updated(self) -> tuple[str, ...]:
        return ("db",) if self.accumulate else ()

    def own_features(self) -> Mapping[Feature, bool]:
        return {Feature.ACCUMULATE: self.accumulate}

    @property
    def flops(self) -> int:
        return self.dy.size


def convolve_backward_bias(dy: TensorSpec | None, accumulate: bool) -> BiasGradientProblem:
    dy = required("dy", dy)
    check_image("dy", dy.shape, min_rank=2)
    db, accumulate = TensorSpec(dy.shape[1:2], dy.dtype), as_flag("accumulate", accumulate)
    return BiasGradientProblem(kind="backward", dy=dy, db=db, accumulate=accumulate)


class BiasMethods(Methods):
    def convolve_backward_bias(
        self, dy: Operand, *, accumulate: bool = False, **options: Unpack[Options]
    ) -> Tensor:
        """The gradient of a bias: the sum of `dy` over each channel.

        Args:
            dy: The gradient of the output, `(N, C, *spatial)`.
            accumulate: Whether to add the result to `out`, which must then be given.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `db`, of shape `(C,)`.

        Raises:
            InvalidArgumentError: `dy` is not a float tensor with 2 to 5 axes.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(CONVOLVE_BACKWARD_BIAS, (dy,), (accumulate,), None, options)


CONVOLVE_BACKWARD_BIAS = register_operation(
    Operation(
        "convolve_backward_bias",
        BiasGradientProblem,
        convolve_backward_bias,
        BiasMethods.convolve_backward_bias,
        inputs="dy",
        outputs="db",
        kinds="backward",
    )
)
