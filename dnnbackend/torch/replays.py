"""Repeats an eager call without its Python: it allocates the results, and launches by addresses.

The first call with some settings and some kinds of tensors runs as usual, and is watched. That is
sound for a function that only allocates its results and writes them through `bridge.run`.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any

import attrs
import torch
from torch import Tensor
from torch._C._dynamo import guards

import dnnbackend as dnn
from dnnbackend.locks import new_lock
from dnnbackend.torch import bridge
from dnnbackend.torch.tensors import PLAIN_TENSORS

MOST_KEYS = 1024
MOST_VARIANTS = 16  # for each key

_PYTORCHS_ALIGNMENT = 64  # the least that its allocators give

_Allocate = Callable[[], Tensor]
_Tensors = Sequence[Tensor | None]

_address = Tensor.data_ptr


@attrs.frozen
class _Launch:
    call: dnn.BoundCall
    pick: Callable[[list[int]], Sequence[int]]  # its operands, among the replay's addresses
    scratch: _Allocate | None


@attrs.frozen
class _Replay:
    """Its tensors are numbered: first the arguments, and then those that it allocates."""

    allocations: Sequence[_Allocate]
    launches: Sequence[_Launch]
    results: Callable[[list[Tensor]], Any]  # picks among the allocated tensors


@attrs.frozen
class _Variant:
    """What is known of the calls whose tensors are like those that were watched."""

    fits: Callable[..., bool]  # whether they have those types, devices, shapes and strides
    alignment: int
    offsets: list[int]
    device: torch.device
    support: dnn.DnnSupport
    replay: _Replay | None  # None for a call that cannot be replayed


_variants: dict[Hashable, tuple[_Variant, ...]] = {}
_storing = new_lock()


def _offsets(addresses: list[int], alignment: int) -> list[int]:
    return [address % alignment if address else -1 for address in addresses]


def _find(settings: Hashable, tensors: Any) -> tuple[_Variant | None, list[int]]:
    """What is known of a call, and the addresses of its tensors."""
    try:
        variants = _variants[settings, tensors[0].shape, *map(type, tensors)]
    except (KeyError, AttributeError, RuntimeError, TypeError):  # or it has no shape, or no hash
        return None, []
    present = [each for each in tensors if each is not None]
    for each in variants:
        if each.fits(*present) and bridge.backend_on(each.device) is each.support:
            addresses = [*map(_address, present)]
            if _offsets(addresses, each.alignment) == each.offsets:
                return each, addresses
    return None, []


def repeat(settings: Hashable, tensors: _Tensors) -> Any:
    """The results of a call like one that `learn` has seen; or None, with nothing done."""
    variant, addresses = _find(settings, tensors)
    if variant is None or (replay := variant.replay) is None or bridge.watcher.runs is not None:
        return None
    if not replay.launches[0].call.is_current():
        return None
    stream = bridge.stream_on(variant.support, variant.device)
    allocated = [allocate() for allocate in replay.allocations]
    addresses += map(_address, allocated)
    for launch in replay.launches:
        try:
            scratch = launch.scratch() if launch.scratch else None
        except torch.OutOfMemoryError:  # the call then looks for a leaner plan
            scratch = None
        launch.call(launch.pick(addresses), stream, 0 if scratch is None else _address(scratch))
    return replay.results(allocated)


def is_unrepeatable(settings: Hashable, tensors: _Tensors) -> bool:
    """Whether `learn` has found that such a call cannot be replayed."""
    variant, _ = _find(settings, tensors)
    return variant is not None and variant.replay is None


def are_plain(tensors: _Tensors) -> bool:
    """Whether the tensors are just memory, so that PyTorch's dispatcher has nothing to add."""
    try:
        return tensors[0] is not None and all(map(_is_plain, tensors))
    except RuntimeError:  # one has no memory of its own
        return False


