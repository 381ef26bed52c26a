"""What layer norm and group norm share. Both take their statistics within one sample."""

import abc
import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import attrs

from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.activation import IDENTITY
from dnnbackend.ops.problem import Problem, check_operand, check_parameter
from dnnbackend.runtime.dtypes import accumulator
from dnnbackend.runtime.spec import Shape, TensorSpec
from dnnbackend.runtime.tensor import Tensor

NORM_SCALE, NORM_OFFSET = "norm_scale", "norm_offset"
WIDE_PARAMETERS = "wide_parameters"  # float32 for 16-bit data
NORM_FEATURES = NORM_SCALE, NORM_OFFSET, WIDE_PARAMETERS
AFFINE_OPERANDS = "scale", "offset", "dscale", "doffset"
# Axes of `NormProblem.grouped_shape`.
WITHIN_GROUP, SHARING_A_PARAMETER = (2, 3), (0, 3)


class NormResult(NamedTuple):
    y: Tensor
    saved_mean: Tensor | None  # RMS norm has none
    saved_inv_std: Tensor


class NormGradients(NamedTuple):
    dx: Tensor
    dscale: Tensor | None
    doffset: Tensor | None


@attrs.frozen(kw_only=True, slots=False, cache_hash=True)
class NormProblem(Problem):
    """The kinds are `forward`, `training`, which also writes the statistics, and `backward`."""

    x: TensorSpec
    y: TensorSpec
    scale: TensorSpec | None = None
    offset: TensorSpec | None = None
    saved_mean: TensorSpec | None = None
    saved_inv_std: TensorSpec | None = None
    dy: TensorSpec | None = None
    dx: TensorSpec | None = None
    dscale: TensorSpec | None = None
    doffset: TensorSpec | None = None
    epsilon: float

    activation = IDENTITY  # only group norm makes this a field
    empty_result = 0.0

    @property
    @abc.abstractmethod
    def statistics_shape(self) -> Shape:
        """The shape of `saved_mean` and `saved_inv_std`."""

    @property
    @abc.abstractmethod
    def grouped_shape(self) -> Shape:
        """`x` as `(samples, groups, channels of a group, positions)`, in row-major order."""

    @property
    def count(self) -> int:
        """The number of elements that share their statistics."""
        return math.prod(self.grouped_shape[2:])

    @property
    def parameter_shape(self) -> Shape:
        """The shape in which a parameter broadcasts over `grouped_shape`."""
        return *self.grouped_shape[1:3], 1

    @property
    def is_centred(self) -> bool:
        """Whether the mean is subtracted."""
        return True

    @property
    def lacks_statistics(self) -> bool:
        """Whether this is a backward pass that must find the statistics again."""
        return self.kind == "backward" and self.saved_inv_std is None

    def own_features(self) -> Mapping[str, bool]:
        parameters = filter(None, (self.scale, self.offset))
        return {
            NORM_SCALE: self.scale is not None,
            NORM_OFFSET: self.offset is not None,
            WIDE_PARAMETERS: any(each.dtype != self.x.dtype for each in parameters),
        }

    def as_training(self) -> Self:
        """For a forward problem, the one that also saves the statistics."""
        saved = TensorSpec(self.statistics_shape, accumulator(self.dtype))
        mean = saved if self.is_centred else None
        return attrs.evolve(self, kind="training", saved_mean=mean, saved_inv_std=saved)

    def as_backward(
        self, dy: TensorSpec | None, mean: TensorSpec | None, inv_std: TensorSpec | None
    ) -> Self:
        """For a forward problem, its gradient. It validates the arguments."""
        dy = check_operand("dy", dy, self.x.shape, self.dtype)
        if mean is not None and not self.is_centred:
            raise InvalidArgumentError("saved_mean is given, but RMS norm has none")
        if self.is_centred and (mean is None) != (inv_std is None):
            raise InvalidArgumentError("give both saved_mean and saved_inv_std, or neither")
        for name, saved in ("saved_mean", mean), ("saved_inv_std", inv_std):
            if saved is not None:
                check_operand(name, saved, self.statistics_shape, accumulator(self.dtype))
        return attrs.evolve(
            self,
            kind="backward",
            saved_mean=mean,
            saved_inv_std=inv_std,
            dy=dy,
            dx=TensorSpec.packed(dy.shape, dy.dtype, self.layout_of("x", dy.layout)),
            dscale=self.scale and TensorSpec(self.scale.shape, self.scale.dtype),
            doffset=self.offset and TensorSpec(self.offset.shape, self.offset.dtype),
        )


def check_affine(
    x: TensorSpec, shape: Shape, scale: TensorSpec | None, offset: TensorSpec | None
) -> None:
    for name, spec in ("scale", scale), ("offset", offset):
        if spec is not None:
            check_parameter(name, spec, shape, x.dtype)
