"""The gate of a squeeze-and-excitation block, as one launch. Only programs state this problem."""

from collections.abc import Iterable, Mapping

import attrs

from dnnbackend.ops.activation import Activation
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, Problem
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ExcitationProblem(Problem):
    """`y = gate_activation(activation(mean(x) @ w.T + bias) @ gate_w.T + gate_bias)`.

    `x` is `(N, positions, C)`, and the mean is over its positions. Like `EpilogueProblem`, it has
    no formula, and is used only on a backend that offers a runner for it.
    """

    FAMILY = "excitation"

    x: TensorSpec
    w: TensorSpec
    gate_w: TensorSpec
    y: TensorSpec
    bias: TensorSpec | None = None
    gate_bias: TensorSpec | None = None
    activation: Activation
    gate_activation: Activation

    empty_result = 0.0

    def independent_axes(self) -> Iterable[Axis]:
        return ()

    def own_features(self) -> Mapping[str, bool]:
        return {self.FAMILY: True}  # so that it never reaches a runner that claims every problem

    @property
    def flops(self) -> int:
        return self.x.size + 2 * self.x.shape[0] * (self.w.size + self.gate_w.size)


EXCITATION: Operation[Tensor] = register_operation(
    Operation(
        "excitation",
        ExcitationProblem,
        ExcitationProblem,
        None,
        inputs="x w bias gate_w gate_bias",
        outputs="y",
        features=ExcitationProblem.FAMILY,
    )
)
