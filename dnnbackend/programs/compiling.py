"""`support.compile`: traces a function, runs the passes, and plans what is left."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from dnnbackend.arguments import abridged, as_flag, as_instance
from dnnbackend.errors import InvalidArgumentError
from dnnbackend.ops.methods import Operand
from dnnbackend.planning.planner import Planner
from dnnbackend.programs import constants, passes
from dnnbackend.programs.program import Program
from dnnbackend.programs.target import Target
from dnnbackend.programs.tracing import Tracer
from dnnbackend.runtime import captures
from dnnbackend.runtime.spec import TensorSpec

log = logging.getLogger("dnnbackend")


def compile_program(
    planner: Planner,
    function: Callable[..., Any],
    examples: Sequence[Operand],
    freeze: bool,
    share: Program | None,
) -> Program:
    if not callable(function):
        raise InvalidArgumentError(f"function must be callable, not {abridged(function)}")
    freeze, frozen = as_flag("freeze", freeze), constants.Frozen()
    if share is not None:
        frozen = as_instance("share", share, Program)._frozen
        if not freeze:
            raise InvalidArgumentError("share needs freeze=True, or there are no copies to share")
        if share._device is not planner.device:
            raise InvalidArgumentError(f"share is on {share._device}, not on {planner.device}")
    captures.refuse_in_trace("compile", "call the other function")
    captures.refuse("the compiling of a program")
    specs = [
        each
        if isinstance(each, TensorSpec)
        else planner.device.as_tensor(each, f"example {at}").spec
        for at, each in enumerate(examples)
    ]
    listing, nesting = Tracer(planner).trace(function, specs)
    target = Target(planner, freeze)
    for rewrite in passes.PASSES:
        listing = rewrite(listing, target)
    if freeze:
        listing = constants.freeze(listing, planner, frozen)
    program = Program(listing, nesting, planner, freeze, frozen)
    if log.isEnabledFor(logging.INFO):
        log.info("%s compiled %s", planner.backend, program.explain())
    return program
