"""A subclass's override of an operation governs `problem()`, as it did in the release."""

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnbackend as dnn
from dnnbackend.reference import ReferenceSupport

_rng = np.random.default_rng(0)
X, W = _rng.normal(size=(2, 3, 6, 6)), _rng.normal(size=(4, 3, 3, 3))
PLAIN, PADDED = dnn.ConvolutionDescriptor(), dnn.ConvolutionDescriptor(padding=1)
MAX, AVERAGE = dnn.PoolingDescriptor("max", 2), dnn.PoolingDescriptor("average", 2)
OVERLAPPING = dnn.PoolingDescriptor("max", 2, stride=1)


class ChangesArguments(ReferenceSupport):
    def convolve(self, x, w, conv, **options):
        return super().convolve(x, w, attrs.evolve(conv, padding=1), **options)

    def pool(self, x, pooling, **options):
        return super().pool(x, attrs.evolve(pooling, stride=1), **options)

    def pad(self, x, padding, **options):
        return super().pad(x, padding, value=7, **options)


class Delegates(ReferenceSupport):
    def convolve(self, x, w, conv, **options):
        return self.fused_convolve(x, w, conv, activation="relu", **options)

    def pool(self, x, pooling, **options):
        return self.pool_training(x, pooling, **options).y


class DelegatesToAnOverride(ChangesArguments):
    def fused_convolve(self, x, w, conv, **options):
        return self.convolve(x, w, conv, **options)


class PostProcesses(ReferenceSupport):
    """Its problem is that of the first call. What follows needs a real result, and must not run."""

    def convolve(self, x, w, conv, **options):
        return self.activate(super().convolve(x, w, PADDED, **options).numpy(), "relu")

    def pool(self, x, pooling, **options):
        return super().pool(x, AVERAGE, **options).numpy() * 2


class HasState(ReferenceSupport):
    def __init__(self):
        super().__init__()
        self.conv = PADDED

    def convolve(self, x, w, conv=None, **options):
        return super().convolve(x, w, conv or self.conv, **options)


def call(operation, *arguments, **keywords):
    return operation, arguments, keywords


@pytest.mark.parametrize(
    ("backend", "asked", "meant"),
    [
        (ChangesArguments, call("convolve", X, W, PLAIN), call("convolve", X, W, PADDED)),
        (ChangesArguments, call("pool", X, MAX), call("pool", X, OVERLAPPING)),
        (ChangesArguments, call("pad", X, 1), call("pad", X, 1, value=7)),
        (
            Delegates,
            call("convolve", X, W, PLAIN),
            call("fused_convolve", X, W, PLAIN, activation="relu"),
        ),
        (Delegates, call("pool", X, MAX), call("pool_training", X, MAX)),
        (
            DelegatesToAnOverride,
            call("fused_convolve", X, W, PLAIN),
            call("convolve", X, W, PADDED),
        ),
        (PostProcesses, call("convolve", X, W, PLAIN), call("convolve", X, W, PADDED)),
        (PostProcesses, call("pool", X, MAX), call("pool", X, AVERAGE)),
        (HasState, call("convolve", X, W), call("convolve", X, W, PADDED)),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else None,
)
@pytest.mark.parametrize("operands", ["arrays", "specs"])
def test_an_override_governs_the_problem(reference, backend, asked, meant, operands):
    support, (operation, arguments, _) = backend(), asked
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    if operands == "specs":
        specs = [dnn.TensorSpec(each.shape, each.dtype) for each in arrays]
        arguments = *specs, *arguments[len(arrays) :]
    problem = support.problem(operation, *arguments)
    method, arguments, keywords = meant
    assert problem == reference.problem(method, *arguments, **keywords)

    got = support.plan(problem)(*arrays)
    wanted = getattr(reference, method)(*arguments, **keywords)
    if method == "pool_training":
        got, wanted = got.y, wanted.y
    assert_allclose(got.numpy(), wanted.numpy())


def test_an_override_still_runs_whole_after_stating_a_problem(reference):
    support = PostProcesses()
    support.problem("pool", X, MAX)
    assert_allclose(support.pool(X, MAX), reference.pool(X, AVERAGE).numpy() * 2)


@pytest.mark.backend("rocm", "cuda")  # the cache does not serve the host
def test_the_pooling_cache_does_not_change_the_problem_of_an_overridden_pool(support):
    """After a backward pass, a real `pool` runs `pool_training` to keep the indices."""

    class Overlapping(type(support)):
        def pool(self, x, pooling, **options):
            return super().pool(x, OVERLAPPING, **options)

    subclass, x = Overlapping(), support.device.to_device(X, dtype="float32")
    for _ in range(2):
        y = subclass.pool(x, MAX)
        subclass.pool_backward(x, y, y, OVERLAPPING)
    assert subclass.pooling_cache.stats.hits == 1
    assert subclass.problem("pool", x, MAX) == support.problem("pool", x.spec, OVERLAPPING)


def test_an_override_that_calls_no_operation_has_no_problem():
    class Computes(ReferenceSupport):
        def activate(self, x, activation, **options):
            return x

    with pytest.raises(dnn.InvalidArgumentError, match=r"Computes\.activate"):
        Computes().problem("activate", X, "relu")
