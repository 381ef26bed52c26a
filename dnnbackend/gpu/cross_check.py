"""Checks a vendor's convolution that we could not test against the im2col lowering, at plan time.

The data are integers small enough that every sum is exact in float32, in any order. So the two
results must be equal.
"""

import logging
import math
from fnmatch import fnmatchcase

import attrs
import numpy

from dnnbackend.errors import OutOfMemoryError, UnsupportedError
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.planning.runner import Call, Runner, Trait
from dnnbackend.runtime.dtypes import Array, uint8
from dnnbackend.runtime.spec import TensorSpec
from dnnbackend.runtime.tensor import upload_repeated
from dnnbackend.support import DnnSupport

log = logging.getLogger("dnnbackend")

# Each input repeats a random pattern. The lengths are distinct primes, so they do not line up.
_PERIODS = 262_139, 262_147
# A sum's standard deviation: above the integers that are exact in float16, far below its overflow.
_SPREAD = 4096
_LARGEST = 63  # the largest input, which is exact in every type
# The mean number of non-zero terms in a 16-bit sum. bfloat16 holds every integer up to 256.
_NONZERO_TERMS = 64


def cross_checked(
    support: DnnSupport, problem: ConvolutionProblem, runner: Runner, is_optional: bool
) -> Runner:
    """Wraps a runner so that preparing it raises `UnsupportedError` if its result is wrong.

    If the check cannot run, as when memory is short, an optional runner is refused too. Any other
    runs unchecked, with a warning.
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


def _test_pattern(problem: ConvolutionProblem, has_narrow_sums: bool, period: int) -> Array:
    """Integers large enough to expose sums rounded to 16 bits, unless the runner declares those."""
    rng = numpy.random.default_rng(period)
    terms = problem.w.size // problem.outputs[0].shape[1]
    if problem.kind == "backward_filter":
        terms = problem.y.size // problem.y.shape[1]
    if has_narrow_sums:
        is_kept = rng.random(period) < math.sqrt(_NONZERO_TERMS / terms)
        return numpy.asarray(rng.choice([-1, 1], period) * is_kept)
    # The standard deviation of a product of two such integers is `largest ** 2 / 3`.
    largest = min(math.ceil(math.sqrt(3 * _SPREAD / math.sqrt(terms))), _LARGEST)
    return rng.integers(-largest, largest, period, endpoint=True)


def _wrong_results(support: DnnSupport, problem: ConvolutionProblem, runner: Runner) -> int:
    # The check is internal, so lift the user's limits. Keep the denials that do not match im2col:
    # a runner may be denied because it must not run at all.
    denied = [each for each in support.config.denied_algorithms if not fnmatchcase("im2col", each)]
    unlimited = support.with_config(
        algorithm_mode="immediate",
        denied_algorithms=denied,
        scratch_limit=None,
        log_commands=False,
        rules=(),
    )
    lowering = unlimited.plan(attrs.evolve(problem, accumulate=False), algorithm="im2col")
    device, stream, [result] = support.device, support.device.default_stream, problem.output_names
    specs = {**problem.operands, "scratch": TensorSpec([runner.scratch_bytes], uint8)}
    given = {name: device.empty(spec, allocator=support.allocator) for name, spec in specs.items()}
    for name, period in zip(problem.input_names, _PERIODS, strict=True):
        values = _test_pattern(problem, Trait.NARROW_SUMS in runner.traits, period)
        upload_repeated(given[name], values, stream)
    # Prefill the result, so that elements which the runner leaves unwritten show up as wrong.
    upload_repeated(given[result], numpy.full(_PERIODS[0], 0 if problem.accumulate else 77), stream)
    if runner.launch:
        device.bound(runner.launch)(Call(**given, stream=stream))
    expected = lowering(*(given[name] for name in problem.input_names))
    return int(numpy.count_nonzero(given[result].numpy() != expected.numpy()))
