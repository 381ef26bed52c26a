"""Registers our operators with PyTorch's FLOP counter. A multiply-add counts as two.

As for PyTorch's own operators, only convolutions and matrix products count.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

# These define the operators.
from dnnbackend.torch import attention, convolution, fully_connected, recurrent  # noqa: F401

_Shape = Sequence[int]
_operators = torch.ops.dnnbackend


def _convolution(y: _Shape, w: _Shape) -> int:
    return 2 * math.prod(y) * math.prod(w[1:])


def _recurrence(x: _Shape, cell: str, sizes: Sequence[int]) -> int:
    """Each weight matrix is applied once per step and sample."""
    parts = recurrent.descriptor_of(cell, 0.0, *sizes).parameters
    return 2 * x[0] * x[1] * sum(part.size for part in parts if part.name.startswith("w"))


@register_flop_formula(_operators.convolve)
def _forward(x: _Shape, w: _Shape, *_: Any, out_shape: _Shape) -> int:
    return _convolution(out_shape, w)


@register_flop_formula(_operators.convolve_backward_data)
def _backward_data(dy: _Shape, w: _Shape, *_: Any, out_shape: _Shape) -> int:
    return _convolution(dy, w)


@register_flop_formula(_operators.convolve_backward_filter)
def _backward_filter(x: _Shape, dy: _Shape, *_: Any, out_shape: _Shape) -> int:
    return _convolution(dy, out_shape)


@register_flop_formula(_operators.linear)
def _linear(x: _Shape, w: _Shape, *_: Any, out_shape: Any) -> int:
    return 2 * math.prod(x) * w[0]


@register_flop_formula(_operators.attention)
def _attention(q: _Shape, k: _Shape, v: _Shape, *_: Any, out_shape: Any) -> int:
    return 2 * math.prod(q[:3]) * k[2] * (k[3] + v[3])


@register_flop_formula(_operators.attention_backward)
def _attention_backward(q: _Shape, k: _Shape, v: _Shape, *_: Any, out_shape: Any) -> int:
    return 2 * math.prod(q[:3]) * k[2] * (3 * k[3] + 2 * v[3])  # it finds the scores again


@register_flop_formula(_operators.rnn)
def _rnn(x: _Shape, *rest: Any, out_shape: Any) -> int:
    *_, cell, _, sizes, _ = rest
    return _recurrence(x, cell, sizes)


@register_flop_formula(_operators.rnn_backward)
def _rnn_backward(x: _Shape, *rest: Any, out_shape: Any) -> int:
    *_, cell, _, sizes = rest
    return 2 * _recurrence(x, cell, sizes)  # the gradients of the data, and of the weights
