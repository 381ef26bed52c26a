"""What follows a product in a fusion, as one pass. Only lowerings state this problem."""

from collections.abc import Mapping

import attrs

from dnnbackend.ops.activation import Activation
from dnnbackend.ops.features import Feature
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import PointwiseProblem
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class EpilogueProblem(PointwiseProblem):
    """`y = activation(x_scale * x + bias + side_scale * side_input)`.

    With `dy` it is the activation's gradient instead, `y = dy * slope(...)`, which unlike
    `activate_backward` does not need the forward result.

    `bias` broadcasts as in NumPy, and the operands' types may differ. It has no formula, so the
    reference does not offer it: a lowering uses it only where `Recipe.is_offered` says so.
    """

    FAMILY = "epilogue"
    SCALES = ("x_scale", "side_scale")

    x: TensorSpec
    y: TensorSpec
    bias: TensorSpec | None = None
    side_input: TensorSpec | None = None
    dy: TensorSpec | None = None
    activation: Activation

    def own_features(self) -> Mapping[str, bool]:
        return {
            self.FAMILY: True,  # so that it never reaches a runner that claims every problem
            Feature.BIAS: self.bias is not None,
            Feature.SIDE_INPUT: self.side_input is not None,
            Feature.ACTIVATION: bool(self.activation),
            **self.activation.mode_feature(),
        }


EPILOGUE: Operation[Tensor] = register_operation(
    Operation(
        "epilogue",
        EpilogueProblem,
        EpilogueProblem,
        None,
        inputs="x bias side_input dy",
        outputs="y",
        reusable="x side_input",
        features=EpilogueProblem.FAMILY,
    )
)
