"""The errors of normalising by a mean and a variance, for batch, layer and group norm."""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy

from dnnbackend.conformance.bounds.model import roundoff, sum_error
from dnnbackend.conformance.families.activation import slope_error
from dnnbackend.ops.activation import Activation
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.formulas.activation import slope
from dnnbackend.runtime.dtypes import Array, DType, accumulator


class Inexact(NamedTuple):
    value: Any
    error: Any


class Statistics(NamedTuple):
    mean: Inexact
    variance: Inexact
    inv_std: Inexact


@attrs.frozen
class Normalisation:
    """Follows the errors through a norm. All of its arrays broadcast over `x`.

    Attributes:
        average: Takes the mean over each set of elements that share their statistics.
        count: The size of such a set.
        dtype: The type of `x`.
        is_centred: Whether the mean is subtracted.
    """

    average: Callable[[Array], Array]
    count: int
    dtype: DType
    is_centred: bool = True

    @property
    def roundoff(self) -> float:
        return roundoff(accumulator(self.dtype))

    def statistics(
        self, x: Array, epsilon: float, traits: frozenset[Trait], shift: Any = 0
    ) -> Statistics:
        """The sums may be taken about a point that lies up to `shift` from the mean."""
        count, dtype = self.count, self.dtype
        mean: Any = self.average(x) if self.is_centred else 0
        variance = self.average((x - mean) ** 2)
        of_mean = self.is_centred * sum_error(count + 1, self.average(abs(x)) + shift, dtype)
        of_variance = sum_error(count + 4, variance + shift**2, dtype) + of_mean**2
        # x - mean may use a running mean, and each rounding of that reaches the square.
        of_variance += 8 * self.roundoff * abs(mean) * numpy.sqrt(variance)
        if Trait.ONE_PASS_VARIANCE in traits:
            of_variance += sum_error(count + 4, mean**2, dtype) + 2 * abs(mean) * of_mean
        largest = 1 / numpy.sqrt(numpy.maximum(variance - of_variance, 0) + epsilon)
        inv_std = (variance + epsilon) ** -0.5
        smallest = (variance + of_variance + epsilon) ** -0.5  # dominates where variance is 0
        of_inv_std = numpy.maximum(largest - inv_std, inv_std - smallest)
        return Statistics(
            Inexact(mean, of_mean),
            Inexact(variance, of_variance),
            Inexact(inv_std, of_inv_std + 8 * self.roundoff * largest),
        )

    def unit(self, x: Array, mean: Inexact, inv_std: Inexact) -> Inexact:
        """`(x - mean) * inv_std`, which may be multiplied out."""
        centred = x - mean.value
        error = mean.error * (inv_std.value + inv_std.error) + abs(centred) * inv_std.error
        error += 8 * self.roundoff * (abs(x) + abs(mean.value)) * inv_std.value
        return Inexact(centred * inv_std.value, error)

    def affine(self, unit: Inexact, scale: Any, *addends: Any) -> Inexact:
        error = abs(scale) * unit.error + 4 * self.roundoff * sum(map(abs, addends))
        return Inexact(unit.value * scale + sum(addends), error)

    def activation_gradient(self, activation: Activation, z: Inexact, dy: Array) -> Inexact:
        """The size of the gradient of `z`, the activation's input."""
        if not activation:
            return Inexact(abs(dy), 16 * self.roundoff * abs(dy))
        error = abs(dy) * slope_error(activation, z.value, z.error, self.dtype)
        return Inexact(abs(dy * slope(activation, z.value)), error)

    def sums(
        self, dz: Inexact, unit: Inexact, total: Callable[[Array], Array], count: int
    ) -> tuple[Inexact, Inexact]:
        """The sizes of the totals of `dz` and of `dz * unit`, each over `count` elements."""
        plain, weighted = total(dz.value), total(dz.value * abs(unit.value))
        of_plain = total(dz.error) + sum_error(count, plain, self.dtype)
        of_weighted = total(dz.error * (abs(unit.value) + unit.error) + dz.value * unit.error)
        of_weighted += sum_error(count + 2, weighted, self.dtype)
        return Inexact(plain, of_plain), Inexact(weighted, of_weighted)

    def through_statistics(self, dunit: Inexact, unit: Inexact) -> Inexact:
        """Adds to the size of `dunit` the gradients that pass through the mean and the variance."""
        plain, weighted = self.sums(dunit, unit, self.average, self.count)
        size = dunit.value + self.is_centred * plain.value + abs(unit.value) * weighted.value
        spread = (abs(unit.value) + unit.error) * weighted.error + unit.error * weighted.value
        return Inexact(size, dunit.error + self.is_centred * plain.error + spread)

    def dx_error(self, inner: Inexact, inv_std: Inexact) -> Any:
        """The error of `inner * inv_std`."""
        error = (inv_std.value + inv_std.error) * (inner.error + 8 * self.roundoff * inner.value)
        return error + inv_std.error * inner.value
