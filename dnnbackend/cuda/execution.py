"""Builds an engine's execution plan, and launches it with little host overhead."""

import ctypes
import functools

from dnnbackend.cuda.descriptor import Descriptor
from dnnbackend.cuda.engines import Engine
from dnnbackend.cuda.enums import Attribute, Kind
from dnnbackend.cuda.graph import Build, built
from dnnbackend.cuda.handle import Handle
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.planning.shortcut import Addresses, AddressLaunch
from dnnbackend.runtime.stream import Stream

PACKS_PER_PLAN = 128
PLANS_PER_SCALED_PROBLEM = 32

_WORKSPACE_ALIGNMENT = 256  # as from cudaMalloc; scratch guarantees less
_PLACEHOLDER_SCALE = 0.5


def scratch_for(workspace_bytes: int) -> int:
    """The scratch size that holds a workspace, with room to align it."""
    return workspace_bytes and workspace_bytes + _WORKSPACE_ALIGNMENT


def workspace_in(scratch: int) -> int:
    """The aligned workspace address within the scratch at this address."""
    return scratch + -scratch % _WORKSPACE_ALIGNMENT


def stand_in_scales(problem: Problem) -> dict[str, float]:
    """Placeholder scales to plan with, so that only engines which support scaling are proposed."""
    return dict.fromkeys(sorted(problem.scaled), _PLACEHOLDER_SCALE)


def _planned(
    handle: Handle, build: Build, problem: Problem, engine: Engine, scales: dict[str, float]
) -> tuple[Launch, int]:
    cudnn = handle.cudnn
    with handle.planning():
        graph = built(handle, build, problem, scales)
        config = engine.configure(cudnn, graph.finish())
        plan = Descriptor(
            cudnn,
            Kind.EXECUTION_PLAN,
            EXECUTION_PLAN_HANDLE=handle,
            EXECUTION_PLAN_ENGINE_CONFIG=config,
        )
        [workspace_bytes] = plan.numbers(Attribute.EXECUTION_PLAN_WORKSPACE_SIZE)

    # Cache variant packs by address: they are immutable, and making one costs more than the
    # launch. A steady loop gets the same addresses from its allocator again and again.
    @functools.lru_cache(PACKS_PER_PLAN)
    def pack_for(addresses: Addresses) -> Descriptor:
        scratch, *operands = addresses
        start = workspace_in(scratch)
        pointers = dict(zip(graph.operand_ids.values(), operands, strict=True))
        pointers |= {number: start + offset for number, offset in graph.offsets.items()}
        pointers |= {number: ctypes.addressof(each) for number, each in graph.constants.items()}
        return Descriptor(
            cudnn,
            Kind.VARIANT_PACK,
            VARIANT_PACK_UNIQUE_IDS=list(pointers),
            VARIANT_PACK_DATA_POINTERS=[ctypes.c_void_p(pointer) for pointer in pointers.values()],
            VARIANT_PACK_WORKSPACE=ctypes.c_void_p(start + graph.temporaries.nbytes),
        )

    def enqueue(stream: Stream, addresses: Addresses) -> None:
        handle.execute(stream, plan, pack_for(addresses))

    return AddressLaunch(problem, enqueue), scratch_for(graph.temporaries.nbytes + workspace_bytes)


def prepare(handle: Handle, build: Build, problem: Problem, engine: Engine) -> tuple[Launch, int]:
    """Builds the execution plan, and returns the launch and its scratch size in bytes."""
    scales = stand_in_scales(problem)
    launch, scratch_bytes = _planned(handle, build, problem, engine, scales)
    if not scales:
        return launch, scratch_bytes

    # Precompiled engines fix the scales in the execution plan, so new values need a new plan.
    # That is cheap: nothing is searched or compiled.
    @functools.lru_cache(PLANS_PER_SCALED_PROBLEM)
    def launch_for(*values: float) -> Launch:
        given = dict(zip(scales, values, strict=True))
        launch, needed = _planned(handle, build, problem, engine, given)
        if needed > scratch_bytes:
            raise UnsupportedError(f"{engine.name} needs more scratch than planned with {given}")
        return launch

    def scaled_launch(call: Call) -> None:
        launch_for(*[getattr(call, name) for name in scales])(call)

    return scaled_launch, scratch_bytes
