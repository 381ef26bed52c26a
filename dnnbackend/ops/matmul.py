"""Matrix products."""

from collections.abc import Iterable, Mapping
from typing import Unpack

import attrs
import numpy

from dnnbackend.arguments import as_flag
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.features import Feature
from dnnbackend.ops.methods import Methods, Operand, Options
from dnnbackend.ops.operation import Operation, register_operation
from dnnbackend.ops.problem import Axis, Problem, required
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import Tensor

# A feature of im2col's steps: 16-bit matrices whose product is left in float32.
WIDE_RESULT = "wide_result"
# Not `Feature.ACCUMULATE`: runners claimed that one before a matmul could accumulate.
ACCUMULATE_PRODUCT = "accumulate_product"


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class MatmulProblem(Problem):
    """`y = a @ b` in the last two axes. Any others broadcast."""

    FAMILY = "matmul"

    a: TensorSpec
    b: TensorSpec
    y: TensorSpec
    accumulate: bool = False

    empty_result = 0.0

    @property
    def updated(self) -> tuple[str, ...]:
        return ("y",) if self.accumulate else ()

    def independent_axes(self) -> Iterable[Axis]:
        return ()

    def own_features(self) -> Mapping[str, bool]:
        return {
            Feature.BROADCAST: self.a.shape[:-2] != self.b.shape[:-2],
            WIDE_RESULT: self.y.dtype != self.a.dtype,
            ACCUMULATE_PRODUCT: self.accumulate,
        }

    @property
    def flops(self) -> int:
        return 2 * self.y.size * self.a.shape[-1]


def matmul(a: TensorSpec | None, b: TensorSpec | None, accumulate: bool = False) -> MatmulProblem:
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
    y = TensorSpec((*batch, a.shape[-2], b.shape[-1]), a.dtype)
    return MatmulProblem(a=a, b=b, y=y, accumulate=as_flag("accumulate", accumulate))


class MatmulMethods(Methods):
    def matmul(
        self, a: Operand, b: Operand, *, accumulate: bool = False, **options: Unpack[Options]
    ) -> Tensor:
        """`a @ b` in the last two axes. Any others broadcast.

        Args:
            a: `(..., M, K)`. For a transpose, pass a permuted view.
            b: `(..., K, N)`, in the same float type.
            accumulate: Whether to add the result to `out`, which must then be given.
            **options: `out`, `stream`, `scratch` and `algorithm`; see `DnnSupport`.

        Returns:
            `y`, `(..., M, N)`.

        Raises:
            InvalidArgumentError: The shapes or types do not fit each other.
            UnsupportedError: This backend cannot run the call.
        """
        return self.run_operation(MATMUL, (a, b), (accumulate,), None, options)


MATMUL = register_operation(
    Operation(
        "matmul",
        MatmulProblem,
        matmul,
        MatmulMethods.matmul,
        inputs="a b",
        outputs="y",
        features=(WIDE_RESULT, ACCUMULATE_PRODUCT),
    )
)
