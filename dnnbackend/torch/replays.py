"""Repeats an eager call without its Python: it allocates the results, and launches by addresses.

The first call with some shapes, strides, types and settings runs as usual, and is watched. That is
sound for a function that only allocates its results and writes them through `bridge.run`.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any

import attrs
import torch
from torch import Tensor

import dnnbackend as dnn
from dnnbackend.locks import new_lock
from dnnbackend.torch import bridge
from dnnbackend.torch.tensors import PLAIN_TENSORS

MOST_REPLAYS = 1024

_PLAIN_SETTINGS = frozenset({int, bool, str, type(None)})
_LISTS = frozenset({list, tuple, torch.Size})
_PYTORCHS_ALIGNMENT = 64  # the least that its allocators give


@attrs.frozen
class _Replay:
    """Its tensors are numbered: first the arguments, and then those that it allocates."""

    allocations: Sequence[Callable[[], Tensor]]
    launches: Sequence[tuple[dnn.BoundCall, Callable[[list[int]], Sequence[int]]]]
    results: Callable[[list[Tensor]], Any]  # picks among the allocated tensors

    def __call__(self, addresses: list[int], stream: dnn.Stream) -> Any:
        allocated = [allocate() for allocate in self.allocations]
        addresses += map(Tensor.data_ptr, allocated)
        for call, pick in self.launches:
            call(pick(addresses), stream)
        return self.results(allocated)


_replays: dict[Hashable, _Replay | None] = {}  # None for a call that cannot be replayed
_storing = new_lock()


def _store(key: Hashable, replay: _Replay | None) -> None:
    with _storing:
        _replays[key] = replay
        if len(_replays) > MOST_REPLAYS:
            del _replays[next(iter(_replays))]


def _allocation_like(tensor: Tensor) -> Callable[[], Tensor]:
    layout = tuple(tensor.shape), tensor.stride()
    return functools.partial(torch.empty_strided, *layout, dtype=tensor.dtype, device=tensor.device)


def _replay_of(
    inputs: Sequence[Tensor], runs: Sequence[bridge.Run], results: Any
) -> _Replay | None:
    """None unless every operand is an argument, or a whole new tensor that a run has written."""
    numbers = {id(each): at for at, each in enumerate(inputs)}
    allocated: list[Tensor] = []

    def add(tensors: Iterable[Tensor]) -> None:
        for each in tensors:
            if id(each) not in numbers and not each.storage_offset():
                numbers[id(each)] = len(numbers)
                allocated.append(each)

    launches = []
    for call, operands, outputs in runs:
        add(outputs)
        if call is None or any(id(each) not in numbers for each in operands):
            return None
        launches.append((call, itemgetter(*[numbers[id(each)] for each in operands])))
    listed = [results] if isinstance(results, Tensor) else results
    add(each for each in listed if not each.numel())  # these stand for absent results
    if not launches or any(id(each) not in numbers for each in listed):
        return None
    places = [numbers[id(each)] - len(inputs) for each in listed]
    return _Replay([*map(_allocation_like, allocated)], launches, itemgetter(*places))


def _detached(arguments: Sequence[Any]) -> list[Any]:
    """Also makes two objects of a tensor that is given twice, as a later call's may differ."""
    return [each.detach() if isinstance(each, Tensor) else each for each in arguments]


class Replayer:
    """Runs `function` eagerly, and records no gradients. Its first argument is a tensor.

    Each new kind of call goes to `checked`, which does the same after it has checked the types.
    """

    def __init__(self, function: Callable[..., Any], checked: Callable[..., Any]) -> None:
        self._function, self._checked = function, checked
        annotations = [each.annotation for each in inspect.signature(function).parameters.values()]
        self._takes_tensor = [each in (Tensor, Tensor | None) for each in annotations]

    def __call__(self, arguments: Sequence[Any]) -> Any:
        """The results; or None, with nothing done, if an argument needs PyTorch's dispatcher."""
        first = arguments[0]
        if type(first) not in PLAIN_TENSORS or not (first.is_cuda or first.is_cpu):
            return None
        support, stream = bridge.backend_and_stream(first.device)
        alignment = support.device.alignment
        parts: list[Any] = [self, support]
        addresses = []
        try:
            for each in arguments:
                kind = type(each)
                if kind in PLAIN_TENSORS:
                    address = each.data_ptr()
                    if each.is_neg() or (not address and each.numel()):
                        return None
                    addresses.append(address)
                    parts += each.shape, each.stride(), each.dtype, each.device, address % alignment
                elif kind in _PLAIN_SETTINGS:
                    parts += kind, each
                elif kind in _LISTS:
                    parts.append(tuple(each))
                elif kind is float:
                    parts.append(each.hex())  # which tells 0 from -0, and matches NaN
                else:
                    return None
            key = tuple(parts)
            replay = _replays.get(key, self)
        except (RuntimeError, TypeError):  # a tensor without strides or memory; a list in a list
            return None
        if replay is None:
            return self._function(*_detached(arguments))
        if isinstance(replay, _Replay) and replay.launches[0][0].is_current():
            return replay(addresses, stream)
        return self._watch(key, _detached(arguments), support, first.is_cpu)

    def _watch(
        self, key: Hashable, arguments: Sequence[Any], support: dnn.DnnSupport, is_cpu: bool
    ) -> Any:
        with bridge.watching() as runs:
            results = self._checked(*arguments)
        if not all(map(_is_settled, arguments, self._takes_tensor)):
            return results
        must_wait = is_cpu and not support.device.is_host
        may_replay = not (must_wait or _PYTORCHS_ALIGNMENT % support.device.alignment)
        inputs = [each for each in arguments if isinstance(each, Tensor)]
        _store(key, _replay_of(inputs, runs, results) if may_replay else None)
        return results


def _is_settled(argument: Any, takes_tensor: bool) -> bool:
    """PyTorch takes a tensor for a number too, but its value is not in the key."""
    if isinstance(argument, list | tuple):
        return not any(isinstance(each, Tensor) for each in argument)
    return takes_tensor or not isinstance(argument, Tensor)
