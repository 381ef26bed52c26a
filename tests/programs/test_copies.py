"""Copies, concatenations, borders and repeated steps that a program does without."""

from functools import partial

import numpy as np
import pytest

from tests.helpers import get, put, randn
from tests.programs.movement import (
    NeedsPacked,
    contiguous,
    convolutions,
    convolved,
    copies,
    weights,
)
from tests.programs.networks import assert_same, checked, drawn, drawn_norm, operations_of


def dense_block(support, x, layers=4):
    features = [convolved(support, x, 8, 1)]
    for seed in range(layers):
        joined = support.concatenate(features)
        norm = drawn_norm(support, joined.shape[1])
        y = support.batch_norm_inference(joined, norm, activation="relu")
        features.append(convolved(support, y, 8, seed=seed))
    return support.concatenate(features)


def test_a_growing_list_is_joined_in_the_result_itself(reference):
    program = checked(reference, partial(dense_block, reference), drawn(reference, 2, 8, 4, 4))
    assert operations_of(program) == ["convolve", *["batch_norm_inference", "convolve"] * 4]


def test_a_part_that_cannot_be_written_in_place_is_copied_once():
    support = NeedsPacked()
    x = put(support, randn(2, 8, 4, 4), layout="channels_last")
    program = checked(support, partial(dense_block, support), x)
    assert [each.y.shape for each in copies(program)] == [x.shape] * 5


def test_every_backend_joins_in_place(support):
    def function(x):
        parts = [support.activate(x, "tanh")]
        for _ in range(2):
            mean = support.reduce("mean", support.concatenate(parts), 1, keepdims=True)
            parts.append(support.elementwise("multiply", x, mean))
        return support.concatenate(parts)

    assert not copies(checked(support, function, drawn(support, 2, 4, 4, 4)))


def test_a_part_that_changes_between_two_concatenations_is_read_again(reference):
    def function(x):
        a, b = reference.activate(x, "relu"), reference.activate(x, "tanh")
        first = reference.concatenate([a, b])
        reference.transform(a[:, 1:], scale=2, out=a[:, 1:])
        return reference.softmax(first, 1), reference.concatenate([a, b, x])

    checked(reference, function, drawn(reference, 2, 3, 4))


def test_only_a_fixed_part_and_a_repeated_one_are_copied(reference):
    token = drawn(reference, 1, 1, 4)

    def function(x):
        y = reference.linear(x, weights(reference, 4, 4))
        return reference.concatenate([token.broadcast_to((2, 1, 4)), y, y[:, :0], y])

    program = checked(reference, function, drawn(reference, 2, 3, 4))
    assert [each.y.shape for each in copies(program)] == [(2, 1, 4), (2, 3, 4)]


def test_a_pinned_concatenation_stays(reference):
    def function(x):
        return reference.concatenate([reference.softmax(x), x], algorithm="direct")

    program = checked(reference, function, drawn(reference, 2, 3))
    assert [plan.algorithm for plan in program.steps][1:] == ["direct"]


def test_a_plain_copy_does_not_keep_steps_from_fusing(reference):
    def function(x):
        y = reference.transform(convolved(reference, reference.transform(x), 4))
        return reference.transform(reference.activate(y, "relu"))

    program = checked(reference, function, drawn(reference, 2, 4, 4, 4))
    assert operations_of(program) == ["fused_convolve"]


@pytest.mark.parametrize("copy", [{"layout": "channels_last"}, {"dtype": "float64"}, {"scale": 2}])
def test_a_copy_that_transposes_converts_or_scales_stays(reference, copy):
    def function(x):
        return reference.softmax(reference.transform(reference.softmax(x), **copy))

    program = checked(reference, function, drawn(reference, 2, 6, 5, 5))
    assert operations_of(program) == ["softmax", "transform", "softmax"]


