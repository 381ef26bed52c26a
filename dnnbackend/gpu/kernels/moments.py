"""The mean and variance of the norms, in one read.

The moments are taken about a `pivot`, so that a large mean does not cancel them. Each function
completes a reduction that has no terms yet. Its `finish` then sees `shift`, which is the mean less
the pivot, and `biased`, the variance.
"""

from collections.abc import Iterator
from typing import Any

import attrs

from dnnbackend.gpu.kernels.reduction import Operands, Reduction
from dnnbackend.runtime.dtypes import float64
from dnnbackend.runtime.spec import TensorSpec

SAVED = "saved_mean saved_inv_std"
SAVE = "saved_mean = pivot + shift; saved_inv_std = rsqrt(biased + epsilon);"
_FINISH = """
    const Sum shift = sums[0] * share, difference = sums[1] * share - shift * shift;
    const Sum biased = difference < 0 ? 0 : difference;
"""


@attrs.frozen
class Sample:
    """The names of what an element stands for: a value, or several with this mean and variance.

    `residue` is what the mean lost by being rounded.
    """

    mean: str = "x"
    residue: str = ""
    variance: str = ""

    def complete(self, reduction: Reduction, **changes: Any) -> Reduction:
        deviation, within = f"(Sum({self.mean}) - pivot)", ""
        if self.variance:
            deviation, within = f"({deviation} + {self.residue})", f" + {self.variance}"
        terms = [deviation, f"{deviation} * {deviation}{within}"]
        return attrs.evolve(reduction, terms=terms, finish=_FINISH + reduction.finish, **changes)


_X = Sample()


def wide_moments(reduction: Reduction, sample: Sample = _X) -> Iterator[Reduction]:
    """About the first value, and in double.

    That has the range for any square of a float32, and the digits for when that value is an
    outlier. float64 has no digits to spare, so its mean is found first.
    """
    values = reduction.elements.inputs[sample.mean]
    if values.dtype != float64:
        yield sample.complete(reduction, start="pivot = centre_near(first);", wide=True)
        return
    name = f"rough_{sample.mean}"
    rough = {name: TensorSpec(reduction.kept_shape, float64)}
    yield Reduction(
        elements=Operands({sample.mean: values}),
        results=Operands({}, rough),
        terms=[sample.mean],
        finish=f"{name} = sums[0] * share;",
    )
    results = attrs.evolve(reduction.results, inputs={**rough, **reduction.results.inputs})
    start = f"pivot = centre_near({name});"
    yield sample.complete(reduction, results=results, start=start, wide=True)


def moments(reduction: Reduction, sample: Sample = _X) -> Iterator[Reduction]:
    """About the mean where the values stay in registers, which is faster than sums in double."""
    centred = sample.complete(reduction, centre=sample.mean)
    yield from [centred] if centred.is_held else wide_moments(reduction, sample)
