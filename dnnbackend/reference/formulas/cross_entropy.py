"""Cross-entropy."""

from types import SimpleNamespace

import numpy

from dnnbackend.ops.cross_entropy import (
    CROSS_ENTROPY,
    CROSS_ENTROPY_BACKWARD,
    CrossEntropyProblem,
)
from dnnbackend.reference.formulas.reduce import total
from dnnbackend.reference.formulas.registry import register_formula
from dnnbackend.reference.formulas.softmax import softmax
from dnnbackend.runtime.dtypes import Array


def _weighted(
    problem: CrossEntropyProblem, given: SimpleNamespace, weight: Array | float
) -> dict[str, Array]:
    classes, smoothing = problem.logits.shape[1], problem.smoothing
    labels = given.labels[:, None].astype(numpy.int64)
    is_label = labels == numpy.arange(classes).reshape(-1, *[1] * (labels.ndim - 2))
    logs = softmax(given.logits, 1, log=True)
    loss = -total(numpy.where(is_label, logs, 0), 1)
    if smoothing:  # otherwise a class may have the logit -inf
        loss = (1 - smoothing) * loss - smoothing / classes * total(logs, 1)
    target = (1 - smoothing) * is_label.astype(logs.dtype) + smoothing / classes
    gradient = (numpy.exp(logs) - target) * weight

    def by_label(values: Array) -> Array:
        in_range = (labels >= 0) & (labels < classes)
        return numpy.where(labels == problem.ignore, 0, numpy.where(in_range, values, numpy.nan))

    return {"loss": by_label(loss)[:, 0], "gradient": by_label(gradient)}


@register_formula(CROSS_ENTROPY)
def forward(problem: CrossEntropyProblem, given: SimpleNamespace) -> dict[str, Array]:
    return _weighted(problem, given, 1.0)


@register_formula(CROSS_ENTROPY_BACKWARD)
def backward(problem: CrossEntropyProblem, given: SimpleNamespace) -> dict[str, Array]:
    return {"gradient": _weighted(problem, given, given.dloss[:, None])["gradient"]}
