"""For the passes that save data movement: backends with a preference, and counts of copies."""

import dnnbackend as dnn
from dnnbackend.programs.views import memory_order
from dnnbackend.reference import ReferenceSupport
from tests.helpers import put, randn


class PrefersLast(ReferenceSupport):
    """Its convolutions take any strides."""

    LAYOUT = "channels_last"

    def preferred_layout(self, problem):
        return self.LAYOUT


class PrefersFirst(PrefersLast):
    LAYOUT = "channels_first"


class NeedsPacked(PrefersLast):
    """As in a vendor's library, a convolution of other strides costs copies."""

    def convolution_runners(self, problem):
        return (
            () if dnn.Feature.STRIDED in problem.features else super().convolution_runners(problem)
        )

    def fused_convolution_runners(self, problem):
        is_strided = dnn.Feature.STRIDED in problem.features
        return () if is_strided else super().fused_convolution_runners(problem)


def weights(support, *shape, seed=0, **options):
    """Small enough that a deep network's values stay near 1."""
    values = randn(*shape, seed=seed)
    return put(support, values * values[0].size ** -0.5, **options)


def convolved(support, x, filters, window=3, seed=0, **settings):
    groups, dtype = settings.get("groups", 1), x.dtype
    shape = filters, x.shape[1] // groups, *[window] * (x.ndim - 2)
    conv = dnn.ConvolutionDescriptor(**{"padding": "same", **settings})
    return support.convolve(x, weights(support, *shape, seed=seed, dtype=dtype), conv)


def contiguous(support, x):
    return support.transform(x, layout="channels_first")


def launches(plans):
    """The problems that reach the backend's own runners."""
    return [each for plan in plans for each in (launches(plan.steps) or [plan.problem])]


def copies(program):
    moving = "transform", "concatenate"
    return [each for each in launches(program.steps) if each.op.name in moving]


def innermost(spec):
    return [axis for axis in memory_order(spec) if spec.shape[axis] > 1][-1]


def convolutions(program):
    return [plan.problem for plan in program.steps if "convolve" in plan.problem.op.name]
