"""The `ctc` command: CTC loss and its gradient."""

from dnnbackend.driver import flags
from dnnbackend.driver.command import Job
from dnnbackend.driver.flags import (
    COUNT,
    SIZE,
    SWITCH,
    Family,
    Flag,
    Given,
    Values,
    inert,
    refused,
    shown,
)
from dnnbackend.driver.lengths import read_list, unless_full, write_list
from dnnbackend.ops.ctc import CtcProblem, ctc_loss
from dnnbackend.runtime.dtypes import DType, float32
from dnnbackend.runtime.spec import TensorSpec


def _read(given: Given, dtype: DType) -> list[Job]:
    batch = given["batchsize"]
    lengths, labels = read_list(given, "input_len", batch), read_list(given, "label_len", batch)
    if any(label > length for label, length in zip(labels, lengths, strict=True)):
        raise given.error("label_len", "a label is longer than its input")
    # With one class every symbol is a repeat, so it needs a blank before the next. A label that
    # cannot fit in its input would leave nothing to verify.
    if given["num_class"] == 1 and any(2 * n - 1 > t for n, t in zip(labels, lengths, strict=True)):
        raise given.error("label_len", "with one class, a label of n symbols needs 2n - 1 steps")
    if not max(lengths):
        raise given.error("input_len", "at least one input must have a step")
    logits = TensorSpec((max(lengths), batch, given["num_class"] + 1), dtype)
    problem = ctc_loss(logits, given["blank_label_id"], zero_infeasible=False)
    return [Job(problem, unless_full(lengths, max(lengths)), labels)]


def write(problem: CtcProblem, job: Job) -> Values:
    steps, batch, classes = problem.logits.shape
    return {
        "batchsize": batch,
        "num_class": classes - 1,
        "blank_label_id": problem.blank,
        "input_len": write_list(job.lengths or (steps,)),
        "label_len": write_list(job.label_lengths or (steps // 4,)),
    }


CTC = Family(
    "CTC loss and its gradient",
    {"ctc": float32},
    (
        shown("n", "batchsize", 4, SIZE, "batch size"),
        shown("c", "num_class", 9, SIZE, "classes, without the blank"),
        shown("k", "input_len", 20, flags.integers(0), "each input's length; the last repeats"),
        shown("l", "label_len", 5, flags.integers(0), "each label's length; the last repeats"),
        Flag("b", "blank_label_id", "0", COUNT, "the blank's class"),
        *flags.control_flags(1),
        inert("F", "forw", "1", "the loss and its gradient are always computed", SWITCH),
        refused("m", "apply_softmax_layer", "1", "ctc_loss always takes logits"),
        inert("a", "ctcalgo", "0", "the backend chooses the algorithm", COUNT),
        inert("v", "verify_path", "1", "results are always verified by the same oracle", SWITCH),
        flags.DUMP_OUTPUT,
    ),
    _read,
)
