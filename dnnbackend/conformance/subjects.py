"""What the suite tests: each operation, and programs. A subject draws and judges its own cases."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import attrs
from hypothesis import strategies as st

from dnnbackend.conformance.anchors import anchors, dtypes_of
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import Verdict, judge
from dnnbackend.conformance.deviations import Deviation
from dnnbackend.conformance.programs.anchors import program_anchors
from dnnbackend.conformance.programs.case import COMPILE, ProgramCase
from dnnbackend.conformance.programs.check import judge_program, refused
from dnnbackend.conformance.programs.patterns import WIDE, program_cases
from dnnbackend.conformance.registry import checked_operations, checks_for
from dnnbackend.conformance.scope import SQUARE, THIN, Scope
from dnnbackend.conformance.strategies import cases
from dnnbackend.ops.convolution import ConvolutionProblem
from dnnbackend.ops.operation import known_features
from dnnbackend.runtime.dtypes import DType
from dnnbackend.support import DnnSupport

AnyCase = Case | ProgramCase
Shares = list[tuple[float, frozenset[str]]]


class Subject(Protocol):
    @property
    def support(self) -> DnnSupport: ...

    def shares(self) -> Shares:
        """Parts of a round, each favouring some options, which a short run could miss by chance."""

    def cases(self, scope: Scope) -> st.SearchStrategy[Any]: ...

    def anchors(self, dtype: DType) -> Iterable[Any]: ...

    def identity(self, case: Any) -> str:
        """A case with the identity of an earlier one is neither run nor counted."""

    def judge(self, case: Any, deviations: Sequence[Deviation]) -> list[Verdict]: ...

    def narrowed(self, scope: Scope, supported: list[Any], unsupported: list[Any]) -> Scope: ...

    def hint(self, case: Any) -> str:
        """What to add to the message about a wrong answer."""


@attrs.frozen
class _Operation:
    support: DnnSupport
    name: str

    def shares(self) -> Shares:
        shares = [(5 / 12, frozenset[str]()), (5 / 12, frozenset(known_features()))]
        shares.append((2 / 12, frozenset({THIN})))
        if checks_for(self.name).has_windows:
            shares.append((3 / 12, frozenset({SQUARE})))
        return shares

    def cases(self, scope: Scope) -> st.SearchStrategy[Case]:
        return cases(self.name, scope)

    def anchors(self, dtype: DType) -> Iterable[Case]:
        return anchors(self.name, dtype)

    def identity(self, case: Case) -> str:
        return repr(case)

    def judge(self, case: Case, deviations: Sequence[Deviation]) -> list[Verdict]:
        return judge(self.support, case, deviations)

    def narrowed(self, scope: Scope, supported: list[Case], unsupported: list[Case]) -> Scope:
        return scope.narrowed(*([case.problem for case in n] for n in (supported, unsupported)))

    def hint(self, case: Case) -> str:
        if isinstance(case.problem, ConvolutionProblem) and case.data != Data.NORMAL:
            return "\n(An algorithm that uses an FFT or Winograd's transform needs that trait.)"
        return ""


@attrs.frozen
class _Programs:
    support: DnnSupport

    def shares(self) -> Shares:
        if self.support.device.is_simulated:  # where wide tensors take minutes
            return [(1, frozenset())]
        return [(1, frozenset()), (1 / 2, frozenset({WIDE}))]

    def cases(self, scope: Scope) -> st.SearchStrategy[ProgramCase]:
        return program_cases(scope)

    def anchors(self, dtype: DType) -> Iterable[ProgramCase]:
        return program_anchors(dtype)

    def identity(self, case: ProgramCase) -> str:
        """Hypothesis follows each function with several that differ in little but sizes."""
        return " ".join([str(case.freeze), *re.findall(r"\.[a-z_]+\(", case.body)])

    def judge(self, case: ProgramCase, deviations: Sequence[Deviation]) -> list[Verdict]:
        return judge_program(self.support, case, deviations)

    def narrowed(
        self, scope: Scope, supported: list[ProgramCase], unsupported: list[ProgramCase]
    ) -> Scope:
        """Leaves out each operation of which the backend has refused a call."""
        names = {each.op.name for case in unsupported for each in refused(self.support, case)}
        return attrs.evolve(scope, without=frozenset(names))

    def hint(self, case: ProgramCase) -> str:
        return "\n(If one of these operations fails too, mend that first.)"


def subject_names() -> list[str]:
    return [*checked_operations(), COMPILE]


def subject_dtypes(name: str) -> tuple[DType, ...]:
    return dtypes_of("linear" if name == COMPILE else name)


def subject_named(support: DnnSupport, name: str) -> Subject:
    if name == COMPILE:  # TF32's wide bound would hide a pass that loses digits
        return _Programs(support.with_config(allow_tf32=False))
    return _Operation(support, name)