def test_copies_with_reshapes_between_them_become_one(support):
    def unfold(x):
        patches = contiguous(support, x.reshape((-1, 2, 3, 2)).permute((0, 2, 1, 3)))
        return contiguous(support, patches.reshape((2, 5, 6, 4)).permute((0, 3, 2, 1)))

    assert operations_of(checked(support, unfold, drawn(support, 2, 5, 4, 6))) == ["transform"]


def keeps_the_old_values(support, x):
    old = support.transform(x)
    support.softmax(support.softmax(x), out=x)
    return support.softmax(old)


def reads_the_destination_meanwhile(support, x):
    new = support.softmax(x[::-1])
    total = support.reduce("sum", x, 0)
    support.transform(new, out=x)
    return total


def changes_the_copy(support, x):
    y = support.softmax(x)
    copy = support.transform(y)
    support.softmax(x[0, ::-1], out=copy[0])
    return copy, support.reduce("sum", y, 0)


def changes_the_original(support, x):
    y = support.softmax(x)
    copy = support.transform(y)
    support.softmax(x[0, ::-1], out=y[0])
    return support.reduce("sum", copy, 0), support.reduce("sum", y, 0)


def shifts_in_place(support, x):
    support.activate(contiguous(support, x[:, :-1]), "tanh", out=x[:, 1:])


@pytest.mark.parametrize(
    "function",
    [
        keeps_the_old_values,
        reads_the_destination_meanwhile,
        changes_the_copy,
        changes_the_original,
        shifts_in_place,
    ],
)
def test_a_copy_stays_if_its_two_sides_come_to_differ(reference, function):
    ours, eager = drawn(reference, 3, 4), drawn(reference, 3, 4)
    program = reference.compile(partial(function, reference), ours)
    assert_same([program(ours), ours], [function(reference, eager), eager])
    assert len(copies(program)) == 1


def test_a_border_of_zeros_becomes_padding(reference):
    def function(x):
        padded = reference.pad(x, [(0, 1), (2, 1)])
        return convolved(reference, padded, 4, padding=1), convolved(
            reference, padded, 2, padding=0
        )

    program = checked(reference, function, drawn(reference, 2, 4, 5, 5))
    assert operations_of(program) == ["convolve"] * 2
    assert [each.conv.padding for each in convolutions(program)] == [
        ((1, 2), (3, 2)),
        ((0, 1), (2, 1)),
    ]


@pytest.mark.parametrize("border", [{"value": 1}, {"mode": "reflect"}])
def test_other_borders_stay(reference, border):
    def function(x):
        return convolved(reference, reference.pad(x, 1, **border), 4)

    program = checked(reference, function, drawn(reference, 2, 4, 5, 5))
    assert operations_of(program) == ["pad", "convolve"]


def test_a_border_stays_if_what_it_surrounds_changes(reference):
    def function(x):
        padded = reference.pad(x, 1)
        reference.transform(x, scale=2, out=x)
        return convolved(reference, padded, 4)

    x = drawn(reference, 2, 4, 5, 5)
    assert_same(reference.compile(function, x)(x), function(drawn(reference, 2, 4, 5, 5)))


def test_a_repeated_step_runs_once_until_its_input_changes(reference):
    def function(x):
        def twice():
            return reference.softmax(reference.softmax(x), 0)

        before = reference.matmul(twice(), twice())
        reference.transform(x, scale=2, out=x)
        return reference.matmul(before, twice())

    x = drawn(reference, 3, 3)
    program = reference.compile(function, x)
    assert_same(program(x), function(drawn(reference, 3, 3)))
    assert operations_of(program).count("softmax") == 4


def test_steps_that_differ_only_in_a_launch_value_both_run(reference):
    def function(x):
        a, b = (reference.elementwise("divide", x, zero) for zero in (0.0, -0.0))
        return reference.elementwise("subtract", a, b)

    x = put(reference, [1, 2])
    assert get(reference.compile(function, x)(x)).tolist() == [np.inf] * 2
