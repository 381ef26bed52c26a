"""What a process does: it compiles a model with cold caches, checks it, and times it when asked."""

import contextlib
import copy
import functools
import gc
import math
import os
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import attrs
import torch

import dnnbackend.torch
from benchmarks.compiled import clocks
from benchmarks.compiled.cases import Case
from benchmarks.side_by_side import options
from benchmarks.side_by_side.arena import Contender, cudnn_benchmark
from benchmarks.side_by_side.measure import TOLERANCES
from benchmarks.sweep.checking import CHAOTIC_MARGIN, relative_errors
from benchmarks.sweep.entries import Record

_CACHES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",  # of the driver, NVRTC and cuDNN's run-time engines
    "MIOPEN_CUSTOM_CACHE_DIR",
    "DNNBACKEND_KERNEL_CACHE_DIR",
    "DNNBACKEND_TUNING_DIR",
)
_MEMORY_SHARE = 0.2  # of the GPU; cudnn.benchmark would take the other processes' for workspace
_RECOMPILING = 0.5  # of the first compilation's time, when Triton's kernels are cached
_WIDE_BATCH = 8  # of the float32 run, to save memory


@attrs.frozen
class Task:
    """One process's work. Only its first contender has cold caches."""

    case: Case
    is_frozen: bool
    contenders: tuple[str, ...]


@attrs.frozen
class Settings:
    device: str
    deadline: float  # by `time.monotonic`, for beginning a second compilation
    kernels: bool = False
    explain: bool = False


