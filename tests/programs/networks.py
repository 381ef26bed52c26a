"""Small functions to compile, and the comparison with their eager calls."""

import numpy as np

import dnnbackend as dnn
from dnnbackend.programs.nesting import flattened
from tests.helpers import get, put, randn

CONV = dnn.ConvolutionDescriptor(padding=1)
SHAPE = 2, 4, 6, 6


def drawn(support, *shape, seed=0):
    return put(support, randn(*shape, seed=seed))


def drawn_norm(support, channels, seed=0):
    scale, offset, mean, deviation = randn(4, channels, seed=seed)
    return dnn.BatchNorm(*(put(support, each) for each in (scale, offset, mean, deviation**2 + 1)))


def residual_block(support):
    """The function, and its filter and batch norm."""
    w, norm = drawn(support, 4, 4, 3, 3, seed=1), drawn_norm(support, 4)

    def block(x):
        y = support.batch_norm_inference(support.convolve(x, w, CONV), norm)
        y = support.activate(support.elementwise("add", y, x), "relu")
        return support.pool(y, dnn.PoolingDescriptor("max", 2))

    return block, w, norm


def assert_same(results, expected):
    for got, wanted in zip(flattened(results)[0], flattened(expected)[0], strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(get(got), get(wanted), rtol=2e-5, atol=2e-5)


def checked(support, function, *arguments, **options):
    """The function's program, which has given the answer of its eager calls."""
    program = support.compile(function, *arguments, **options)
    assert_same(program(*arguments), function(*arguments))
    return program


def operations_of(program):
    return [plan.problem.op.name for plan in program.steps]
