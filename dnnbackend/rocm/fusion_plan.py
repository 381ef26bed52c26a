"""MIOpen's fusion plans: a chain of operations that it compiles into one kernel."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

from dnnbackend.binding import Owned, refusals
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.convolution import ConvolutionBase
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.rocm import find_db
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
        self._source_and_result = ("dy", "dx") if backward else ("x", "y")
        self._plan = handle.create("FusionPlan", FusionDirection.VERTICAL_FUSION, x)
        self._arguments = handle.create("OperatorArgs")
        self._setters: list[tuple[Callable[..., None], Sequence[_Argument]]] = []
        self._settings: list[object] = []  # descriptors that the plan may point to
        self._takes_workspace = handle.miopen.has("miopenExecuteFusionPlan_v2")  # since ROCm 7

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
        update_running_statistics = True
        self._add(
            miopen.miopenCreateOpBatchNormForward,
            [mode, update_running_statistics],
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

    def compile(self, problem: Problem) -> tuple[Launch, int]:
        """The launch and its scratch, or `UnsupportedError` if MIOpen has no such kernel."""
        handle, miopen = self._handle, self._handle.miopen
        # After a plain batch norm, MIOpen 3.5's find database look-up mistakes any fusion for a
        # convolution, and reads out of bounds.
        with find_db.disabled(), handle.planning():
            miopen.miopenCompileFusionPlan(handle, self._plan)
        # The workspace size that MIOpen reports may be that of a plain convolution, so query it
        # only if the plan refuses to run without a workspace.
        try:
            return self._warmed_up(problem, scratch_bytes=0), 0
        except UnsupportedError:
            if not (self._takes_workspace and isinstance(problem, ConvolutionBase)):
                raise
        with handle.planning():
            size, any_algorithm = ctypes.c_size_t(), 0
            miopen.miopenFusionPlanGetWorkSpaceSize(handle, self._plan, size, any_algorithm)
        return self._warmed_up(problem, size.value), size.value

    def _warmed_up(self, problem: Problem, scratch_bytes: int) -> Launch:
        with refusals(lambda error: error.status == Status.BAD_PARM):
            return self._handle.warmed_up(problem, self._enqueue, scratch_bytes)

    def _enqueue(self, call: Call) -> None:
        # Threads can share the arguments, because the handle's lock is held here.
        for setter, arguments in self._setters:
            setter(*[_value(call, argument) for argument in arguments])
        handle = self._handle
        source, result = (_value(call, name) for name in self._source_and_result)
        operands = handle, self._plan, self._x, source, self._y, result, self._arguments
        if self._takes_workspace:
            workspace = call.scratch.pointer, call.scratch.nbytes
            handle.miopen.miopenExecuteFusionPlan_v2(*operands, *workspace)
        else:
            handle.miopen.miopenExecuteFusionPlan(*operands)
