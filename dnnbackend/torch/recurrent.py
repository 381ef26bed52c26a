"""Recurrent networks.

Operators can return only tensors, but an RNN's reserve is a Python object. So the forward pass
stores its result in a table, and returns the key as a small host tensor, the "ticket". The entry is
removed when the ticket's memory is freed.

`sizes` holds a descriptor's integer fields, in the order that `descriptor_of` unpacks them.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.torch.bridge import Bridge, no_second_derivative
from dnnbackend.torch.operators import Operator
from dnnbackend.torch.tensors import autocast, may_be_differentiated

_forwards: dict[int, Any] = {}  # by the number on the ticket
_numbers = itertools.count()


def _ticket_for(forward: Any) -> Tensor:
    key = next(_numbers)
    number = numpy.array(key, numpy.int64)
    _forwards[key] = forward
    weakref.finalize(number, _forwards.pop, key).atexit = False
    return torch.from_numpy(number)


@functools.lru_cache(256)
def descriptor_of(cell: str, dropout: float, *sizes: int) -> dnn.RnnDescriptor:
    inputs, hidden, layers, bidirectional, bias, skip_input, projection = sizes
    flags = bool(bidirectional), bool(bias), bool(skip_input)
    return dnn.RnnDescriptor(cell, inputs, hidden, layers, *flags, projection, dropout)


def _empty_states(x: Tensor, cell: str, sizes: Sequence[int]) -> list[Tensor]:
    """`h` and `c`. Only an LSTM's `c` has elements."""
    _, hidden, layers, bidirectional, _, _, projection = sizes
    widths = projection or hidden, hidden if cell == "lstm" else 0
    directions = 2 if bidirectional else 1
    return [x.new_empty((layers * directions, x.shape[1], width)) for width in widths]


def _empty_results(x: Tensor, cell: str, sizes: Sequence[int]) -> list[Tensor]:
    h, c = _empty_states(x, cell, sizes)
    _, _, _, bidirectional, *_ = sizes
    directions = 2 if bidirectional else 1
    return [x.new_empty((*x.shape[:2], directions * h.shape[2])), h, c]


def _run_forward(
    x: Tensor,
    params: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    cell: str,
    dropout: float,
    sizes: Sequence[int],
    keeps_reserve: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    bridge = Bridge(x)
    y, h, c = _empty_results(x, cell, sizes)
    forward = bridge.support.rnn_forward(
        bridge.wrap(x),
        bridge.wrap(params),
        descriptor_of(cell, dropout, *sizes),
        h0=bridge.wrap(h0),
        c0=bridge.wrap(c0),
        lengths=None if lengths is None else lengths.cpu().numpy(),
        training=keeps_reserve or seed is not None,
        dropout_state=None if seed is None else bridge.support.dropout_state(int(seed)),
        **bridge.into(y, h, c if cell == "lstm" else None),
    )
    return y, h, c, _ticket_for(forward)


def _fake_forward(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, cell, _, sizes, _ = rest
    return *_empty_results(x, cell, sizes), torch.empty((), dtype=torch.int64, device="cpu")


def _run_backward(
    x: Tensor,
    params: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    y: Tensor,
    ticket: Tensor,
    dy: Tensor,
    dh: Tensor,
    dc: Tensor,
    cell: str,
    dropout: float,
    sizes: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    bridge = Bridge(x)
    is_lstm = cell == "lstm"
    if int(ticket) not in _forwards:
        # A saved-tensor hook copied the ticket and freed the original. Recompute the reserve.
        operands = x, params, h0, c0, lengths, seed
        *_, ticket = _forward(*operands, cell, dropout, sizes, True)
    dx, dparams, dh0, dc0 = gradients = _empty_gradients(x, params, cell, dropout, sizes)
    bridge.support.rnn_backward(
        bridge.wrap(x),
        bridge.wrap(params),
        descriptor_of(cell, dropout, *sizes),
        _forwards[int(ticket)]._replace(y=bridge.wrap(y)),
        bridge.wrap(dy),
        h0=bridge.wrap(h0),
        c0=bridge.wrap(c0),
        dh=bridge.wrap(dh),
        dc=bridge.wrap(dc) if is_lstm else None,
        **bridge.into(dx, dh0, dc0 if is_lstm else None, dparams),
    )
    return gradients


def _empty_gradients(
    x: Tensor, params: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *_, cell, _, sizes = rest
    dh0, dc0 = _empty_states(x, cell, sizes)
    return x.new_empty(x.shape), params.new_empty(params.shape), dh0, dc0


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
    *operands, cell, dropout, sizes, _ = inputs
    y, _, _, ticket = output
    ctx.settings = cell, dropout, sizes
    ctx.save_for_backward(*operands, y, ticket)


def _gradients(ctx: Any, dy: Tensor, dh: Tensor, dc: Tensor, _: Tensor) -> tuple[Any, ...]:
    gradients = _backward(*ctx.saved_tensors, dy, dh, dc, *ctx.settings)
    wanted = zip(gradients, ctx.needs_input_grad, strict=False)
    return *[gradient if needed else None for gradient, needed in wanted], *[None] * 6


_forward = Operator("rnn", _run_forward, _fake_forward)
_backward = Operator("rnn_backward", _run_backward, _empty_gradients)
_forward.register_autograd(_gradients, _save)
_backward.register_autograd(no_second_derivative("a recurrent network"))


def rnn(
    x: Tensor,
    params: Tensor | Sequence[Tensor],
    descriptor: dnn.RnnDescriptor,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    training: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Runs a recurrent network over a batch of sequences. It has no second derivative.

    Args:
        x: The input, `(T, N, features)`.
        params: One flat tensor, or a tensor for each of `descriptor.parameters`.
        descriptor: The cell, the sizes and the other settings of the network.
        h0: The initial hidden state, `(layers * directions, N, size)`. None means zeros.
        c0: An LSTM's initial cell state, likewise.
        lengths: Each sample's number of steps, in any order. None means `T` for all.
        training: Whether to apply the descriptor's dropout. Its masks follow PyTorch's seed.

    Returns:
        `(y, h, c)`. `y` is `(T, N, directions * size)`, and zero past a sample's length. `h` and
        `c` are the final states, and `c` is None unless the cell is an LSTM.

    Raises:
        InvalidArgumentError: The shapes, types, devices or lengths do not fit together.
        UnsupportedError: The backend cannot run this network.
    """
    if x.dim() != 3:
        raise dnn.InvalidArgumentError(f"x must be (T, N, features), not {x.shape}")
    flat = params if isinstance(params, Tensor) else torch.cat([p.reshape(-1) for p in params])
    operands, d = autocast(x, flat, h0, c0), descriptor
    flags = int(d.bidirectional), int(d.bias), int(d.skip_input)
    sizes = [d.input_size, d.hidden_size, d.num_layers, *flags, d.projection_size]
    dropout = d.dropout if training and d.num_layers > 1 else 0.0
    seed = torch.randint(2**62, (), device="cpu") if dropout else None
    lengths = None if lengths is None else torch.as_tensor(lengths, device="cpu")
    keeps_reserve = may_be_differentiated(*operands)
    cell = dnn.RnnCell(d.cell).value
    y, h, c, _ = _forward(*operands, lengths, seed, cell, dropout, sizes, keeps_reserve)
    return y, h, c if cell == "lstm" else None
