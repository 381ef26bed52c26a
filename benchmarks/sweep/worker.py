"""What a worker process does: it prepares entries beside the others, and times them alone."""

import collections
import functools
import gc
import os
import re
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import attrs
import torch

import dnnbackend as dnn
from benchmarks.side_by_side import options
from benchmarks.side_by_side.arena import Contender, Contest
from benchmarks.side_by_side.measure import listed
from benchmarks.sweep import timing
from benchmarks.sweep.arena import SharedArena
from benchmarks.sweep.checking import Judge
from benchmarks.sweep.entries import Entry, Record

_HELD_SHARE = 0.3  # of the GPU's memory, for all workers' prepared entries
_HELD_ON_HOST = 8  # entries of one worker


class SpoiltError(Exception):
    """After a fault, a GPU refuses all of a process's work."""


@attrs.frozen
class Settings:
    workers: int = 1
    miniature: bool = False
    cudnn_benchmark: bool = False
    algorithms: int | None = None
    algorithms_like: re.Pattern[str] | None = None


class _Prepared(NamedTuple):
    record: Record
    essential: list[timing.Timed]  # ours, and then the peers
    others: list[tuple[Record, timing.Timed]]  # our other algorithms
    is_captured: bool = True


def _problem(support: dnn.DnnSupport, contest: Contest) -> dnn.Problem | None:
    if isinstance(call := contest.ours, partial):
        return support.problem(call.func.__name__, *call.args, **call.keywords)
    return contest.problem


def _algorithm(plan: dnn.Plan) -> Record:
    def steps(plan: dnn.Plan) -> Iterator[str]:
        for step in plan.steps:
            inner = f"({', '.join(steps(step))})" if step.steps else ""
            yield f"{step.problem.op.name}:{step.algorithm}{inner}"

    return {
        "algorithm": plan.algorithm,
        "steps": list(steps(plan)),
        "traits": sorted(plan.traits),
        "scratch_bytes": plan.scratch_bytes,
    }


