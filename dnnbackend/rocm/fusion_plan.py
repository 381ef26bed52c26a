"""MIOpen's fusion plans: a chain of operations that it compiles into one kernel."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

from dnnbackend.gpu.library import Owned, refusals
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.rocm.activation import Function
from dnnbackend.rocm.api import ONE, ZERO, BatchNormMode, FusionDirection, Status
from dnnbackend.rocm.handle import Handle
from dnnbackend.runtime.tensor import Tensor

_Argument = str | float | None  # a string names an operand or a launch value


def _value(call: Call, argument: _Argument) -> object:
    value = getattr(call, argument) if isinstance(argument, str) else argument
    return value.pointer if isinstance(value, Tensor) else value


class FusionPlan:
    """Add the operations in order, then compile. The launch takes `x` to `y`, or `dy` to `dx`."""

    def __init__(self, handle: Handle, x: Owned, y: Owned, backward: bool = False) -> None:
        self._handle, self._x, self._y = handle, x, y
        self._ends = ("dy", "dx") if backward else ("x", "y")
        self._plan = handle.create("FusionPlan", FusionDirection.VERTICAL_FUSION, x)
        self._arguments = handle.create("OperatorArgs")
        self._setters: list[tuple[Callable[..., None], Sequence[_Argument]]] = []
        self._settings: list[object] = []  # descriptors that the plan may point to

    def _add(
        self,
        create: Callable[..., None],
        settings: Sequence[object],
        set_arguments: Callable[..., None],
        arguments: Sequence[_Argument],
    ) -> None:
        operation = ctypes.c_void_p()  # it belongs to the plan
        create(self._plan, operation, *settings)
        self._settings += settings
        setter = partial(set_arguments, self._arguments, operation, ONE, ZERO)
        self._setters.append((setter, arguments))

    def convolve(self, conv: Owned, w: Owned) -> None:
        miopen = self._handle.miopen
        self._add(
            miopen.miopenCreateOpConvForward, [conv, w], miopen.miopenSetOpArgsConvForward, ["w"]
        )

    def add_bias(self, bias: Owned) -> None:
        miopen = self._handle.miopen
        self._add(
            miopen.miopenCreateOpBiasForward, [bias], miopen.miopenSetOpArgsBiasForward, ["bias"]
        )

    def normalise(self, mode: BatchNormMode, parameters: Owned, epsilon: float) -> None:
        miopen = self._handle.miopen
        self._add(
            miopen.miopenCreateOpBatchNormInference,
            [mode, parameters],
            miopen.miopenSetOpArgsBatchNormInference,
            ["scale", "offset", "mean", "variance", epsilon],
        )

    def normalise_by_batch(self, mode: BatchNormMode, epsilon: float) -> None:
        miopen = self._handle.miopen
        statistics = "saved_mean", "saved_inv_std", "mean", "variance"
        self._add(
            miopen.miopenCreateOpBatchNormForward,
            [mode, True],
            miopen.miopenSetOpArgsBatchNormForward,
            ["scale", "offset", *statistics, "factor", epsilon],
        )

    def normalise_backward(self, mode: BatchNormMode) -> None:
        miopen = self._handle.miopen
        self._add(
            miopen.miopenCreateOpBatchNormBackward,
            [mode],
            miopen.miopenSetOpArgsBatchNormBackward,
            ["x", "scale", "offset", "dscale", "doffset", "saved_mean", "saved_inv_std"],
        )

    def activate(self, function: Function) -> None:
        miopen = self._handle.miopen
        create, setter = miopen.miopenCreateOpActivationForward, miopen.miopenSetOpArgsActivForward
        operands: list[_Argument] = []
        if function.backward:
            create = miopen.miopenCreateOpActivationBackward
            setter, operands = miopen.miopenSetOpArgsActivBackward, ["y", None]
        self._add(create, [function.mode], setter, [*operands, *function.parameters])

    def compile(self, problem: Problem) -> Launch:
        """Raises `UnsupportedError` if MIOpen has no kernel for the chain."""
        with self._handle.planning():
            self._handle.miopen.miopenCompileFusionPlan(self._handle, self._plan)
        # ROCm 7 compiles some plans that then refuse to run without a workspace.
        with refusals(lambda error: error.status == Status.BAD_PARM):
            return self._handle.rehearsed(problem, self._enqueue)

    def _enqueue(self, call: Call) -> None:
        # Threads can share the arguments, because the handle's lock is held here.
        for setter, arguments in self._setters:
            setter(*[_value(call, argument) for argument in arguments])
        source, result = (_value(call, name) for name in self._ends)
        self._handle.miopen.miopenExecuteFusionPlan(
            self._handle, self._plan, self._x, source, self._y, result, self._arguments
        )
