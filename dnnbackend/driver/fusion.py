"""The `CBAInfer` command: convolution, bias, batch norm and activation, fused."""

import attrs

from dnnbackend.driver import flags
from dnnbackend.driver.activation import ActivationFlags
from dnnbackend.driver.batch_norm import EPSILON, MODE_HELP, norm_parameter
from dnnbackend.driver.command import Job
from dnnbackend.driver.convolution import (
    geometry_flags,
    read_forward,
    read_padding,
    read_spatial_axes,
    write_geometry,
)
from dnnbackend.driver.flags import Family, Flag, Given, Values, inert, shown
from dnnbackend.driver.tensors import read_axes, read_image, read_tensor, write_image, write_layout
from dnnbackend.ops.activation import IDENTITY
from dnnbackend.ops.batch_norm import BatchNormProblem, batch_norm_inference
from dnnbackend.ops.fused_convolution import FusedConvolutionProblem, fused_convolve
from dnnbackend.ops.window import Padding
from dnnbackend.runtime.dtypes import DType, bfloat16, float16, float32
from dnnbackend.runtime.spec import TensorSpec

_MODES = ("CBNA", "CNA", "NA", "CN", "CBA", "CA", "CB")
_ACTIVATION = ActivationFlags("mABG", ("activMode", "alpha", "beta", "gamma"), (3, 1, 0, 1))


def _read_without_convolution(given: Given, dtype: DType) -> BatchNormProblem:
    x = read_tensor(given, "in_layout", read_image(given, read_spatial_axes(given)), dtype)
    if given.logged and "activMode" in given:  # the logger writes the batch norm's mode as -m
        given.values["bnMode"] = given.values.pop("activMode")
    param = norm_parameter(x, given["bnMode"])
    activation = _ACTIVATION.read(given)
    return batch_norm_inference(x, param, param, param, param, None, EPSILON, activation)


def _read_padding(given: Given, axes: str) -> Padding:
    # Releases that call the fusion mode -J pad symmetrically, like `conv`. Earlier releases keep
    # the extra trailing pad of "same".
    if given["pad_mode"] == "default" or "-J" in given.words:
        return read_padding(given, axes)
    if given["pad_mode"] == "same" and max(read_axes(given, "dilation", axes)) > 1:
        raise given.error("pad_mode", "the driver's 'same' padding ignores dilation")
    return str(given["pad_mode"])


def _read(given: Given, dtype: DType) -> list[Job]:
    parts = _MODES[given["fusion_mode"]]
    if "C" not in parts:
        return [Job(_read_without_convolution(given, dtype))]
    axes = read_spatial_axes(given)
    plain = read_forward(given, dtype, axes, _read_padding(given, axes))
    bias = TensorSpec(plain.y.shape[1:2], dtype) if "B" in parts else None
    param = norm_parameter(plain.y, given["bnMode"]) if "N" in parts else None
    epsilon = EPSILON if param else None
    activation = _ACTIVATION.read(given) if "A" in parts else IDENTITY
    operands = plain.x, plain.w, bias, param, param, param, param, None
    problem = fused_convolve(*operands, plain.conv, epsilon, activation, frozenset())
    return [Job(attrs.evolve(problem, y=plain.y))]


def write(problem: FusedConvolutionProblem | BatchNormProblem) -> Values:
    if isinstance(problem, BatchNormProblem):
        parts, values = "N", write_image(problem.x.shape)
        values |= {"in_layout": write_layout(problem.x), "spatial_dim": max(problem.x.rank - 2, 2)}
    else:
        parts = "C" + ("B" if problem.bias else "") + ("N" if problem.scale else "")
        values = write_geometry(problem)
    if problem.activation or parts not in _MODES:
        parts += "A"
        values |= _ACTIVATION.write(problem.activation)
    if problem.scale:
        values["bnMode"] = int(problem.scale.rank == 1)
    return {**values, "fusion_mode": _MODES.index(parts)}


_MODES_HELP = ", ".join(f"{number} {parts}" for number, parts in enumerate(_MODES))

CBA_INFER = Family(
    "fused convolution (C), bias (B), batch norm (N) and activation (A)",
    {
        name + suffix: dtype
        for name in ("CBAInfer", "CAInfer")  # synonyms: only the fusion mode chooses the steps
        for suffix, dtype in (("", float32), ("fp16", float16), ("bfp16", bfloat16))
    },
    (
        shown("FJ", "fusion_mode", 0, flags.integer(0, len(_MODES) - 1), _MODES_HELP),
        *geometry_flags(batch=32, depth=1),
        Flag("M", "bnMode", "0", flags.SWITCH, MODE_HELP),
        *_ACTIVATION.flags,
        *flags.control_flags(1),
        flags.PRINT_CONV,
        inert("D", "dot_graph", "", "no graph is drawn; --explain shows the steps"),
    ),
    _read,
)
