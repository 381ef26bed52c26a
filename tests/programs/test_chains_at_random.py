"""Random pointwise steps over views that overlap, on a host backend that runs chains."""

import functools
import random

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.reference import ReferenceSupport
from dnnbackend.reference.formulas.tensor import OPERATIONS
from dnnbackend.reference.runners import host_runner
from tests.helpers import put

FUNCTIONS = {**OPERATIONS, "copy": lambda x: x, "abs": abs, "relu": lambda x: np.maximum(x, 0)}


def evaluate(problem, call):
    """One position at a time, and the last member first, so that a race gives a wrong answer."""
    formula, count = problem.formula, len(problem.formula.outputs)
    for member in reversed(range(problem.members)):
        arrays = [np.asarray(getattr(call, name)) for name in problem.names_of(member)]
        numbers = call.numbers[member * formula.numbers :]
        for position in np.ndindex(arrays[0].shape):
            values = {f"x{at}": np.float32(x[position]) for at, x in enumerate(arrays[count:])}
            values |= {f"n{at}": np.float32(number) for at, number in enumerate(numbers)}
            for at, link in enumerate(formula.links):
                function = FUNCTIONS[getattr(link.function, "mode", link.function)]
                value = function(*(values[name] for name in link.arguments))
                values[f"v{at}"] = np.float32(value.astype(link.rounding or "float32"))
            for y, name in zip(arrays, formula.outputs, strict=False):
                y[position] = values[name]


class Chaining(ReferenceSupport):
    def pointwise_chain_runners(self, problem):
        yield host_runner("chain", functools.partial(evaluate, problem), handles=problem.features)


def view_of(x, shape, draw, may_repeat):
    """Some view in this shape, which is no larger than that of `x`."""
    if x.shape[0] == x.shape[1] and draw.random() < 0.2:
        x = x.permute((1, 0))
    if x.spec.is_packed() and x.size == shape[0] * shape[1]:
        return x.reshape(shape)
    sizes = [1 if may_repeat and draw.random() < 0.15 else size for size in shape]
    starts = [draw.randint(0, old - new) for old, new in zip(x.shape, sizes, strict=True)]
    x = x[starts[0] : starts[0] + sizes[0], starts[1] : starts[1] + sizes[1]]
    return (x[::-1] if draw.random() < 0.1 else x).broadcast_to(shape)


def random_steps(support, seed, constants, *arguments):
    draw, values = random.Random(seed), [*constants, *arguments]

    def operand(shape, dtype=None, among=values, may_repeat=True):
        fits = [x for x in among if x.shape[0] >= shape[0] and x.shape[1] >= shape[1]]
        fits = [x for x in fits if dtype in (None, x.dtype.name)]
        return view_of(draw.choice(fits[-draw.choice([1, 3, 99]) :]), shape, draw, may_repeat)

    for _ in range(draw.randint(2, 12)):
        shape = draw.choice([(4, 4), (4, 4), (4, 4), (2, 4), (4, 2), (1, 4)])
        x, out = operand(shape), None
        if draw.random() < 0.3:
            out = operand(shape, x.dtype.name, values[len(constants) :], may_repeat=False)
        other = operand(shape, x.dtype.name) if draw.random() < 0.8 else draw.choice([-0.0, 3.0])
        operation, scale = draw.choice(list(OPERATIONS)), draw.choice([1, 1, -2])
        cast = None if out else draw.choice(["float16", "float32"])
        if draw.random() < 0.15:
            halves = [operand((shape[0], shape[1] // 2), x.dtype.name) for _ in range(2)]
            x = support.concatenate([support.transform(halves[0], scale=scale), halves[1]], axis=1)
        call = draw.choice(
            [
                functools.partial(support.elementwise, operation, x, other, a_scale=scale),
                functools.partial(support.elementwise, "add", other, x),
                functools.partial(support.activate, x, draw.choice(["relu", "abs"])),
                functools.partial(support.transform, x, dtype=cast, scale=scale),
                functools.partial(support.softmax, x),
            ]
        )
        try:
            y = call(out=out)
        except dnn.InvalidArgumentError:  # `out` overlaps an input
            y, out = call(), None
        values += [] if out else [y]
    return [values[-1], *draw.sample(values, draw.randint(0, 2))]


@pytest.mark.parametrize("freeze", [True, False])
def test_chains_and_bundles_give_the_eager_numbers(freeze, request):
    support, operations = Chaining(dnn.Config()), []

    def tensors(seed):
        values = np.random.default_rng(seed).integers(-9, 9, (4, 4))
        return [put(support, values, dtype="float16"), put(support, values.T / 4)]

    for seed in range(freeze, 4 * request.config.getoption("examples"), 2):
        function = functools.partial(random_steps, support, seed, tensors(0))
        mine, theirs = tensors(1), tensors(1)
        program = support.compile(function, *mine, freeze=freeze)
        for got, wanted in zip(program(*mine) + mine, function(*theirs) + theirs, strict=True):
            np.testing.assert_array_equal(got.numpy(), wanted.numpy(), f"seed {seed}")
        operations += [plan.problem for plan in program.steps if plan.algorithm == "chain"]
    assert any(len(each.formula.outputs) > 1 for each in operations)
    assert any(each.members > 1 for each in operations)
