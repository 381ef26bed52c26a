"""A fully connected layer as one cuBLASLt product, with its bias and side input.

Its activations are not used: ReLU can turn NaN to 0, and GELU is the tanh form.
"""

from collections.abc import Iterator

from dnnbackend.cuda.gemm import Gemm
from dnnbackend.gpu.kernels.axes import item_count
from dnnbackend.gpu.products import as_product
from dnnbackend.ops.linear import LinearProblem
from dnnbackend.planning.runner import Runner
from dnnbackend.runtime.spec import TensorSpec


def _as_matrices(spec: TensorSpec) -> TensorSpec:
    if spec.rank > 1:
        return spec
    return TensorSpec((1, *spec.shape), spec.dtype, (0, *spec.strides), spec.aligned)


def _can_fuse(problem: LinearProblem) -> bool:
    """Only y's layout describes the side input, and the bias has none."""
    return (
        problem.output_names == ("y",)
        and not problem.activation
        and problem.side_input in (None, problem.y)
        and (problem.bias is None or problem.bias.is_plain)
    )


def runners(gemm: Gemm, problem: LinearProblem) -> Iterator[Runner]:
    if not (problem.w.size and _can_fuse(problem)):
        return
    w = problem.w
    w_transposed = TensorSpec(w.shape[::-1], w.dtype, w.strides[::-1], w.aligned)
    product = as_product(
        {"x": _as_matrices(problem.x), "w": w_transposed, "y": _as_matrices(problem.y)}
    )
    if product is None or item_count(product.batch) > 1:
        return
    if product.a.name != "w":  # cuBLASLt's bias has a value for each row of its result
        product = product.transposed()
    if product.y.is_column_major:
        yield from gemm.runners(problem, product)
