"""The modes of `pad`, and their gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnbackend as dnn
from tests.frameworks import NO_TORCH
from tests.helpers import get, put, randn, spec


@pytest.mark.parametrize(
    ("mode", "y", "dx"),
    [
        ("constant", [0, 0, 1, 2, 3, 0], [4, 8, 16]),
        ("reflect", [3, 2, 1, 2, 3, 2], [4, 42, 17]),
        ("replicate", [1, 1, 1, 2, 3, 3], [7, 8, 48]),
        ("circular", [2, 3, 1, 2, 3, 1], [36, 9, 18]),
    ],
)
def test_each_mode_by_hand(support, mode, y, dx):
    x, dy = put(support, [[[1, 2, 3]]]), put(support, [[[1, 2, 4, 8, 16, 32]]])
    assert get(support.pad(x, [(2, 1)], mode=mode)).ravel().tolist() == y
    assert get(support.pad_backward(dy, [(2, 1)], mode=mode)).ravel().tolist() == dx


@pytest.mark.parametrize("mode", list(dnn.PadMode))
@pytest.mark.parametrize("padding", [[(3, 0)], [(1, 3), (2, 2)], [(3, 3), (0, 1), (2, 1)]])
def test_padding_agrees_with_pytorch(reference, mode, padding):
    torch = pytest.importorskip("torch", reason=NO_TORCH)
    x = randn(2, 3, *(4, 3, 3)[: len(padding)]).astype(float)
    leaf = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.pad(leaf, [each for pair in padding[::-1] for each in pair], mode.value)
    dy = randn(*y.shape, seed=1).astype(float)
    y.backward(torch.tensor(dy))
    assert_allclose(get(reference.pad(x, padding, mode=mode)), y.detach())
    assert_allclose(get(reference.pad_backward(dy, padding, mode=mode)), leaf.grad)


@pytest.mark.parametrize(("mode", "most"), [("reflect", 2), ("circular", 3)])
def test_a_border_goes_over_its_axis_only_once(reference, mode, most):
    assert reference.problem("pad", spec(1, 1, 3), most, mode=mode).y.shape[2] == 3 + 2 * most
    message = f"padding .* {mode} can add at most {most} to an axis of 3"
    with pytest.raises(dnn.InvalidArgumentError, match=message):
        reference.problem("pad", spec(1, 1, 3), [(0, most + 1)], mode=mode)
    with pytest.raises(dnn.InvalidArgumentError, match=message):
        reference.problem("pad_backward", spec(1, 1, 4 + most), [(most + 1, 0)], mode=mode)


def test_bad_arguments_are_named(reference):
    x = np.ones((1, 1, 4), np.float32)
    with pytest.raises(dnn.InvalidArgumentError, match="value is for the mode constant"):
        reference.pad(x, 1, mode="reflect", value=1)
    with pytest.raises(dnn.InvalidArgumentError, match="pad takes no value 'value'"):
        reference.plan(reference.problem("pad", x, 1, mode="circular"))(x, value=1)
    with pytest.raises(dnn.InvalidArgumentError, match=r"mode cannot be .* 'replicate'"):
        reference.pad(x, 1, mode="replicated")
    with pytest.raises(dnn.InvalidArgumentError, match="leaves nothing of dy"):
        reference.pad_backward(x, 2)
