"""A program computes only the rows that it reads."""

import pytest

from tests.programs.movement import weights
from tests.programs.networks import checked, drawn


def feed_forward(support, x):
    y = support.linear(support.layer_norm(x, None, None), weights(support, 8, 8), activation="gelu")
    return support.elementwise("multiply", x, y)


def rows_of(program):
    return [plan.problem.y.size // 8 for plan in program.steps]


@pytest.mark.parametrize("shape", [(2, 5, 8), (10, 8)])
def test_only_the_first_token_goes_through_the_last_layers(support, shape):
    def classify(x):
        tokens = feed_forward(support, x).reshape((2, 5, 8))
        return support.softmax(tokens[:, 0])

    assert set(rows_of(checked(support, classify, drawn(support, *shape)))) == {2}


@pytest.mark.parametrize(
    ("a", "b", "rows"),
    [
        (1, 10, 2),
        (slice(2, 4), slice(4, 2, -1), 3),
        (slice(None, None, 4), slice(2, None, 4), 6),
        (slice(None, None, 3), slice(1, None, 3), 12),
    ],
)
def test_the_rows_of_all_readers_are_computed(reference, a, b, rows):
    def function(x):
        y = feed_forward(reference, x)
        return reference.softmax(y[a]), reference.softmax(y[b])

    assert rows_of(checked(reference, function, drawn(reference, 12, 8)))[:3] == [rows] * 3


def test_a_norm_still_reads_the_whole_of_its_row(reference):
    def function(x):
        return reference.softmax(reference.layer_norm(x, None, None)[:, :2])

    assert rows_of(checked(reference, function, drawn(reference, 3, 8)))[0] == 3
