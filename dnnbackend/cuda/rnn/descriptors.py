"""cuDNN's descriptors for a network, and for a batch of sequences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy

from dnnbackend.binding import Owned
from dnnbackend.cuda import legacy
from dnnbackend.cuda.bindings import Cudnn
from dnnbackend.cuda.enums import (
    DATA_TYPES,
    MathType,
    RnnAlgorithm,
    RnnBias,
    RnnDirection,
    RnnInput,
    RnnLayout,
    RnnMode,
)
from dnnbackend.gpu.arguments import c_ints
from dnnbackend.ops.rnn_descriptor import RnnCell, RnnDescriptor
from dnnbackend.runtime.dtypes import DType, accumulator
from dnnbackend.runtime.spec import TensorSpec

_MODES: dict[str, RnnMode] = {
    RnnCell.RELU: RnnMode.RNN_RELU,
    RnnCell.TANH: RnnMode.RNN_TANH,
    RnnCell.LSTM: RnnMode.LSTM,
    RnnCell.GRU: RnnMode.GRU,
}


def describe_network(
    cudnn: Cudnn,
    rnn: RnnDescriptor,
    dtype: DType,
    algorithm: RnnAlgorithm,
    math: MathType,
    dropout: Owned,
) -> Owned:
    """Creates the RNN descriptor. `dropout` must outlive it."""
    cudnn.cudnnSetRNNDescriptor_v8(
        result := legacy.descriptor(cudnn, "RNN"),
        algorithm,
        _MODES[rnn.cell],
        RnnBias.DOUBLE if rnn.bias else RnnBias.NO,
        RnnDirection.BIDIRECTIONAL if rnn.bidirectional else RnnDirection.UNIDIRECTIONAL,
        RnnInput.SKIP if rnn.skip_input else RnnInput.LINEAR,
        DATA_TYPES[dtype],
        DATA_TYPES[accumulator(dtype)],
        math,
        *c_ints([rnn.input_size, rnn.hidden_size, rnn.state_size, rnn.num_layers]),
        dropout,
        0,
    )
    return result


class Batch(NamedTuple):
    x: Owned
    y: Owned
    h: Owned
    c: Owned


def describe_batch(
    cudnn: Cudnn, rnn: RnnDescriptor, dtype: DType, batch_sizes: Sequence[int]
) -> Batch:
    steps, batch = len(batch_sizes), batch_sizes[0]
    lengths = steps - numpy.searchsorted(batch_sizes[::-1], numpy.arange(batch), side="right")
    c_lengths = numpy.ctypeslib.as_ctypes(lengths.astype(numpy.int32))

    def sequences(width: int) -> Owned:
        result, layout = legacy.descriptor(cudnn, "RNNData"), RnnLayout.SEQ_MAJOR_PACKED
        shape = steps, batch, width
        cudnn.cudnnSetRNNDataDescriptor(result, DATA_TYPES[dtype], layout, *shape, c_lengths, None)
        return result

    def states(width: int) -> Owned:
        shape = rnn.num_layers * rnn.directions, batch, width
        return legacy.array(cudnn, TensorSpec(shape, dtype))

    x, y = sequences(rnn.input_size), sequences(rnn.output_size)
    return Batch(x, y, states(rnn.state_size), states(rnn.hidden_size))
