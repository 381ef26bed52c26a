"""MIOpen's CTC, which must be asked for by name."""

import numpy
import pytest

from tests.rocm.helpers import names, right_runners, spec

pytestmark = pytest.mark.backend("rocm")


@pytest.mark.parametrize("blank", [0, 3])
def test_a_batch_of_plain_empty_and_infeasible_samples(support, blank):
    problem = support.problem("ctc_loss", spec(6, 6, 4), blank=blank)
    targets = {
        "labels": [1, 2, 2, 1, 1, 1, 2, 1, 2, 2],
        "label_lengths": [3, 0, 3, 2, 0, 2],
        "input_lengths": [6, 4, 4, 2, 0, 3],
    }
    assert names(support, problem)[:2] == ["kernel", "miopen"]
    assert "miopen" in right_runners(support, problem, **targets)


def test_labels_do_not_overtake_earlier_work_on_the_same_scratch(support):
    device = support.device
    logits = device.to_device(numpy.zeros((3, 1, 3), "float32"))
    plan = support.plan(support.problem("ctc_loss", logits), algorithm="miopen")
    scratch = device.empty(plan.scratch_spec)
    with device.create_stream() as stream:
        shared = {"labels": [1], "label_lengths": [1], "stream": stream, "scratch": scratch}
        results = [plan(logits, input_lengths=[steps], **shared) for steps in (3, 1)]
        losses = [result.loss.numpy().item() for result in results]
    assert losses == pytest.approx([1.50408, numpy.log(3)], abs=1e-5)