def _answer(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def _error(got: torch.Tensor, want: torch.Tensor) -> float:
    return relative_errors([got], [want.to(got.device)])[0]


class Worker:
    def __init__(self, task: Task, settings: Settings) -> None:
        self._task, self._settings, self._is_gpu = task, settings, settings.device != "cpu"
        self._model = task.case.model(settings.device)
        self._inputs = [task.case.input(self._model).cpu() for _ in range(2)]
        self._x = self._inputs[0].to(settings.device, copy=True)
        self._compiled, self._kernels_clock = self._model, "gpu" if self._is_gpu else "wall"
        self._pool = torch.cuda.graph_pool_handle() if self._is_gpu else None
        self.records = {name: Record(contender=name) for name in task.contenders}
        # For each contender and clock, its variants by name. The fastest counts.
        self._timed: dict[tuple[str, str], dict[str, Contender]] = {}
        self._resting_bytes = self._held_bytes() if self._is_gpu else 0

    @contextlib.contextmanager
    def _noting_failure(self, name: str, field: str = "failure") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            self.records[name] |= {field: text, "traceback": traceback.format_exc()}

    # Answers

    @functools.cached_property
    def _truths(self) -> list[torch.Tensor]:
        wide = copy.deepcopy(self._model).float()

        def truth(x: torch.Tensor) -> torch.Tensor:
            x = x.to(self._x.device, torch.float32 if x.is_floating_point() else None)
            return torch.cat([_answer(wide(part)).cpu() for part in x.split(_WIDE_BATCH)])

        return [truth(x) for x in self._inputs]

    def _worst_error(self, function: Contender) -> float:
        """Over two inputs, since a stale answer would pass on one."""
        errors = []
        for x, truth in zip(self._inputs, self._truths, strict=True):
            self._x.copy_(x)
            errors.append(_error(_answer(function()), truth))
        return max(errors)

    @functools.cached_property
    def _eager_error(self) -> float:
        return self._worst_error(lambda: self._model(self._x))

    def _enter(self, name: str, clock: str, variant: str, function: Contender) -> None:
        """Checks a variant's answers, and enters it for timing. A wrong one is timed too."""
        record, signal = self.records[name], _error(*self._truths)
        error = max(self._worst_error(function), record.get("error", 0))
        record |= {"error": error, "eager_error": self._eager_error, "signal": signal}
        limit = max(TOLERANCES[self._task.case.dtype], CHAOTIC_MARGIN * self._eager_error)
        if not limit < signal < math.inf:
            record["failure"] = f"two inputs' answers differ by {signal:.1e}, too little to check"
        elif error > limit:
            record["failure"] = f"the answers differ by {error:.1e}"
        self._timed.setdefault((name, clock), {})[variant] = function

    # Memory

    def _held_bytes(self) -> int:
        gc.collect()
        return torch.cuda.memory_allocated()

    def _transient_bytes(self, function: Contender) -> int:
        before = self._held_bytes()
        torch.cuda.reset_peak_memory_stats()
        function()
        return torch.cuda.max_memory_allocated() - before

    def _our_memory(self, function: Contender) -> Record:
        """What both libraries' allocators hold at the height of a call, with graphs' pools."""
        own = dnnbackend.torch.backend_for("cuda").device.allocator
        own.reset_peak()
        peak = self._transient_bytes(function) + self._held_bytes() + own.peak_bytes
        pools = (each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))
        peak += sum(each["total_size"] - each["allocated_size"] for each in pools)
        programs = dnnbackend.torch.explain(self._compiled, self._x).programs
        return {"peak_bytes": peak, "folded_bytes": sum(each.constant_bytes for each in programs)}

    # Contenders

    def _options(self) -> dict[str, Any] | None:
        return {"freeze": True} if self._task.is_frozen else None

    def _started(self, name: str, **arguments: Any) -> Contender:
        """Compiles the model, and notes when that began and when the first result came."""
        began = time.monotonic()
        self._compiled = torch.compile(self._model, **arguments)
        call = functools.partial(self._compiled, self._x)
        _answer(call()).cpu()
        self.records[name]["compiling"] = began, time.monotonic()
        call(), call()  # a graph is captured at a later call
        return call

    def _captured(self, call: Contender) -> Contender:
        return clocks.captured(call, self._pool) if self._is_gpu else call

    def _tunings(self, call: Contender) -> dict[str, Contender]:
        tuned = {"cudnn.benchmark": cudnn_benchmark(True)(call)} if self._is_gpu else {}
        return {"default": call} | tuned

    def _ours(self) -> None:
        call = self._started("ours", backend="dnnbackend", options=self._options())
        if self._is_gpu:
            self.records["ours"] |= self._our_memory(call)
        self._enter("ours", "wall", "default", call)
        if self._is_gpu:
            self._enter("ours", "gpu", "default", call)
            with self._noting_failure("ours", "capture_failure"):
                self._enter("ours", "gpu", "captured", self._captured(call))
            eager = self._transient_bytes(lambda: self._model(self._x))
            self.records["ours"]["eager_peak_bytes"] = self._resting_bytes + eager

    def _inductor(self) -> None:
        for variant, call in self._tunings(self._started("inductor")).items():
            with self._noting_failure("inductor", "failure" if variant == "default" else "untuned"):
                call()
                self._enter("inductor", self._kernels_clock, variant, self._captured(call))

    def _eager(self) -> None:
        for variant, call in self._tunings(lambda: self._model(self._x)).items():
            self._enter("eager", "wall", variant, call)

    def _reduce_overhead(self) -> None:
        """Its graph is recorded once, so with the setting that has done better for Inductor."""
        began, ended = self.records.get("inductor", {}).get("compiling", (0, 0))
        if time.monotonic() + _RECOMPILING * (ended - began) > self._settings.deadline:
            raise TimeoutError("no time was left to compile it")
        graphs = self._timed.get(("inductor", "gpu"), {"default": lambda: None})
        best = min(graphs, key=lambda each: min(self._samples("gpu", graphs[each])))
        with cudnn_benchmark(best != "default"):
            call = self._started("reduce-overhead", mode="reduce-overhead")
        self._enter("reduce-overhead", "wall", best, call)

    # Requests

    def prepare(self) -> None:
        for name in self._task.contenders:
            began = time.process_time()
            with self._noting_failure(name):
                getattr(self, f"_{name.replace('-', '_')}")()
                if self._is_gpu:
                    torch.cuda.synchronize()
                    torch.cuda.empty_cache()
            self.records[name]["cpu_seconds"] = time.process_time() - began
        gc.collect()
        gc.freeze()  # or a collection of the compiler's objects would fall into some sample

    def _samples(self, clock: str, function: Contender) -> list[float]:
        if not self._is_gpu:
            return clocks.by_wall(function, lambda: None)
        if clock == "gpu":
            return clocks.by_events(function)
        return clocks.by_wall(function, torch.cuda.synchronize)

    def time(self) -> None:
        """Gives each variant one turn."""
        for (name, clock), variants in self._timed.items():
            for variant, function in variants.items():
                with self._noting_failure(name):
                    turn = self._samples(clock, function)
                    turns = self.records[name].setdefault("samples", {}).setdefault(clock, {})
                    turns.setdefault(variant, []).extend(turn)

    def profile(self) -> None:
        """This comes after the timing, since the profiler slows all later launches."""
        for (name, clock), variants in self._timed.items():
            samples = self.records[name].get("samples", {}).get(clock)
            if self._settings.kernels and clock == self._kernels_clock and samples:
                with self._noting_failure(name, "kernels_failure"):
                    best = variants[min(samples, key=lambda each: min(samples[each]))]
                    self.records[name]["launches"] = clocks.launches(best, self._is_gpu)

    def explain(self) -> None:
        if self._settings.explain and "compiling" in self.records.get("ours", {}):
            with self._noting_failure("ours", "explain_failure"):
                text = dnnbackend.torch.explain(self._compiled, self._x)
                self.records["ours"]["explanation"] = str(text)


def _set_up(task: Task, settings: Settings, folder: Path, cores: list[int]) -> None:
    os.setpgid(0, 0)  # so that its compilers are paused and ended with it
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    if settings.device == "cpu":  # its kernels need all the cores, and no first result is judged
        options.keep_freed_memory()
    else:
        os.sched_setaffinity(0, cores)
        os.environ.update({name: str(folder / name.lower()) for name in _CACHES})
        torch.set_num_threads(1)
        torch.cuda.set_per_process_memory_fraction(_MEMORY_SHARE)
    if "ours" not in task.contenders:
        from torch._inductor import config

        config.freezing, config.compile_threads = task.is_frozen, len(cores)


def serve(pipe: Connection, task: Task, settings: Settings, folder: Path, cores: list[int]) -> None:
    """A request names a method of `Worker`, and the answer is its records. The first is implied."""
    allowed = os.sched_getaffinity(0)
    _set_up(task, settings, folder, cores)
    worker = Worker(task, settings)
    worker.prepare()
    os.sched_setaffinity(0, allowed)  # another process now gets those cores
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send(worker.records)
            getattr(worker, pipe.recv())()
