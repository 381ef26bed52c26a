"""Matrix products as a BLAS sees them: column-major, with either factor perhaps transposed."""

from collections.abc import Mapping
from typing import NamedTuple

from dnnbackend.gpu.kernels.axes import Axis, merged_axes
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.views import broadcast_strides


class Matrix(NamedTuple):
    """One matrix of an operand, with its strides in elements."""

    name: str
    spec: TensorSpec  # of the whole operand
    rows: int
    columns: int
    row_stride: int
    column_stride: int

    def transposed(self) -> "Matrix":
        name, spec, rows, columns, row_stride, column_stride = self
        return Matrix(name, spec, columns, rows, column_stride, row_stride)

    @property
    def leading_dimension(self) -> int:
        return self.column_stride if self.columns > 1 else self.rows

    @property
    def is_column_major(self) -> bool:
        return (self.rows == 1 or self.row_stride == 1) and self.leading_dimension >= self.rows

    @property
    def stored(self) -> "Matrix":
        """What the BLAS is given. Unless this is column-major, it must transpose that."""
        return self if self.is_column_major else self.transposed()


class Product(NamedTuple):
    """`y = a @ b` at each index of a batch, whose axes have the strides of a, b and y."""

    a: Matrix
    b: Matrix
    y: Matrix
    batch: list[Axis]  # y's innermost axis first

    @property
    def matrices(self) -> tuple[Matrix, Matrix, Matrix]:
        return self.a, self.b, self.y

    def transposed(self) -> "Product":
        """The same work, as `y.T = b.T @ a.T`."""
        batch: list[Axis] = [(size, (b, a, y)) for size, (a, b, y) in self.batch]
        return Product(self.b.transposed(), self.a.transposed(), self.y.transposed(), batch)

    def with_more_rows(self) -> "Product":
        """If the batch shares b, as with a layer's weights, merges a contiguous axis into rows."""
        a, b, y, ((size, (a_step, b_step, y_step)), *outer) = self
        adjoins = (a_step, y_step) == (a.rows * a.row_stride, y.rows * y.row_stride)
        if size == 1 or b_step or not (adjoins or y.rows == 1):
            return self
        a, y = (
            each._replace(rows=size * each.rows, row_stride=step // each.rows)
            for each, step in ((a, a_step), (y, y_step))
        )
        return Product(a, b, y, outer or [(1, (0, 0, 0))])


def as_product(operands: Mapping[str, TensorSpec]) -> Product | None:
    """Takes a, b and y, under any names. Gives None if a BLAS cannot read their strides.

    The product's y is column-major, so its a and b may be the given b and a, transposed.
    """
    a, b, y = (Matrix(name, s, *s.shape[-2:], *s.strides[-2:]) for name, s in operands.items())
    strides = [broadcast_strides(each.spec, y.spec.shape)[:-2] for each in (y, a, b)]
    axes = merged_axes(y.spec.shape[:-2], strides)
    product = Product(a, b, y, [(size, (*steps[1:], steps[0])) for size, steps in axes])
    product = product.with_more_rows().transposed().with_more_rows().transposed()
    if not product.y.is_column_major:
        product = product.transposed()
    return product if all(each.stored.is_column_major for each in product.matrices) else None
