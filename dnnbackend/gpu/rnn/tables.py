"""Gather tables that map rows between our layouts and a vendor's. -1 means no source row."""

import math
from typing import NamedTuple

import numpy

from dnnbackend.gpu.rnn.vendor import VendorRnn
from dnnbackend.ops.rnn_descriptor import RnnDescriptor
from dnnbackend.runtime.dtypes import Array


class Table(NamedTuple):
    """`pack[i]` is our row for the vendor's row `i`, and `unpack` is the inverse."""

    pack: Array
    unpack: Array


def _with_inverse(pack: Array, our_rows: int) -> Table:
    unpack, used = numpy.full(our_rows, -1, numpy.int32), numpy.flatnonzero(pack >= 0)
    unpack[pack[used]] = used
    return Table(pack.astype(numpy.int32), unpack)


def parameter_table(rnn: RnnDescriptor, vendor: VendorRnn) -> tuple[Table, int]:
    """The parameters' table, and its row width: the largest that keeps each row within one gate."""
    blocks = []
    for part in rnn.parameters:
        gates = 1 if part.name == "w_hr" else rnn.gates
        size = part.size // gates
        blocks += [(part.offset + g * size, vendor.place(part, g), size) for g in range(gates)]
    width = math.gcd(vendor.parameter_count, *(number for block in blocks for number in block))
    pack = numpy.full(vendor.parameter_count // width, -1)
    for ours, theirs, rows in numpy.array(blocks) // width:
        pack[theirs : theirs + rows] = numpy.arange(ours, ours + rows)
    return _with_inverse(pack, rnn.parameter_count // width), width


def batch_tables(lengths: Array, steps: int, stack: int) -> tuple[list[int], Table, Table]:
    """The batch size of each step, and the tables for sequences and for `stack` states."""
    batch = len(lengths)
    order = numpy.argsort(-lengths, kind="stable")[: numpy.count_nonzero(lengths)]
    running = numpy.arange(lengths.max())[:, None] < lengths[order]
    sequences = (numpy.arange(len(running))[:, None] * batch + order)[running]
    states = (numpy.arange(stack)[:, None] * batch + order).ravel()
    tables = _with_inverse(sequences, steps * batch), _with_inverse(states, stack * batch)
    return running.sum(1).tolist(), *tables
