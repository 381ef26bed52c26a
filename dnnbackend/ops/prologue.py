"""A fused convolution that first transforms its input. Only programs state this problem."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from dnnbackend.ops.activation import IDENTITY, Activation
from dnnbackend.ops.batch_norm import NORM_OPERANDS
from dnnbackend.ops.fused_convolution import FUSED_CONVOLVE, FusedConvolutionProblem
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor

X_NORM_OPERANDS = tuple(f"x_{name}" for name in NORM_OPERANDS)


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class PrologueProblem(FusedConvolutionProblem):
    """The fused convolution of `gate * x_activation(batch_norm(x))`, padded with zeros.

    The batch norm is spatial, and `gate` is `(N, C, 1, ...)`. Each part is optional.

    It has no formula. A program keeps the parts as they are, unless the backend offers a runner.
    """

    FAMILY = "prologue"
    PARAMETERS = (*FusedConvolutionProblem.PARAMETERS, *X_NORM_OPERANDS)

    x_scale: TensorSpec | None = None
    x_offset: TensorSpec | None = None
    x_mean: TensorSpec | None = None
    x_variance: TensorSpec | None = None
    x_epsilon: float | None = None  # None without a batch norm
    x_activation: Activation = IDENTITY
    gate: TensorSpec | None = None

    def own_features(self) -> Mapping[Any, bool]:
        # With this feature, it never reaches a runner that claims every problem.
        return {**super().own_features(), **self.x_activation.mode_feature(), self.FAMILY: True}

    def independent_axes(self) -> Iterator[Axis]:
        yield next(super().independent_axes())  # the batch


PROLOGUE: Operation[Tensor] = register_operation(
    Operation(
        "convolve_with_prologue",
        PrologueProblem,
        PrologueProblem,
        None,
        inputs=(*FUSED_CONVOLVE.inputs, *X_NORM_OPERANDS, "gate"),
        outputs="y",
        reusable="side_input",
        features=PrologueProblem.FAMILY,
    )
)
