"""What resizing and adaptive pooling share: each brings the spatial axes to a given size."""

from collections.abc import Iterable
from typing import NamedTuple

import attrs

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.problem import Axis, ImageProblem, check_image
from dnnbackend.ops.window import PerAxis, as_per_axis, per_axis
from dnnbackend.runtime.dtypes import Array
from dnnbackend.runtime.spec import MAX_ELEMENTS, Shape, TensorSpec


class Taps(NamedTuple):
    """A sparse matrix along one axis: `result[targets[i]] += weights[i] * source[sources[i]]`."""

    targets: Array
    sources: Array
    weights: Array

    def transposed(self) -> "Taps":
        return Taps(self.sources, self.targets, self.weights)


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class ResamplingProblem(ImageProblem):
    x: TensorSpec
    y: TensorSpec

    empty_result = 0.0  # never used: an empty input has an empty output

    def independent_axes(self) -> Iterable[Axis]:
        return self.batch_axis(), self.channel_axis()

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """For each spatial axis, the size of `x` and that of `y`."""
        return list(zip(self.x.shape[2:], self.y.shape[2:], strict=True))


def resampled_shape(x_name: str, x: Shape, size_name: str, size: PerAxis) -> Shape:
    check_image(x_name, x)
    sizes = per_axis(size_name, as_per_axis(size_name, size), len(x) - 2)
    # Positions are exact fractions, whose numerators must fit in 64 bits.
    if any(old * new >= MAX_ELEMENTS for old, new in zip(x[2:], sizes, strict=True)):
        raise InvalidArgumentError(
            f"{size_name} {sizes} is too large for {x_name} {x}: along each axis, the product of "
            "the two sizes must be under 2**60"
        )
    return (*x[:2], *sizes)
