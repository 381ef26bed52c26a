"""A job's data, and the check of its results against the oracle and the conformance bounds."""

from collections.abc import Mapping
from typing import Any

import numpy

from dnnbackend.cli.measure.folding import Folding
from dnnbackend.conformance.bounds import allowed
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import oracle_inputs
from dnnbackend.conformance.compare import compare
from dnnbackend.driver import Job
from dnnbackend.locks import cached_property
from dnnbackend.ops.ctc import CtcProblem
from dnnbackend.ops.dropout import DropoutState
from dnnbackend.ops.rnn import RnnProblem
from dnnbackend.planning.runner import Trait
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import Array


class WrongResultError(Exception):
    pass


def _ctc_values(problem: CtcProblem, job: Job) -> dict[str, Any]:
    steps, batch, classes = problem.logits.shape
    label_lengths = job.label_lengths or (0,) * batch
    symbols = numpy.delete(numpy.arange(classes), problem.blank)
    # No symbol appears twice in a row: that needs an extra step, and the label might not fit.
    hops = numpy.random.default_rng(0).integers(1, max(len(symbols), 2), sum(label_lengths))
    return {
        "labels": symbols[numpy.cumsum(hops) % len(symbols)],
        "label_lengths": numpy.array(label_lengths),
        "input_lengths": numpy.array(job.lengths or (steps,) * batch),
    }


def launch_values(job: Job) -> dict[str, Any]:
    if isinstance(job.problem, RnnProblem):
        return {"lengths": job.lengths, "dropout_state": DropoutState(job.seed)}
    return _ctc_values(job.problem, job) if isinstance(job.problem, CtcProblem) else {}


class Trial:
    """One set of inputs for a job, and the results that the oracle expects from them."""

    def __init__(self, job: Job, folding: Folding, data: Data = Data.NORMAL) -> None:
        self._folding = folding
        self.case = Case(folding.small, launch_values(job), data)
        self._arrays = self.case.arrays()
        self._bounds: dict[frozenset[Trait], Mapping[str, Array]] = {}

    def input(self, name: str) -> Array | None:
        small = self._arrays.get(name)
        return None if small is None else self._folding.unfolded(name, small)

    @cached_property
    def _given(self) -> dict[str, Any]:
        return oracle_inputs(self.case, self._arrays)

    @cached_property
    def expected(self) -> Mapping[str, Array]:
        return evaluate(self.case.problem, self._given)

    def check(self, name: str, got: Array, traits: frozenset[Trait]) -> float:
        """A result's worst error as a fraction of its bound. Raises `WrongResultError` above 1."""
        if traits not in self._bounds:
            self._bounds[traits] = allowed(self.case, self._given, self.expected, traits)
        factor = self._folding.multiple(name)
        expected, bound = self.expected[name] * factor, self._bounds[traits][name] * factor
        return _compare(name, got, expected, bound, self._folding.sources(name))


def _compare(
    name: str, got: Array, expected: Array, bound: Array, sources: Mapping[int, Array]
) -> float:
    """Compares slice by slice to keep float64 copies small, and skips bit-identical repeats."""
    if not sources:
        try:
            return compare(name, got, expected, bound)
        except AssertionError as error:
            raise WrongResultError(str(error)) from None
    axis = min(sources)
    rest = {other - 1: indices for other, indices in sources.items() if other != axis}
    got, expected, bound = (numpy.moveaxis(each, axis, 0) for each in (got, expected, bound))
    bits, worst = got.view(f"u{got.itemsize}"), 0.0
    first_of: dict[int, int] = {}  # for each slice of `expected`, its first position in `got`
    for at, source in enumerate(sources[axis].tolist()):
        first = first_of.setdefault(source, at)
        if first == at or not numpy.array_equal(bits[at], bits[first]):
            label = f"{name}[{':, ' * axis}{at}]"
            parts = got[at, ...], expected[source, ...], bound[source, ...]
            worst = max(worst, _compare(label, *parts, rest))
    return worst
