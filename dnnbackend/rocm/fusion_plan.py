"""MIOpen's fusion plans: a chain of operations that it compiles into one kernel."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

from dnnbackend.errors import LibraryError, UnsupportedError
from dnnbackend.gpu.library import Owned
from dnnbackend.ops.problem import Problem
from dnnbackend.planning.runner import Call, Launch
from dnnbackend.rocm.activation import Function
from dnnbackend.rocm.api import ONE, ZERO, BatchNormMode, FusionDirection, Status
from dnnbackend.rocm.handle import Handle


class FusionPlan:
    """Add the operations in order, then compile. The launch takes `x` to `y`."""

    def __init__(self, handle: Handle, x: Owned, y: Owned) -> None:
        self._handle, self._x, self._y = handle, x, y
        self._plan = handle.create("FusionPlan", FusionDirection.VERTICAL_FUSION, x)
        self._arguments = handle.create("OperatorArgs")
        self._setters: list[tuple[Callable[..., None], Sequence[str], Sequence[float]]] = []
        self._settings: list[object] = []  # descriptors that the plan may point to

    def _add(
        self,
        create: Callable[..., None],
        settings: Sequence[object],
        set_arguments: Callable[..., None],
        operands: Sequence[str] = (),
        constants: Sequence[float] = (),
    ) -> None:
        operation = ctypes.c_void_p()  # it belongs to the plan
        create(self._plan, operation, *settings)
        self._settings += settings
        setter = partial(set_arguments, self._arguments, operation, ONE, ZERO)
        self._setters.append((setter, operands, constants))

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
            ["scale", "offset", "mean", "variance"],
            [epsilon],
        )

    def activate(self, function: Function) -> None:
        miopen = self._handle.miopen
        self._add(
            miopen.miopenCreateOpActivationForward,
            [function.mode],
            miopen.miopenSetOpArgsActivForward,
            constants=function.parameters,
        )

    def compile(self, problem: Problem) -> Launch:
        """Raises `UnsupportedError` if MIOpen has no kernel for the chain."""
        with self._handle.planning():
            self._handle.miopen.miopenCompileFusionPlan(self._handle, self._plan)
        try:
            return self._handle.rehearsed(problem, self._enqueue)
        except LibraryError as error:
            if error.status != Status.BAD_PARM:
                raise
            # ROCm 7 compiles some plans that then refuse to run without a workspace.
            raise UnsupportedError(str(error)) from error

    def _enqueue(self, call: Call) -> None:
        # Threads can share the arguments, because the handle's lock is held here.
        for setter, operands, constants in self._setters:
            setter(*[getattr(call, name).pointer for name in operands], *constants)
        x, y = (self._x, call.x.pointer), (self._y, call.y.pointer)
        self._handle.miopen.miopenExecuteFusionPlan(
            self._handle, self._plan, *x, *y, self._arguments
        )
