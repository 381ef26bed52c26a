"""MIOpen's activation functions, alone or as the last step of a fusion."""

from collections.abc import Iterator
from functools import partial

import attrs

from dnnbackend.ops.activation import Activation, ActivationMode, ActivationProblem
from dnnbackend.ops.problem import Feature
from dnnbackend.planning.runner import Call, Launch, Runner, Trait
from dnnbackend.rocm import api
from dnnbackend.rocm.api import ONE, ZERO
from dnnbackend.rocm.handle import Handle
from dnnbackend.rocm.tensors import KERNEL_TYPES, describe
from dnnbackend.runtime.dtypes import DType, float32

# MIOpen has no band pass, and its power is 0 wherever the base is not positive.
_MODES = {
    ActivationMode.SIGMOID: api.ActivationMode.LOGISTIC,
    ActivationMode.TANH: api.ActivationMode.TANH,
    ActivationMode.RELU: api.ActivationMode.RELU,
    ActivationMode.RELU6: api.ActivationMode.CLIPPED_RELU,
    ActivationMode.CLIPPED_RELU: api.ActivationMode.CLIPPED_RELU,
    ActivationMode.LEAKY_RELU: api.ActivationMode.LEAKY_RELU,
    ActivationMode.ELU: api.ActivationMode.ELU,
    ActivationMode.SOFTPLUS: api.ActivationMode.SOFT_RELU,
    ActivationMode.ABS: api.ActivationMode.ABS,
}
# For 16-bit data it rounds the parameters and intermediates too, which only these can bear.
_WITHOUT_ROUNDING = (ActivationMode.RELU, ActivationMode.RELU6, ActivationMode.ABS)
# The first turns -inf into NaN, and the second NaN into 0.
_NON_FINITE = (api.ActivationMode.RELU, api.ActivationMode.CLIPPED_RELU)
# At a kink its slope is not ours: -1 for abs at 0, and 1 for a clipped ReLU at the ceiling.
_OTHER_SLOPE = (api.ActivationMode.ABS, api.ActivationMode.CLIPPED_RELU)
_HANDLES = frozenset({Feature.CHANNELS_LAST})


@attrs.frozen
class Function:
    """An activation in MIOpen's terms."""

    mode: api.ActivationMode
    parameters: tuple[float, float, float]
    backward: bool

    @property
    def traits(self) -> list[Trait]:
        # Its slopes compare x with 0, and so lose a NaN.
        return [Trait.NON_FINITE] if self.backward or self.mode in _NON_FINITE else []


def translate(activation: Activation, dtype: DType, backward: bool = False) -> Function | None:
    """None where MIOpen lacks the function, or computes it too roughly in this type."""
    mode = activation.mode
    if mode not in (_MODES if dtype == float32 else _WITHOUT_ROUNDING):
        return None
    if backward and _MODES[mode] in _OTHER_SLOPE:
        return None
    alpha = 6.0 if mode == ActivationMode.RELU6 else activation.alpha
    return Function(_MODES[mode], (alpha, activation.beta, activation.gamma), backward)


def _prepare(handle: Handle, problem: ActivationProblem, function: Function) -> Launch:
    miopen, descriptor = handle.miopen, handle.create("ActivationDescriptor")
    miopen.miopenSetActivationDescriptor(descriptor, function.mode, *function.parameters)
    # One row serves all ranks. MIOpen's cache can also confuse two shapes of different heights.
    row = describe(handle, (1, 1, 1, problem.x.size), problem.dtype)

    def forward(call: Call) -> None:
        x, y = call.x.pointer, call.y.pointer
        miopen.miopenActivationForward(handle, descriptor, ONE, row, x, ZERO, row, y)

    def backward(call: Call) -> None:
        inputs = row, call.y.pointer, row, call.dy.pointer, row, call.x.pointer
        miopen.miopenActivationBackward(
            handle, descriptor, ONE, *inputs, ZERO, row, call.dx.pointer
        )

    return handle.rehearsed(problem, backward if function.backward else forward)


def runners(handle: Handle, problem: ActivationProblem) -> Iterator[Runner]:
    if problem.dtype not in KERNEL_TYPES:
        return
    if function := translate(problem.activation, problem.dtype, problem.kind == "backward"):
        yield Runner(
            "miopen",
            prepare=partial(_prepare, handle, problem, function),
            handles=_HANDLES,
            deterministic=True,
            traits=function.traits,
        )
