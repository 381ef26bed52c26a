"""Recurrent networks.

Operators pass only tensors, and a reserve is none. So the forward pass gives a ticket, a small
tensor on the host, and the reserve is kept for as long as the ticket's memory lives.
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
from dnnbackend.torch.tensors import autocast, may_be_differentiated

_forwards: dict[int, Any] = {}  # by the number on the ticket
_numbers = itertools.count()


def _ticket_for(forward: Any) -> Tensor:
    number = numpy.array(key := next(_numbers), numpy.int64)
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
    return [x.new_empty((layers * (1 + bidirectional), x.shape[1], width)) for width in widths]


def _empty_results(x: Tensor, cell: str, sizes: Sequence[int]) -> list[Tensor]:
    h, c = _empty_states(x, cell, sizes)
    return [x.new_empty((*x.shape[:2], (1 + sizes[3]) * h.shape[2])), h, c]


@torch.library.custom_op("dnnbackend::rnn", mutates_args=())
def _forward(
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
    on, (y, h, c) = Bridge(x), _empty_results(x, cell, sizes)
    forward = on.support.rnn_forward(
        on(x),
        on(params),
        descriptor_of(cell, dropout, *sizes),
        h0=on(h0),
        c0=on(c0),
        lengths=None if lengths is None else lengths.cpu().numpy(),
        training=keeps_reserve or seed is not None,
        dropout_state=None if seed is None else on.support.dropout_state(int(seed)),
        **on.into(y, h, c if cell == "lstm" else None),
    )
    return y, h, c, _ticket_for(forward)


def _fake_forward(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, cell, _, sizes, _ = rest
    return *_empty_results(x, cell, sizes), torch.empty((), dtype=torch.int64, device="cpu")


@torch.library.custom_op("dnnbackend::rnn_backward", mutates_args=())
def _backward(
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
    on, is_lstm = Bridge(x), cell == "lstm"
    if int(ticket) not in _forwards:  # a hook has saved a copy of the ticket, and let the first go
        ticket = _forward(x, params, h0, c0, lengths, seed, cell, dropout, sizes, True)[3]
    dx, dparams, dh0, dc0 = gradients = _empty_gradients(x, params, cell, dropout, sizes)
    on.support.rnn_backward(
        on(x),
        on(params),
        descriptor_of(cell, dropout, *sizes),
        _forwards[int(ticket)]._replace(y=on(y)),
        on(dy),
        h0=on(h0),
        c0=on(c0),
        dh=on(dh),
        dc=on(dc) if is_lstm else None,
        **on.into(dx, dh0, dc0 if is_lstm else None, dparams),
    )
    return gradients


def _empty_gradients(
    x: Tensor, params: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *_, cell, _, sizes = rest
    dh0, dc0 = _empty_states(x, cell, sizes)
    return x.new_empty(x.shape), params.new_empty(params.shape), dh0, dc0


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
    ctx.settings = inputs[6:9]
    ctx.save_for_backward(*inputs[:6], output[0], output[3])


def _gradients(ctx: Any, dy: Tensor, dh: Tensor, dc: Tensor, _: Tensor) -> tuple[Any, ...]:
    gradients = _backward(*ctx.saved_tensors, dy, dh, dc, *ctx.settings)
    wanted = zip(gradients, ctx.needs_input_grad, strict=False)
    return *[gradient if needed else None for gradient, needed in wanted], *[None] * 6


_forward.register_fake(_fake_forward)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_gradients, setup_context=_save)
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
    """`y`, `h` and an LSTM's `c`, for `x` of shape `(T, N, features)`.

    `params` is flat, or a tensor for each of `descriptor.parameters`. `training` turns dropout on,
    with masks that follow PyTorch's seed.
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
