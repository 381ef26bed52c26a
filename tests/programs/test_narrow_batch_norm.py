"""A batch norm whose parameters have the data's 16-bit type, called and compiled."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnbackend as dnn


def operands(support):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-2, 3, shape) for shape in [(2, 8, 4, 4), (8, 8, 1, 1)])
    arrays = x, w, *rng.uniform(0.5, 2, (4, 8))
    return [support.device.to_device(each.astype(np.float16)) for each in arrays]


@pytest.mark.parametrize("after_convolution", [False, True])
def test_it_gives_the_answer_of_wide_parameters(support, after_convolution):
    x, w, *narrow = operands(support)
    wide = [support.transform(each, dtype="float32") for each in narrow]

    def network(x, parameters=narrow):
        x = support.convolve(x, w, dnn.ConvolutionDescriptor()) if after_convolution else x
        return support.batch_norm_inference(x, dnn.BatchNorm(*parameters), activation="relu")

    expected = network(x, wide).numpy()
    assert_allclose(network(x).numpy(), expected, rtol=2**-10)
    # Folding rounds each of the eight weights of a sum to 16 bits.
    bound = 2**-10 * abs(expected).max()
    assert_allclose(support.compile(network, x)(x).numpy(), expected, rtol=2**-10, atol=bound)


@pytest.mark.parametrize("compiled", [False, True])
def test_training_gives_the_wide_results_rounded(support, compiled):
    x, _, *narrow = operands(support)
    wide = [support.transform(each, dtype="float32") for each in narrow]

    def step(x, *parameters):
        norm = dnn.BatchNorm(*parameters)
        y, *saved = support.batch_norm_training(x, norm, factor=0.5)
        return y, *saved, *support.batch_norm_backward(x, x, norm, *saved)[:3]

    got = (support.compile(step, x, *narrow) if compiled else step)(x, *narrow)
    assert [str(each.dtype) for each in got[1:]] == ["float32"] * 2 + ["float16"] * 3
    for mine, expected in zip([*got, *narrow], [*step(x, *wide), *wide], strict=True):
        assert_allclose(mine.numpy(), expected.numpy(), rtol=2**-10, atol=2**-20)


def test_all_four_must_be_narrow(reference):
    x, _, *narrow = operands(reference)
    narrow[3] = reference.transform(narrow[3], dtype="float32")
    with pytest.raises(dnn.InvalidArgumentError, match="scale must have type float32"):
        reference.batch_norm_inference(x, dnn.BatchNorm(*narrow))
