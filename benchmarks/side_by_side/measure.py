"""Checks a contest's answers, and times its contenders in turns."""

import math
import statistics
import time
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.linalg import norm

from benchmarks.side_by_side.arena import Arena, Contender, Contest

# Of the difference, relative to the answer's norm.
TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 2e-2, "int8": 0.0}

_CALLS_PER_GRAPH = 20
_SECONDS_PER_TURN = 0.02
_QUEUED_CALLS = 200  # few enough that a launch never waits for room in the queue
# A library's idle threads spin for up to this long, and would take cores from the other library.
_SETTLING_SECONDS = 0.12


class Clock(StrEnum):
    WALL = "wall"  # one call, from an idle device until it is idle again
    DEVICE = "GPU"  # one of many calls that are replayed from a graph
    HOST = "host"  # one of many calls, until it returns


class Result(NamedTuple):
    label: str
    ours: float  # seconds
    peer: float
    error: float

    @property
    def ratio(self) -> float:
        return self.peer / self.ours


class WrongAnswerError(Exception):
    pass


def listed(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _arrays(results: tuple[Any, ...]) -> list[np.ndarray]:
    on_host = (r.detach().cpu() if isinstance(r, torch.Tensor) else r for r in results)
    return [each.numpy().astype(np.float32).squeeze() for each in on_host]


def checked_error(arena: Arena, contest: Contest) -> float:
    """Our answer's relative error. Raises `WrongAnswerError` if it is over the tolerance."""
    ours, errors = listed(contest.ours()), []
    for peer in [contest.oracle] if contest.oracle else contest.peers:
        want = _arrays(listed(peer()))
        got = _arrays(ours[: len(want)])  # the rest, such as saved statistics, is ours alone
        if [each.shape for each in got] != [each.shape for each in want]:
            raise WrongAnswerError(f"{contest.label}: the answers differ in shape")
        errors += (norm(a - b) / norm(b) for a, b in zip(got, want, strict=True))
    error = float(np.max(errors))
    if math.isnan(error) or error > TOLERANCES[arena.dtype]:
        raise WrongAnswerError(f"{contest.label}: the answers differ by {error:.1e}")
    return error


def _sample(arena: Arena, contender: Contender, clock: Clock) -> float:
    calls = {Clock.WALL: 1, Clock.DEVICE: 10, Clock.HOST: _QUEUED_CALLS}[clock]
    arena.wait()
    start = time.perf_counter()
    for _ in range(calls):
        contender()
    if clock != Clock.HOST:
        arena.wait()
    return (time.perf_counter() - start) / calls


def _samples(arena: Arena, contender: Contender, clock: Clock) -> list[float]:
    samples, deadline = [], time.perf_counter() + _SECONDS_PER_TURN
    while not samples or time.perf_counter() < deadline:
        samples.append(_sample(arena, contender, clock))
    return samples


def _turn(arena: Arena, contender: Contender, clock: Clock) -> float:
    if arena.support.device.is_host and torch.get_num_threads() > 1:
        time.sleep(_SETTLING_SECONDS)
    _samples(arena, contender, clock)  # warm up
    return statistics.median(_samples(arena, contender, clock))


def seconds(
    arena: Arena, contenders: Sequence[Contender], clock: Clock, rounds: int
) -> list[float]:
    """Each contender's median time over the rounds. In a round, every contender has one turn."""
    turns = [[_turn(arena, each, clock) for each in contenders] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def measure(arena: Arena, contest: Contest, clock: Clock, rounds: int) -> Result:
    """Checks the answers and then times the contest. With `rounds=0` it only checks."""
    calls = arena.size(_CALLS_PER_GRAPH, 2) if clock == Clock.DEVICE else 1
    if clock == Clock.DEVICE:
        peers = tuple(arena.peer_graph(peer, calls) for peer in contest.peers)
        ours = arena.our_graph(contest.ours, calls)
        contest = Contest(contest.label, ours, peers, contest.oracle)
    error = checked_error(arena, contest)
    if not rounds:
        return Result(contest.label, math.nan, math.nan, error)
    ours, *peers = seconds(arena, [contest.ours, *contest.peers], clock, rounds)
    return Result(contest.label, ours / calls, min(peers) / calls, error)
