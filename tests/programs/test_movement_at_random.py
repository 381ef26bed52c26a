"""Random functions that are full of views, copies and writes, against their eager calls."""

import contextlib
import random

import numpy as np
import pytest

import dnnbackend as dnn
from tests.helpers import get, put, randn
from tests.programs.movement import NeedsPacked, PrefersFirst, PrefersLast, convolved, weights

LAYOUTS = "channels_first", "channels_last"


class Draft:
    """Makes the same calls for the same seed, whether its images are real or symbolic."""

    def __init__(self, support, seed, images):
        self.support, self.random, self.images = support, random.Random(seed), list(images)
        self.lists = []

    def run(self, length):
        actions = [getattr(self, name) for name in vars(Draft) if name.startswith("do_")]
        for action in self.random.choices([*actions, *[self.do_convolve] * 4], k=length):
            with contextlib.suppress(dnn.InvalidArgumentError):  # such as an overlap
                self.images.append(action(self.image()))
        return [self.images[-1], *self.random.sample(self.images, 2)]

    def image(self, suits=lambda x: True):
        fitting = [x for x in self.images if suits(x)]
        return self.random.choice(fitting[-3:] if self.random.random() < 0.7 else fitting)

    def like(self, x):
        return self.image(lambda other: other.shape == x.shape)

    def part(self, size):
        start = self.random.randrange(size)
        parts = slice(start, None), slice(start + 1), slice(None, None, 2), slice(None, None, -1)
        return self.random.choice([*parts, *[slice(None)] * 6])

    def do_convolve(self, x):
        filters, window = self.random.choice([x.shape[1], 2, 6]), self.random.choice([1, 3])
        return convolved(self.support, x, filters, window, self.random.randrange(2))

    def do_convolve_pinned(self, x):
        w = weights(self.support, 2, x.shape[1], 1, 1)
        return self.support.convolve(x, w, dnn.ConvolutionDescriptor(), algorithm="im2col")

    def do_convolve_transposed(self, x):
        w = weights(self.support, x.shape[1], 2, 2, 1)
        return self.support.convolve_transposed(x, w, dnn.ConvolutionDescriptor())

    def do_add_filter_gradient(self, x):
        dw = self.support.device.zeros((x.shape[1], x.shape[1], 3, 3), "float32")
        conv, dy = dnn.ConvolutionDescriptor(padding=1), self.like(x)
        self.support.convolve_backward_filter(x, dy, conv, dw.shape, accumulate=True, out=dw)
        return self.support.transform(dw, scale=1 / (x.size or 1))

    def do_activate(self, x):
        return self.support.activate(x, "tanh", out=self.random.choice([None, None, x]))

    def do_add(self, x):
        out = self.random.choice([None, None, x, self.like(x)])
        return self.support.elementwise("add", x, self.like(x), out=out)

    def do_gate(self, x):
        axes = self.random.choice([(2, 3), (1,), (0,)])
        mean = self.support.reduce("mean", x, axes, keepdims=True)
        return self.support.elementwise("multiply", self.support.activate(mean, "tanh"), x)

    def do_copy(self, x):
        return self.support.transform(x, layout=self.random.choice(LAYOUTS))

    def do_copy_over(self, x):
        return self.support.transform(self.like(x), out=x)

    def do_slice(self, x):
        return x[tuple(self.part(size) if size else slice(None) for size in x.shape)]

    def do_take_a_row(self, x):
        row = self.random.randrange(x.shape[2])
        return self.support.softmax(self.do_add(self.do_activate(x))[:, :, row : row + 1])

    def do_take_no_samples(self, x):
        return x[:0] if self.random.random() < 0.2 else x

    def do_permute(self, x):
        return x.permute([0, *self.random.sample([1, 2, 3], 3)])

    def do_reshape(self, x):
        n, c, h, w = x.shape
        shape = self.random.choice([(n, c, h * w, 1), (n, c * h, w, 1), (n, c, w, h), (n, h, c, w)])
        return self.support.transform(x, layout="channels_first").reshape(shape)

    def do_concatenate(self, x):
        axis = self.random.choice([1, 1, 1, 0, 2])
        others = [each for each in range(4) if each != axis]
        other = self.image(lambda y: all(y.shape[each] == x.shape[each] for each in others))
        self.lists.append((self.random.sample([x, other], 2), axis))
        return self.support.concatenate(*self.lists[-1])

    def do_concatenate_more(self, x):
        parts, axis = self.random.choice(self.lists or [([x], 1)])
        self.lists.append(([*parts, self.support.activate(self.like(parts[-1]), "relu")], axis))
        return self.support.concatenate(*self.lists[-1])

    def do_fill_halves(self, x):
        y = self.support.device.zeros((x.shape[0], 2 * x.shape[1], *x.shape[2:]), "float32")
        self.support.activate(x, "relu", out=y[:, : x.shape[1]])
        self.support.transform(self.like(x), out=y[:, x.shape[1] :])
        return y

    def do_pad(self, x):
        return self.support.pad(x, [(0, 1), 1], value=self.random.choice([0, 0, 1]))

    def do_pool(self, x):
        return self.support.pool(x, dnn.PoolingDescriptor("max", 2, stride=1))

    def do_pool_backward(self, x):
        pooling = dnn.PoolingDescriptor("max", 2, stride=1)
        y, reserve = self.support.pool_training(x, pooling)
        return self.support.pool_backward(x, y, y, pooling, reserve=reserve)

    def do_train_a_norm(self, x):
        parts = [self.support.device.full(x.shape[1:2], 1, "float32") for _ in range(4)]
        y = self.support.batch_norm_training(x, dnn.BatchNorm(*parts, epsilon=1)).y
        return self.support.bias_add(y, parts[2])  # the running mean

    def do_convolve_backward(self, dy):
        w, conv = weights(self.support, dy.shape[1], 2, 3, 3), dnn.ConvolutionDescriptor(padding=1)
        return self.support.convolve_backward_data(dy, w, conv, (dy.shape[0], 2, *dy.shape[2:]))

    def do_separable_convolve(self, x):
        filters = (
            weights(self.support, x.shape[1], 1, 3, 3),
            weights(self.support, 4, x.shape[1], 1, 1),
        )
        return self.support.separable_convolve(x, *filters, dnn.ConvolutionDescriptor(padding=1))

    def do_resize(self, x):
        return self.support.resize(x, (4, 4))

    def do_mix_tokens(self, x):
        tokens = x.permute((0, 2, 3, 1))
        w = weights(self.support, x.shape[1], x.shape[1])
        return self.support.linear(tokens, w).permute((0, 3, 1, 2))

    def do_softmax(self, x):
        return self.support.softmax(x, self.random.randrange(1, 4))


def check(support, seed):
    def function(*images):
        return Draft(support, seed, images).run(length=4 + seed % 16)

    def arguments():
        x = put(support, randn(1 + seed % 2, 4, 4, 4), layout=LAYOUTS[seed % 5 == 0])
        return x, put(support, randn(2, 8, 4, 5, seed=1))[: x.shape[0], 4:, :, 1:]

    ours, eager = arguments(), arguments()
    program = support.compile(function, *ours, freeze=seed % 3 > 0)
    for got, wanted in zip([*program(*ours), *ours], [*function(*eager), *eager], strict=True):
        np.testing.assert_allclose(get(got), get(wanted), 1e-4, 1e-4, err_msg=f"seed {seed}")


@pytest.mark.parametrize(
    ("first", "backend"), [(0, PrefersLast), (1000, NeedsPacked), (2000, PrefersFirst)]
)
def test_a_program_gives_the_results_and_arguments_of_the_eager_calls(backend, first, request):
    for seed in range(request.config.getoption("examples") // 3):
        check(backend(), first + seed)
