"""Runs one problem on the host, when a rule says so or `host_fallback` allows it."""

from collections.abc import Callable
from typing import Protocol

import numpy

from dnnbackend.ops.problem import Problem
from dnnbackend.planning.compiled import HOST_FALLBACK, Compiled
from dnnbackend.planning.runner import Call, Runner
from dnnbackend.runtime.host import HOST
from dnnbackend.runtime.stream import download


class HostPlan(Protocol):
    compiled: Compiled


def fallback_runner(
    problem: Problem, plan_on_host: Callable[[Problem], HostPlan], has_step: bool = False
) -> Runner:
    """Its launch downloads the inputs, computes, and uploads the outputs.

    With `has_step`, the host's plan is its one step, so that `explain` shows it.
    """
    written = {*problem.output_names, *problem.updated}

    def prepare() -> Runner:
        # The host's runner is not the one that wrote the reserve.
        stated = problem.with_operands({}, origin=None) if problem.required_origin else problem
        plan = plan_on_host(stated)
        compiled = plan.compiled

        def launch(call: Call) -> None:
            device, stream = call.stream.device, call.stream
            copies = {name: HOST.empty(spec) for name, spec in problem.operands.items()}

            def places(name: str) -> tuple[int, int, int]:
                """The address on the host, the address on the device, and the bytes."""
                low, high = problem.operands[name].extent
                return copies[name].pointer + low, getattr(call, name).pointer + low, high - low

            for name in (*problem.input_names, *problem.updated):
                download(stream, *places(name))
            on_host = {"stream": HOST.default_stream, "scratch": HOST.empty(compiled.scratch_spec)}
            compiled.launch(Call(**{**vars(call), **copies, **on_host}))
            for name in written:
                here, there, nbytes = places(name)
                if not problem.operands[name].is_plain:
                    # The upload covers the gaps between its elements, so fetch their contents.
                    values = copies[name].numpy()
                    download(stream, here, there, nbytes)
                    numpy.asarray(copies[name])[...] = values
                device.raw_upload(there, here, nbytes, stream.handle)

        return Runner(
            HOST_FALLBACK,
            launch,
            deterministic=compiled.deterministic,
            traits=compiled.traits,
            steps=(plan,) if has_step else (),
        )

    return Runner(HOST_FALLBACK, prepare=prepare, handles=problem.features, deterministic=True)
