"""What cuDNN's CTC gets wrong, and that its runner gets those cases right."""

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check
from dnnbackend.cuda import ctc
from dnnbackend.planning.runner import Call

pytestmark = pytest.mark.backend("cuda")

UNWRITTEN = 7


def targets(labels, steps):
    flat = [symbol for label in labels for symbol in label]
    return {"labels": flat, "label_lengths": list(map(len, labels)), "input_lengths": steps}


def problem_for(support, shape, **options):
    values = targets([[]] * shape[1], [0] * shape[1]).values()
    return support.problem("ctc_loss", dnn.TensorSpec(shape, "float32"), *values, **options)


def by_cudnn_alone(support, handle, label, steps, room):
    """The loss and gradient of one sample with uniform logits."""
    device, problem = support.device, problem_for(support, (room, 1, 3))
    library = ctc.CudnnCtc(handle, problem)
    operands = {
        name: device.to_device(numpy.full(spec.shape, UNWRITTEN, spec.dtype))
        for name, spec in problem.operands.items()
    }
    scratch = device.empty((library.scratch_bytes,), "uint8")
    call = Call(**operands, stream=device.default_stream, scratch=scratch)
    library(call, problem.launch_values(targets([label], [steps]))["targets"])
    return call.loss.numpy()[0], call.gradient.numpy()[:, 0]


def test_cudnn_leaves_the_gradient_unwritten_past_the_input(support, handle):
    loss, gradient = by_cudnn_alone(support, handle, [1], steps=3, room=5)
    assert loss == pytest.approx(1.50408, abs=1e-5)
    assert (gradient[3:] == UNWRITTEN).all()


@pytest.mark.parametrize("label", [[], [1, 1]], ids=["empty", "infeasible"])
def test_cudnn_gives_the_loss_zero(support, handle, label):
    assert by_cudnn_alone(support, handle, label, steps=2, room=2)[0] == 0


def test_cudnn_refuses_longer_labels(support, handle, monkeypatch):
    monkeypatch.setattr(ctc, "LONGEST_LABEL", ctc.LONGEST_LABEL + 1)
    with pytest.raises(dnn.DnnError, match="NOT_SUPPORTED"):
        by_cudnn_alone(support, handle, [1, 2] * 128, steps=300, room=300)


def test_our_kernels_finish_the_samples_that_cudnn_cannot(support):
    longest = ([1, 2] * ctc.LONGEST_LABEL)[: ctc.LONGEST_LABEL]
    labels = [[1], [], [1, 1], longest, [*longest, 2], [], [2, 1]]
    values = targets(labels, [3, 2, 2, 300, 300, 0, 300])
    assert "cudnn" in check(support, Case(problem_for(support, (300, 7, 3)), values))


def test_another_blank_is_left_to_our_kernel(support):
    case = Case(problem_for(support, (5, 1, 3), blank=2), targets([[0, 1]], [5]))
    assert list(check(support, case)) == ["kernel"]


def test_a_probability_underflows_in_cudnn_but_not_by_default(support):
    logits = support.device.to_device(numpy.tile(numpy.float32([0, -200, 0]), (3, 1, 1)))
    arguments = logits, [1], [1], [3]
    assert support.ctc_loss(*arguments).loss.numpy() == pytest.approx(200.98083)
    assert support.ctc_loss(*arguments, algorithm="cudnn").loss.numpy() == numpy.inf
    with pytest.raises(dnn.UnsupportedError, match="underflow"):
        support.with_config(allow_deviations=False).ctc_loss(*arguments, algorithm="cudnn")
