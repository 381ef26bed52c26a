"""Norms and softmax."""

from collections.abc import Sequence
from typing import Any

import dnnbackend as dnn
from dnnbackend import Tensor
from dnnbackend.torch.compiler.translations.table import translates, wide
from dnnbackend.torch.compiler.writer import Writer, require


@translates("batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm")
def _batch_norm(ops: Writer, y: Tensor, x: Tensor, *arguments: Any) -> None:
    scale, offset, mean, variance, is_training, _, epsilon = arguments[:7]
    require(not is_training, "it uses the batch's statistics")
    scale, offset = (
        ops.full(mean.shape, default, wide(x)) if each is None else each
        for each, default in ((scale, 1), (offset, 0))
    )
    scale, offset, mean, variance = (ops.cast(t, wide(x)) for t in (scale, offset, mean, variance))
    ops.batch_norm_inference(x, dnn.BatchNorm(scale, offset, mean, variance, epsilon), out=y)


@translates("layer_norm native_layer_norm")
def _layer_norm(
    ops: Writer,
    y: Tensor,
    x: Tensor,
    shape: Sequence[int],
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    epsilon: float = 1e-5,
    *_: bool,
) -> None:
    ops.layer_norm(x, scale, offset, axis=-len(shape), epsilon=epsilon, out=y)


@translates("rms_norm")
def _rms_norm(
    ops: Writer,
    y: Tensor,
    x: Tensor,
    shape: Sequence[int],
    scale: Tensor | None = None,
    epsilon: float | None = None,
) -> None:
    if epsilon is None:
        epsilon = 2.0**-52 if x.dtype == "float64" else 2.0**-23
    ops.layer_norm(x, scale, axis=-len(shape), epsilon=epsilon, rms=True, out=y)


@translates("group_norm")
def _group_norm(
    ops: Writer,
    y: Tensor,
    x: Tensor,
    groups: int,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    epsilon: float = 1e-5,
    *_: bool,
) -> None:
    ops.group_norm(x, groups, scale, offset, epsilon=epsilon, out=y)


@translates("instance_norm")
def _instance_norm(ops: Writer, y: Tensor, x: Tensor, *arguments: Any) -> None:
    scale, offset, mean, _, uses_own_statistics, _, epsilon = arguments[:7]
    if uses_own_statistics:
        require(mean is None, "it updates running statistics")
        _group_norm(ops, y, x, x.shape[1], scale, offset, epsilon)
    else:
        _batch_norm(ops, y, x, *arguments)


@translates("_softmax", False)
@translates("_log_softmax", True)
def _softmax(log: bool, ops: Writer, y: Tensor, x: Tensor, axis: int, widens: bool) -> None:
    ops.softmax(ops.cast(x, y.dtype), axis, log=log, out=y)