def _is_plain(tensor: Tensor | None) -> bool:
    if tensor is None:
        return True
    if type(tensor) not in PLAIN_TENSORS or tensor.is_nested or tensor.is_neg():
        return False
    return (tensor.is_cuda or tensor.is_cpu) and bool(tensor.data_ptr() or not tensor.numel())


def _is_value(setting: object) -> bool:
    """PyTorch takes a tensor for a number too, but a tensor's hash ignores its value."""
    if isinstance(setting, tuple):
        return all(map(_is_value, setting))
    return isinstance(setting, Hashable) and not isinstance(setting, Tensor | torch.SymInt)


def learn(settings: Hashable, tensors: _Tensors, function: Callable[[], Any]) -> Any:
    """Calls the function, which depends on nothing else, and notes how to repeat it."""
    present = [each for each in tensors if each is not None]
    # Of a tensor that is given twice, we could not tell which use is which.
    if not (
        are_plain(tensors) and _is_value(settings) and len({*map(id, present)}) == len(present)
    ):
        return function()
    with bridge.watching() as runs:
        results = function()
    device = present[0].device
    support = bridge.backend_on(device)
    alignment, must_wait = (
        support.device.alignment,
        present[0].is_cpu and not support.device.is_host,
    )
    may_replay = not (must_wait or _PYTORCHS_ALIGNMENT % alignment)
    replay = _replay_of(present, runs, results) if may_replay else None
    # Dynamo's guard does in one call what would take six for each tensor.
    guard = guards.TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    offsets = _offsets([*map(_address, present)], alignment)
    variant = _Variant(guard.check, alignment, offsets, device, support, replay)
    _store(settings, tensors, variant)
    return results


def _store(settings: Hashable, tensors: Any, new: _Variant) -> None:
    key = settings, tensors[0].shape, *map(type, tensors)
    outdated, _ = _find(settings, tensors)
    with _storing:
        others = [each for each in _variants.get(key, ()) if each is not outdated]
        _variants[key] = (*others, new)[-MOST_VARIANTS:]
        if len(_variants) > MOST_KEYS:
            del _variants[next(iter(_variants))]


def _allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> _Allocate:
    if device.type == "cuda" and torch.cuda.device_count() == 1:
        # Inductor's way takes a third of the time, but knows only the current GPU.
        allocate = guards._empty_strided_cuda  # type: ignore[attr-defined]
        return functools.partial(allocate, tuple(shape), strides, dtype)
    return functools.partial(torch.empty_strided, tuple(shape), strides, dtype=dtype, device=device)


def _replay_of(
    inputs: Sequence[Tensor], runs: Sequence[bridge.Run], results: Any
) -> _Replay | None:
    """None unless every operand is an argument, or a whole new tensor that a run has written."""
    numbers, device = {id(each): at for at, each in enumerate(inputs)}, inputs[0].device
    allocations: list[_Allocate] = []

    def add(tensors: Iterable[Tensor]) -> None:
        for each in tensors:
            if id(each) not in numbers and not each.storage_offset():
                numbers[id(each)] = len(numbers)
                allocations.append(_allocator(each.shape, each.stride(), each.dtype, device))

    launches = []
    for call, operands, outputs in runs:
        add(outputs)
        if call is None or any(id(each) not in numbers for each in operands):
            return None
        scratch = None
        if call.scratch_bytes and device.type == "cuda":  # on the CPU, our own cache is the faster
            scratch = _allocator((call.scratch_bytes,), (1,), torch.uint8, device)
        launches.append(_Launch(call, itemgetter(*[numbers[id(t)] for t in operands]), scratch))
    listed = [results] if isinstance(results, Tensor) else results
    add(each for each in listed if not each.numel())  # these stand for absent results
    if not launches or any(id(each) not in numbers for each in listed):
        return None
    places = [numbers[id(each)] - len(inputs) for each in listed]
    return _Replay(allocations, launches, itemgetter(*places))
