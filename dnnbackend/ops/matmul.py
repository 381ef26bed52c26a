"""Matrix products."""

from collections.abc import Mapping
from typing import ClassVar

import attrs
import numpy

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.problem import Feature, Problem, Signature, StepFeature, required, signature
from dnnbackend.runtime.spec import TensorSpec


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class MatmulProblem(Problem):
    """`y = a @ b` in the last two axes. Any others broadcast."""

    FAMILY = "matmul"
    SIGNATURES: ClassVar[dict[str, Signature]] = {"forward": signature("matmul", "a b", "y")}
    PARAMETERS = ("a", "b", "y")

    a: TensorSpec
    b: TensorSpec
    y: TensorSpec

    def _options(self) -> Mapping[Feature | StepFeature, bool]:
        return {
            Feature.BROADCAST: self.a.shape[:-2] != self.b.shape[:-2],
            StepFeature.WIDE_RESULT: self.y.dtype != self.a.dtype,
        }

    @property
    def flops(self) -> int:
        return 2 * self.y.size * self.a.shape[-1]


def matmul(a: TensorSpec | None, b: TensorSpec | None) -> MatmulProblem:
    a = required("a", a)
    b = required("b", b, [a.dtype])
    if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
        raise InvalidArgumentError(
            f"a must be (..., M, K) and b (..., K, N), not {a.shape} and {b.shape}"
        )
    try:
        batch = numpy.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise InvalidArgumentError(f"a {a.shape} and b {b.shape} do not broadcast") from None
    return MatmulProblem(a=a, b=b, y=TensorSpec((*batch, a.shape[-2], b.shape[-1]), a.dtype))
