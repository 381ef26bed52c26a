"""Holds a vendor's convolution that we could not test to the answer of the im2col lowering.

The data are integers, so small that every sum is exact in float32, in any order. So the two answers
must be equal.
"""

import logging
import math
from fnmatch import fnmatchcase

import attrs
import numpy

from dnnbackend.errors import OutOfMemoryError, UnsupportedError
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.planning.profiling import upload_repeated
from dnnbackend.planning.runner import Call, Runner, Trait
from dnnbackend.runtime.dtypes import Array, uint8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.support import DnnSupport

log = logging.getLogger("dnnbackend")

_PERIODS = 262_139, 262_147  # of the two inputs; primes, so that no pair of values comes again
_SPREAD = 4096  # of a sum: beyond the integers that float16 holds, and far from its overflow
_LARGEST = 63  # every type holds it
_NONZERO_TERMS = 64  # in a narrow sum, on average; bfloat16 holds every integer up to 256


def cross_checked(
    support: DnnSupport, problem: ConvolutionProblem, runner: Runner, is_optional: bool
) -> Runner:
    """The same runner, which refuses when it is prepared if its answer is wrong.

    Where the check cannot be made, as for lack of memory, only an optional runner refuses.
    """

    def prepare() -> Runner:
        prepared = runner.prepared()
        try:
            wrong = _wrong_results(support, problem, prepared)
        except (OutOfMemoryError, UnsupportedError) as error:
            if is_optional:
                raise UnsupportedError(f"it could not be checked: {error}") from error
            log.warning("%s runs %s unchecked: %s", runner.name, problem, error)
            return prepared
        if wrong:
            reason = f"{wrong:,} of its {problem.outputs[0].size:,} results differ from im2col's"
            log.info("%s is left out for %s: %s", runner.name, problem, reason)
            raise UnsupportedError(reason)
        return prepared

    return attrs.evolve(runner, launch=None, prepare=prepare)


def _integers(problem: ConvolutionProblem, has_narrow_sums: bool, period: int) -> Array:
    """Large enough to show a sum that is rounded to 16 bits, unless the runner declares that."""
    rng = numpy.random.default_rng(period)
    terms = problem.w.size // problem.outputs[0].shape[1]
    if problem.kind == "backward_filter":
        terms = problem.y.size // problem.y.shape[1]
    if has_narrow_sums:
        is_kept = rng.random(period) < math.sqrt(_NONZERO_TERMS / terms)
        return numpy.asarray(rng.choice([-1, 1], period) * is_kept)
    # A product of two such integers has a spread of a third of the largest one's square.
    largest = min(math.ceil(math.sqrt(3 * _SPREAD / math.sqrt(terms))), _LARGEST)
    return rng.integers(-largest, largest, period, endpoint=True)


def _wrong_results(support: DnnSupport, problem: ConvolutionProblem, runner: Runner) -> int:
    # This is none of the user's calls. But a runner may be denied because it must not run at all.
    denied = [each for each in support.config.denied_algorithms if not fnmatchcase("im2col", each)]
    unlimited = support.with_config(
        algorithm_mode="immediate", denied_algorithms=denied, scratch_limit=None, log_commands=False
    )
    lowering = unlimited.plan(attrs.evolve(problem, accumulate=False), algorithm="im2col")
    device, stream, [result] = support.device, support.device.default_stream, problem.output_names
    specs = {**problem.operands, "scratch": TensorSpec([runner.scratch_bytes], uint8)}
    given = {name: device.empty(spec, allocator=support.allocator) for name, spec in specs.items()}
    for name, period in zip(problem.input_names, _PERIODS, strict=True):
        values = _integers(problem, Trait.NARROW_SUMS in runner.traits, period)
        upload_repeated(given[name], values, stream)
    # A result that is left unwritten must not look right.
    upload_repeated(given[result], numpy.full(_PERIODS[0], 0 if problem.accumulate else 77), stream)
    if runner.launch:
        device.bound(runner.launch)(Call(**given, stream=stream))
    expected = lowering(*(given[name] for name in problem.input_names))
    return int(numpy.count_nonzero(given[result].numpy() != expected.numpy()))
