"""Hundreds of steps or arguments, as in an unrolled loop or an optimiser. It counts, not times."""

from unittest import mock

import pytest

import dnnbackend as dnn
from dnnbackend.programs.passes import chains
from tests.helpers import put, spec
from tests.programs.test_chains_at_random import Chaining


@pytest.mark.parametrize("stride", [0, 1], ids=["in place", "row by row"])
def test_twice_the_writes_to_one_buffer_take_about_twice_the_comparisons(stride):
    support = Chaining()

    def comparisons(count):
        def function(x):
            for at in range(count):
                support.activate(x[at * stride], "relu", out=x[(at + 1) * stride])

        with mock.patch.object(chains, "overlap", wraps=chains.overlap) as overlap:
            support.compile(function, spec(count + 1, 2))
        return overlap.call_count

    assert 0 < comparisons(128) < 3 * comparisons(64)


def test_written_arguments_are_compared_only_with_their_neighbours(reference):
    def clip(*rows):
        for row in rows:
            reference.activate(row, "relu", out=row)

    whole = put(reference, -1, (20, 128))
    rows = [whole[at, :64] for at in range(20)]
    program = reference.compile(clip, *rows)
    with mock.patch.object(dnn.Tensor, "overlaps") as overlaps:
        program(*rows)
    assert (overlaps.call_count, whole.numpy().sum()) == (0, -20 * 64)
    with pytest.raises(dnn.InvalidArgumentError, match=r"argument 3 is written.* argument 19"):
        program(*rows[:-1], rows[3])
