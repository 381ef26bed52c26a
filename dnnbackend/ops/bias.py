"""The gradient of a bias: a sum over all axes but the channels."""

from collections.abc import Mapping
from typing import ClassVar

import attrs

from dnnbackend.arguments import as_flag
from dnnbackend.ops.problem import Feature, Problem, Signature, check_image, required, signature
from dnnbackend.runtime.spec import TensorSpec


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class BiasGradientProblem(Problem):
    FAMILY = "bias_gradient"
    SIGNATURES: ClassVar[dict[str, Signature]] = {
        "backward": signature("convolve_backward_bias", "dy", "db")
    }
    PARAMETERS = ("db",)

    dy: TensorSpec
    db: TensorSpec
    accumulate: bool = False

    @property
    def updated(self) -> tuple[str, ...]:
        return ("db",) if self.accumulate else ()

    def _options(self) -> Mapping[Feature, bool]:
        return {Feature.ACCUMULATE: self.accumulate}

    @property
    def flops(self) -> int:
        return self.dy.size


def convolve_backward_bias(dy: TensorSpec | None, accumulate: bool) -> BiasGradientProblem:
    dy = required("dy", dy)
    check_image("dy", dy.shape, min_rank=2)
    db, accumulate = TensorSpec(dy.shape[1:2], dy.dtype), as_flag("accumulate", accumulate)
    return BiasGradientProblem(kind="backward", dy=dy, db=db, accumulate=accumulate)
