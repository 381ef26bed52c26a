"""The adapter's rules for the shape, layout and type of PyTorch's tensors."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.torch.bridge import in_forward_mode

PerAxis = int | Sequence[int]
_Setting = TypeVar("_Setting", bound=float | None)

PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_jit_tracing() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def is_eager() -> bool:
    """Whether nothing traces or intercepts this thread's calls, so they need not be operators."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None  # after a graph break
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or in_forward_mode()
    )


def sizes_of(tensor: Tensor) -> Sequence[int]:
    """`torch.jit.trace` gives sizes as tensors, which an operator's list of ints rejects."""
    return [int(size) for size in tensor.shape] if is_jit_tracing() else tensor.shape


def may_be_differentiated(*operands: Tensor | None) -> bool:
    """Whether a backward pass may follow. A trace or an export may later be run with gradients."""
    needs = any(each is not None and each.requires_grad for each in operands)
    needs = needs or torch._C._are_functorch_transforms_active()  # vmap hides `requires_grad`
    return (needs and torch.is_grad_enabled()) or is_jit_tracing() or torch.compiler.is_exporting()


def empty_image(shape: Sequence[int], *operands: Tensor) -> Tensor:
    """Allocates a result. As in PyTorch, it is channels-last if any operand is."""
    layout = _CHANNELS_LAST.get(len(shape))
    if layout is None or not any(
        each.is_contiguous(memory_format=layout) and not each.is_contiguous() for each in operands
    ):
        layout = torch.contiguous_format
    first = operands[0]
    return torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=layout)


def row_major_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def per_axis(name: str, value: _Setting | Sequence[_Setting], x: Tensor) -> list[_Setting]:
    """Expands a setting to one value for each spatial axis of `x`."""
    axes = x.dim() - 2
    if not 1 <= axes <= 3:
        raise dnn.InvalidArgumentError(f"x must have 1 to 3 spatial axes, not shape {x.shape}")
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in (1, axes):
        raise dnn.InvalidArgumentError(f"{name} must have {axes} entries, not {value}")
    return values * axes if len(values) == 1 else values


def autocast(first: Tensor, *others: Tensor | None) -> list[Any]:
    """The operands in autocast's type, if it is on. PyTorch leaves float64 alone, and so do we."""
    tensors, kind = [first, *others], "cuda" if first.is_cuda else first.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    kept = dtype, torch.float64
    return [t if t is None or t.dtype in kept else t.to(dtype) for t in tensors]


def autocast_to_wide(x: Tensor) -> Tensor:
    """For results that need float32's range. PyTorch's autocast widens those only on a GPU."""
    is_widened = x.is_cuda and x.is_floating_point() and torch.is_autocast_enabled("cuda")
    return x.to(wide_dtype(x)) if is_widened else x


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise dnn.InvalidArgumentError(f"reduction must be none, mean or sum, not {reduction!r}")


def wide_dtype(data: Tensor) -> torch.dtype:
    """The type of statistics and losses."""
    return torch.float64 if data.dtype == torch.float64 else torch.float32
