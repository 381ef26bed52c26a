"""Cross-entropy, as oneDNN's softmax and then a change to each label's own element."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy

from dnnbackend import Call, Runner
from dnnbackend.onednn.api import OneDnn
from dnnbackend.onednn.redo import Launch
from dnnbackend.onednn.runners import ANY_STRIDES, offer
from dnnbackend.onednn.schedule import Schedule
from dnnbackend.onednn.softmax import probabilities
from dnnbackend.ops.cross_entropy import CrossEntropyProblem

_LEAST_PROBABILITY = 1e-30  # the logarithm of a much smaller one would lose digits


def _write(schedule: Schedule, problem: CrossEntropyProblem, exact: Launch) -> None:
    def finish(call: Call, gradient: Any, labels: Any, by_label: Any) -> None:
        """`by_label` is the loss to write, or its gradient to read."""
        labels = labels.astype(numpy.int64)[..., None]
        is_ignored = labels == problem.ignore
        places = labels.clip(0, gradient.shape[-1] - 1)
        chosen = numpy.take_along_axis(gradient, places, -1)
        if not (is_ignored | ((places == labels) & (chosen > _LEAST_PROBABILITY))).all():
            return exact(call)
        numpy.put_along_axis(gradient, places, chosen - 1, -1)
        if problem.dloss:
            gradient *= by_label[..., None]
        else:
            by_label[...] = numpy.where(is_ignored, 0, 0 - numpy.log(chosen))[..., 0]
        gradient[is_ignored[..., 0]] = 0

    order = 0, *range(2, problem.logits.rank), 1
    logits, gradient = (schedule[name].permute(order) for name in ("logits", "gradient"))
    probabilities(schedule, logits, gradient)
    by_label = schedule["dloss" if problem.dloss else "loss"]
    schedule.in_numpy(finish, gradient, schedule["labels"], by_label)


def runners(library: OneDnn, problem: CrossEntropyProblem, exact: Launch) -> Iterator[Runner]:
    """A 16-bit probability would be rounded before its logarithm is taken."""
    if problem.dtype == "float32":
        write = partial(_write, exact=exact)
        yield from offer(library, "onednn", problem, write, ANY_STRIDES | {"int64"})
