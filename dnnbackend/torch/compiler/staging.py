"""Orders a recording's calls into stages: few and large programs, with PyTorch's calls between."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs
import torch

from dnnbackend.torch.compiler.recording import Buffer, Call, Recording, View, found


@attrs.frozen
class Stage:
    calls: Sequence[Call]
    is_program: bool


def output_buffers(recording: Recording) -> set[Buffer]:
    outputs = found(View | Buffer, recording.outputs)
    return {each.buffer if isinstance(each, View) else each for each in outputs}


def needed_calls(recording: Recording) -> tuple[list[Call], set[Buffer]]:
    """The calls that bear on an output or an input, and the buffers that they or the caller use."""
    used, calls = output_buffers(recording) | recording.inputs.keys(), []
    for call in reversed(recording.calls):
        if call.has_effects or not used.isdisjoint(call.writes):
            used.update(call.reads)
            calls.append(call)
    return calls[::-1], used


def fixed_calls(
    calls: Sequence[Call], constants: Iterable[Buffer], outputs: Collection[Buffer]
) -> list[Call]:
    """Those that depend only on constants, and so can all run once, before any other.

    A buffer does not count if it is an output, or is written after another call has read it.
    """
    fixed = {*constants, *(buffer for call in calls for buffer in call.creates)}.difference(outputs)
    last_write = {buffer: at for at, call in enumerate(calls) for buffer in call.writes}

    def is_fixed(call: Call) -> bool:
        is_pure = call.op.namespace == "aten" and not call.has_effects
        return is_pure and fixed.issuperset(call.reads + call.writes)

    while True:
        count = len(fixed)
        for at, call in enumerate(calls):
            if not is_fixed(call):
                touched = call.reads + call.writes
                fixed.difference_update(each for each in touched if last_write.get(each, -1) >= at)
        if len(fixed) == count:
            return list(filter(is_fixed, calls))


def calls_aside(calls: Sequence[Call], device: torch.device) -> list[Call]:
    """Those on another device, such as a draw for dropping layers, unless some call uses both."""
    places = [{each.device == device for each in call.reads + call.writes} for call in calls]
    if {True, False} in places:
        return []
    return [call for call, place in zip(calls, places, strict=True) if place == {False}]


def staged(calls: Sequence[Call], declined: Mapping[Call, str]) -> list[Stage]:
    """PyTorch's calls go just before the open program if they can, or else just after it.

    That program ends only when a call of ours needs one of the latter. Programs have odd numbers.
    """
    stages = collections.defaultdict[int, list[Call]](list)
    written, touched = collections.Counter[Buffer](), collections.Counter[Buffer]()  # last stages
    program, last_effect = 1, 0
    for call in calls:
        after = [written[each] for each in call.reads] + [touched[each] for each in call.writes]
        earliest = max([program - 1, last_effect if call.has_effects else 0, *after])
        if call in declined:
            number = earliest + earliest % 2
        else:
            number = program = earliest | 1
        stages[number].append(call)
        last_effect = number if call.has_effects else last_effect
        for buffer in call.writes:
            written[buffer] = number
        for buffer in call.reads + call.writes:
            touched[buffer] = max(touched[buffer], number)
    return [Stage(stages[number], is_program=bool(number % 2)) for number in sorted(stages)]
