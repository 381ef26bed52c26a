"""Which of cuDNN's engines become runners, and in what order."""

import collections
import functools
from collections.abc import Iterator
from functools import partial

import attrs

from dnnbackend.cuda import errata, execution
from dnnbackend.cuda.engines import Engine, proposed_engines
from dnnbackend.cuda.enums import HeuristicMode, NumericalNote
from dnnbackend.cuda.graph import Build, built
from dnnbackend.cuda.handle import Handle
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.planner import PLAN_CACHE_ENTRIES
from dnnbackend.planning.runner import Runner, Trait
from dnnbackend.runtime.dtypes import HALVES

# How many engines to keep in each class that a setting can select: by scratch or none, determinism
# and traits. The fastest is nearly always among the heuristic's first few.
_QUOTAS = {HeuristicMode.A: 5, HeuristicMode.FALLBACK: 2}
_COMPILED_QUOTA = 2
_TILE_SIDE = 32


def _fills_tensor_cores(problem: Problem) -> bool:
    """Whether it is a dense 16-bit convolution with enough channels and pixels for whole tiles."""
    return (
        isinstance(problem, ConvolutionBase)
        and problem.dtype in HALVES
        and problem.conv.groups == 1
        and min(*problem.w.shape[:2], problem.y.size // problem.y.shape[1]) >= _TILE_SIDE
    )


def _proposals(
    handle: Handle, build: Build, problem: Problem, mode: HeuristicMode
) -> tuple[Engine, ...]:
    try:
        with handle.planning():
            graph = built(handle, build, problem, execution.stand_in_scales(problem))
            engines = proposed_engines(handle.cudnn, graph.finish(), mode)
    except UnsupportedError:
        return ()
    sound = [e for e in engines if e.is_precise and not errata.is_faulty(handle, e, problem)]
    if _fills_tensor_cores(problem):  # the heuristic may put a scalar engine first, at 6x the time
        sound.sort(key=lambda engine: NumericalNote.TENSOR_CORE not in engine.numerical_notes)
    extra = graph.temporaries.nbytes
    return tuple(attrs.evolve(e, workspace_bytes=e.workspace_bytes + extra) for e in sound)


class EngineSelector:
    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        # Cached, because the planner asks again for each lowering, pinned name and scratch limit.
        self._proposals = functools.lru_cache(PLAN_CACHE_ENTRIES)(partial(_proposals, handle))

    def favourite_compiled_at_run_time(self, build: Build, problem: Problem) -> Iterator[Runner]:
        """Yields mode A's first engine, if it is one that compiles at run time.

        It takes about a second to build, but the next engine is then often ten times slower.
        """
        for engine in self._proposals(build, problem, HeuristicMode.A)[:1]:
            if not engine.is_precompiled:
                yield self._runner(build, problem, engine)

    def precompiled(self, build: Build, problem: Problem) -> Iterator[Runner]:
        """Yields mode A's engines. The fallback heuristic is queried only if those run out."""
        offered = set()
        for mode, quota in _QUOTAS.items():
            counts: collections.Counter[object] = collections.Counter()
            for engine in self._proposals(build, problem, mode):
                if not engine.is_precompiled or engine.name in offered:
                    continue
                category = (
                    self._traits(engine, problem),
                    engine.is_deterministic,
                    not engine.workspace_bytes,
                )
                counts[category] += 1
                if counts[category] <= quota:
                    offered.add(engine.name)
                    yield self._runner(build, problem, engine)

    def compiled_at_run_time(self, build: Build, problem: Problem) -> Iterator[Runner]:
        """Yields last resorts: each can take seconds to build, and is seldom the fastest."""
        engines = {
            engine.name: engine
            for mode in _QUOTAS
            for engine in self._proposals(build, problem, mode)
            if not engine.is_precompiled
        }
        for engine in list(engines.values())[:_COMPILED_QUOTA]:
            yield attrs.evolve(self._runner(build, problem, engine), last_resort=True)

    def _traits(self, engine: Engine, problem: Problem) -> frozenset[Trait]:
        undeclared = errata.undeclared_traits(self.handle, engine, problem)
        return engine.traits(problem.dtype).union(undeclared)

    def _runner(self, build: Build, problem: Problem, engine: Engine) -> Runner:
        runner = partial(
            Runner,
            engine.name,
            handles=problem.features,
            deterministic=engine.is_deterministic and not errata.uses_atomics(problem),
            traits=self._traits(engine, problem),
        )

        def prepare() -> Runner:
            launch, scratch_bytes = execution.prepare(self.handle, build, problem, engine)
            return runner(launch, scratch_bytes=scratch_bytes)

        return runner(prepare=prepare, scratch_bytes=execution.scratch_for(engine.workspace_bytes))
