"""MIOpen's activation functions, alone or as the last step of a fusion."""

from collections.abc import Iterator
from functools import partial

import attrs

from dnnbackend.ops.activation import Activation, ActivationMode, ActivationProblem
from dnnbackend.ops.features import Feature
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
# For 16-bit data MIOpen rounds the parameters and intermediates too. Only these are unaffected.
_EXACT_IN_FLOAT16 = (ActivationMode.RELU, ActivationMode.RELU6, ActivationMode.ABS)
# The first turns -inf into NaN, and the second NaN into 0.
_NON_FINITE = (api.ActivationMode.RELU, api.ActivationMode.CLIPPED_RELU)
# MIOpen's slope at a kink differs from ours: -1 for abs at 0, 1 for a clipped ReLU at its ceiling.
_DIFFERENT_SLOPE = (api.ActivationMode.ABS, api.ActivationMode.CLIPPED_RELU)
_HANDLES = frozenset({Feature.CHANNELS_LAST})


@attrs.frozen
class Function:
    """An activation in MIOpen's terms."""

    mode: api.ActivationMode
    parameters: tuple[float, float, float]
    backward: bool

    @property
    def traits(self) -> list[Trait]:
        # MIOpen's backward kernels compare x with 0, so they do not propagate NaN.
        return [Trait.NON_FINITE] if self.backward or self.mode in _NON_FINITE else []


def translate(activation: Activation, dtype: DType, backward: bool = False) -> Function | None:
    """MIOpen's form of the activation, or None if it has none that is accurate in this type."""
    mode = activation.mode
    if mode not in (_MODES if dtype == float32 else _EXACT_IN_FLOAT16):
        return None
    if backward and _MODES[mode] in _DIFFERENT_SLOPE:
        return None
    alpha = 6.0 if mode == ActivationMode.RELU6 else activation.alpha
    return Function(_MODES[mode], (alpha, activation.beta, activation.gamma), backward)


def _prepare(handle: Handle, problem: ActivationProblem, function: Function) -> Launch:
    miopen, descriptor = handle.miopen, handle.create("ActivationDescriptor")
    miopen.miopenSetActivationDescriptor(descriptor, function.mode, *function.parameters)
    # Describe every tensor as one row. That works for any rank, and avoids a fault in MIOpen's
    # cache, which can confuse two shapes of different heights.
    row = describe(handle, (1, 1, 1, problem.x.size), problem.dtype)

    def forward(call: Call) -> None:
        x, y = call.x.pointer, call.y.pointer
        miopen.miopenActivationForward(handle, descriptor, ONE, row, x, ZERO, row, y)

    def backward(call: Call) -> None:
        inputs = row, call.y.pointer, row, call.dy.pointer, row, call.x.pointer
        miopen.miopenActivationBackward(
            handle, descriptor, ONE, *inputs, ZERO, row, call.dx.pointer
        )

    return handle.warmed_up(problem, backward if function.backward else forward)


def runners(handle: Handle, problem: ActivationProblem) -> Iterator[Runner]:
    if problem.dtype not in KERNEL_TYPES:
        return
    if function := translate(
        problem.activation, problem.dtype, backward=problem.kind == "backward"
    ):
        yield Runner(
            "miopen",
            prepare=partial(_prepare, handle, problem, function),
            handles=_HANDLES,
            deterministic=True,
            traits=function.traits,
        )
