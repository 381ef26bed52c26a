"""Runs a whole call on the host for a device that cannot, when `host_fallback` allows it."""

from collections.abc import Callable

import attrs
import numpy

from dnnbackend.ops.problem import ALL_FEATURES, Problem
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.planning.capturing import HOST_FALLBACK
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.runner import Call, Launch, Runner
from dnnbackend.runtime.host import HOST
from dnnbackend.runtime.stream import download

NAME = HOST_FALLBACK


def fallback_runner(problem: Problem, plan_on_host: Callable[[Problem], Plan]) -> Runner:
    written = {*problem.output_names, *problem.updated}

    def prepare() -> Launch:
        stated = attrs.evolve(problem, origin=None) if isinstance(problem, RnnProblem) else problem
        plan = plan_on_host(stated)

        def launch(call: Call) -> None:
            device, stream = call.stream.device, call.stream
            copies = {name: HOST.empty(spec) for name, spec in problem.operands.items()}

            def places(name: str) -> tuple[int, int, int]:
                low, high = problem.operands[name].extent
                return copies[name].pointer + low, getattr(call, name).pointer + low, high - low

            for name in (*problem.input_names, *problem.updated):
                download(stream, *places(name))
            on_host = {"stream": HOST.default_stream, "scratch": HOST.empty(plan.scratch_spec)}
            plan.launch(Call(**{**vars(call), **copies, **on_host}))
            for name in written:
                here, there, nbytes = places(name)
                if not problem.operands[name].is_plain:
                    # What lies in the gaps goes back as it is now.
                    values = copies[name].numpy()
                    download(stream, here, there, nbytes)
                    numpy.asarray(copies[name])[...] = values
                device.raw_upload(there, here, nbytes, stream.handle)

        return launch

    return Runner(NAME, prepare=prepare, handles=ALL_FEATURES, deterministic=True)
