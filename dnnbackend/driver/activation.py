"""The `activ` command, and the activation flags that it shares with `bnorm` and `CBAInfer`."""

import math

import attrs

from dnnbackend.driver import flags
from dnnbackend.driver.command import Job
from dnnbackend.driver.flags import Family, Flag, Given, Values, shown
from dnnbackend.driver.tensors import read_image, write_image
from dnnbackend.errors import UnsupportedError
from dnnbackend.ops.activation import (
    MODE_FEATURES,
    Activation,
    ActivationProblem,
    activate,
    activate_backward,
)
from dnnbackend.runtime.dtypes import DType, bfloat16, float16, float32
from dnnbackend.runtime.spec import TensorSpec

# In the order of miopenActivationMode_t, each with the number of parameters that it reads.
_MODES = {
    "identity": 0,
    "sigmoid": 0,
    "tanh": 2,
    "relu": 0,
    "softplus": 0,
    "abs": 0,
    "power": 3,
    "clipped_relu": 1,
    "leaky_relu": 1,
    "elu": 1,
    "clamp": 2,
}
_NAMED = sorted(map(str, MODE_FEATURES))  # MIOpen has no number for these


def _number_or_name(text: str) -> int | str:
    if not text[:1].isalpha():
        return int(flags.integer(0, len(_MODES) - 1)(text))
    name: str = flags.choice(*_MODES, *_NAMED)(text)
    return name if name in _NAMED else list(_MODES).index(name)


@attrs.frozen
class ActivationFlags:
    """The flags for the mode, alpha, beta and gamma, whose names differ between families."""

    shorts: str
    longs: tuple[str, str, str, str]
    defaults: tuple[int, int, int, int]

    @property
    def flags(self) -> list[Flag]:
        modes = ", ".join(f"{number} {mode}" for number, mode in enumerate(_MODES))
        modes += f"; or by name {', '.join(_NAMED)}"
        helps = modes, *(f"the activation's {name}" for name in ("alpha", "beta", "gamma"))
        parsers = _number_or_name, flags.real, flags.real, flags.real
        rows = zip(self.shorts, self.longs, map(str, self.defaults), parsers, helps, strict=True)
        return [Flag(*row) for row in rows]

    def read(self, given: Given) -> Activation:
        if (chosen := given[self.longs[0]]) in _NAMED:
            return Activation(chosen)
        mode = list(_MODES)[chosen]
        parameters = [given[long] for long in self.longs[1 : 1 + _MODES[mode]]]
        if mode != "clamp":
            return Activation(mode, *parameters)
        low, high = parameters
        if high <= 0 or low not in (0, -high):
            raise given.error(self.longs[0], "a clamp must be from 0 or -beta to a positive beta")
        return Activation("band_pass" if low else "clipped_relu", high)

    def write(self, activation: Activation) -> Values:
        if activation.mode == "relu6":
            activation = Activation("clipped_relu", 6)
        if activation.mode not in _MODES:
            raise UnsupportedError(f"MIOpenDriver has no activation {activation.mode}")
        parameters = activation.alpha, activation.beta, activation.gamma
        values = list(_MODES).index(activation.mode), *parameters[: _MODES[activation.mode]]
        return dict(zip(self.longs, values, strict=False))


PASSES = shown("F", "forw", 0, flags.integer(0, 2), "1 forward, 2 backward, 0 both")
FORWARD_FIRST = attrs.evolve(PASSES, default="1")
_FLAGS = ActivationFlags("mABG", ("mode", "alpha", "beta", "gamma"), (3, 1, 1, 1))


def read_passes(given: Given, forward: Job, backward: Job) -> list[Job]:
    return {0: [forward, backward], 1: [forward], 2: [backward]}[given["forw"]]


def write_pass(kind: str) -> Values:
    return {"forw": 2 if kind == "backward" else 1}


def _read(given: Given, dtype: DType) -> list[Job]:
    x, activation = TensorSpec(read_image(given), dtype), _FLAGS.read(given)
    forward, backward = activate(x, activation), activate_backward(x, x, x, activation)
    return read_passes(given, Job(forward), Job(backward))


def write(problem: ActivationProblem) -> Values:
    batch, channels, height, *rest = (*problem.x.shape, 1, 1, 1)
    image = write_image((batch, channels, height, math.prod(rest)))
    return {**image, **_FLAGS.write(problem.activation), **write_pass(problem.kind)}


ACTIV = Family(
    "an activation function",
    {"activ": float32, "activfp16": float16, "activbfp16": bfloat16},
    (*flags.image_flags(100), *_FLAGS.flags, PASSES, *flags.control_flags(10)),
    _read,
)