class Worker:
    def __init__(self, support: dnn.DnnSupport, settings: Settings) -> None:
        self.announce: Callable[[str], None] = lambda _: None  # says what a crash would be in
        self._support, self._device, self._settings = support, support.device, settings
        self._peer_device = "cpu" if self._device.is_host else "cuda"
        self._prepared: collections.deque[_Prepared] = collections.deque()
        if not self._device.is_host:
            torch.cuda.set_device(self._device.ordinal)
            # With both libraries on one stream, nothing needs ordering and samples cannot overlap.
            torch.cuda.set_stream(torch.cuda.ExternalStream(self._device.default_stream.handle))
            total = torch.cuda.get_device_properties(self._device.ordinal).total_memory
            self._budget = _HELD_SHARE * total / settings.workers
        self._graphs = timing.Graphs(self._device)

    def start(self) -> None:
        self._device.stall(self._device.default_stream, 0)  # compiles it
        self._device.synchronize()

    def _contest(self, entry: Entry, is_wide: bool = False) -> Contest:
        place = self._support, self._peer_device, entry.dtype, entry.layout
        arena = SharedArena(*place, self._settings.miniature, is_wide)
        return entry.layer.contest(arena, entry.direction, entry.batch)

    def _failure(self, error: Exception) -> str:
        """Describes an error. If it has spoilt the device's context, this raises instead."""
        text = f"{type(error).__name__}: {error}".splitlines()[0]
        if not isinstance(error, dnn.DnnError):
            traceback.print_exc(limit=-4)
        try:
            torch.rand(1, device=self._peer_device).item()
            self._device.synchronize()
        except Exception:
            raise SpoiltError(text) from error
        return text

    # Memory

    def _is_bloated(self) -> bool:
        if self._device.is_host:
            return False
        ours = self._device.allocator.current_bytes + self._device.allocator.cached_bytes
        return torch.cuda.memory_reserved() + ours > 2 * self._budget

    def _trim(self) -> None:
        """Empties both libraries' caches, but only when they are large, since that is slow."""
        if self._is_bloated():
            self._device.free_caches()
            torch.cuda.empty_cache()

    def has_room(self) -> bool:
        """Whether to prepare another entry in this round."""
        if self._device.is_host:
            return len(self._prepared) < _HELD_ON_HOST
        self._trim()
        held = torch.cuda.memory_allocated() + self._device.allocator.current_bytes
        return not self._prepared or (held < self._budget and not self._is_bloated())

    def release(self) -> None:
        """Ends a round."""
        self._device.synchronize()
        self._prepared.clear()
        self._graphs = timing.Graphs(self._device)
        gc.collect()

    # Preparing

    def _other_names(self, problem: dnn.Problem) -> list[str]:
        count, like = self._settings.algorithms or 0, self._settings.algorithms_like
        names = [each.name for each in self._support.runners(problem)] if count or like else []
        return [name for at, name in enumerate(names) if at < count or (like and like.search(name))]

    def _prepare(self, entry: Entry, record: Record) -> _Prepared:
        contest, is_captured = self._contest(entry), entry.layer.is_captured
        is_captured = is_captured and not self._device.is_host  # there, plain calls are timed
        problem, calls = _problem(self._support, contest), 1
        if problem is not None:
            record["problem"], calls = str(problem), timing.calls_per_graph(problem)
            record["shapes"] = {name: spec.shape for name, spec in problem.operands.items()}
            record |= _algorithm(self._support.plan(problem))

        def timed(function: Contender, results: Any) -> timing.Timed:
            if not is_captured:
                return timing.Timed(function, function)
            self._trim()  # PyTorch cannot free its cache during a capture
            return self._graphs.capture(function, calls, isinstance(listed(results)[0], dnn.Tensor))

        def checked(function: Contender, fields: Record) -> timing.Timed:
            fields |= judge.verdict(results := function())
            return timed(function, results)

        self.announce("in PyTorch")
        judge = Judge(contest, partial(self._contest, entry, True), entry.layer.is_chaotic)
        peers = [timed(peer, peer()) for peer in contest.peers]
        self.announce(f"in {record.get('algorithm', 'ours')}")
        prepared = _Prepared(record, [checked(contest.ours, record), *peers], [], is_captured)
        for name in self._other_names(problem) if problem is not None else []:
            record["algorithms"].append(fields := {"algorithm": name, "ours": None})
            self.announce(f"in {name}")
            began = time.perf_counter()
            try:
                if name != record["algorithm"]:
                    fields |= _algorithm(self._support.plan(problem, algorithm=name))
                    other = checked(partial(contest.ours, algorithm=name), fields)
                    prepared.others.append((fields, other))
            except (dnn.UnsupportedError, dnn.OutOfMemoryError) as error:
                fields["refusal"] = self._failure(error)
            except Exception as error:
                fields["failure"] = self._failure(error)
            fields["preparing"] = time.perf_counter() - began
        return prepared

    @torch.no_grad()
    def prepare(self, entry: Entry) -> None:
        """Plans, checks and captures an entry, for `time_next`. A wrong answer is timed too."""
        began, record = time.perf_counter(), entry.record()
        record |= {"clock": "wall"} if self._device.is_host else {}
        try:
            prepared = self._prepare(entry, record)
            self._device.synchronize()  # so that a fault is this entry's, and the device is idle
        except Exception as error:
            record["failure"], prepared = self._failure(error), _Prepared(record, [], [])
        record["preparing"] = time.perf_counter() - began
        self._prepared.append(prepared)

    # Timing

    @torch.no_grad()
    def time_next(self) -> Record:
        """Times the oldest prepared entry."""
        record, essential, others, is_captured = self._prepared[0]
        self._prepared.rotate(-1)  # to free it now would hold up the other workers
        if not essential:
            return record
        began, contenders = time.perf_counter(), essential + [timed for _, timed in others]
        self.announce("while it was timed")
        try:
            times = timing.seconds(self._device, contenders, len(essential), is_captured)
        except Exception as error:
            return record | {"failure": self._failure(error)}
        ours, peer = times[0], min(times[1 : len(essential)])
        record |= {"ours": ours, "peer": peer, "ratio": peer / ours}
        for (fields, _), seconds in zip(others, times[len(essential) :], strict=True):
            fields |= {"ours": seconds, "ratio": peer / seconds}
        for fields in record["algorithms"]:
            if fields["algorithm"] == record["algorithm"]:
                fields |= {
                    name: record[name] for name in ("ours", "ratio", "error", "steps", "traits")
                }
        return record | {"timing": time.perf_counter() - began}

    @torch.no_grad()
    def profile(self, entry: Entry) -> Record:
        try:
            self.release()
            self._trim()
            contest = self._contest(entry)
            sides = {"ours": contest.ours, "peer": contest.peers[0]}
            found = {side: timing.kernels(self._device, call) for side, call in sides.items()}
        except Exception as error:
            return {"kernels_failure": self._failure(error)}
        return {"kernels": found}


@functools.cache
def _worker(support: dnn.DnnSupport, settings: Settings) -> Worker:
    if support.device.is_host:
        options.keep_freed_memory()
    else:
        torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = settings.cudnn_benchmark
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    # A collection could free a graph in the middle of a capture, so only `release` collects.
    gc.disable()
    gc.freeze()
    return Worker(support, settings)


def serve(
    settings: Settings, support: dnn.DnnSupport, request: tuple, announce: Callable[[str], None]
) -> Any:
    """The task of a `Child`. A request is the name of a `Worker` method, and its arguments."""
    worker, notes = _worker(support, settings), [""]
    worker.announce = lambda note: (notes.append(note), announce(note))
    name, *arguments = request
    try:
        return getattr(worker, name)(*arguments)
    except SpoiltError as error:
        announce(f"{notes[-1]}: {error}")
        os._exit(1)  # clean-up would only raise more errors
