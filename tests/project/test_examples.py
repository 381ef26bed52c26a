"""The examples give the same answers on every backend, and the same as PyTorch."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnbackend as dnn

for module in "PIL", "rich", "safetensors", "skimage", "sklearn":
    pytest.importorskip(module, reason='the examples need: pip install ".[examples]"')

from examples import resnet50, train_ocr  # noqa: E402

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def weights():
    try:
        return resnet50.load_model()[0]
    except Exception as error:  # the client's errors have no common base
        pytest.skip(f"cannot download {resnet50.MODEL}: {type(error).__name__}")


def test_resnet50_sees_an_egyptian_cat(support, weights):
    lines = run("resnet50.py", "--backend", support.name).stdout.splitlines()
    assert lines[:2] == [" 0.48  Egyptian cat", " 0.29  tabby, tabby cat"]
    assert lines[6].startswith(f"backend: {support.name} ")


@pytest.mark.parametrize("fold", [False, True])
def test_resnet50_logits_are_pytorchs(support, weights, fold):
    torch = pytest.importorskip("torch", reason="PyTorch is an optional oracle")
    from benchmarks.torch_resnet50 import TorchResNet50

    photo, net = resnet50.load_photo(), resnet50.ResNet50(support, weights, fold=fold)
    want = TorchResNet50(weights)(torch.from_numpy(photo)).detach().numpy()
    assert_allclose(net(net.put(photo)).numpy()[..., 0, 0], want, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "arguments", [["missing.png"], [__file__], ["--weights", "missing"], ["--backend", "gpu"]]
)
def test_resnet50_explains_a_bad_argument(arguments):
    result = run("resnet50.py", *arguments)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert arguments[-1] in result.stderr


STEPS = 10


def first_losses(train):
    strings = train_ocr.Strings(seed=0)
    rates = (train_ocr.learning_rate(step, 600) for step in range(STEPS))
    return [train(strings.draw(train_ocr.BATCH), rate) for rate in rates]


@functools.cache
def reference_losses():
    return first_losses(train_ocr.Reader(dnn.get_backend("reference"), seed=0).train)


@pytest.mark.backend("rocm", "cuda")
def test_ocr_trains_as_on_the_reference(support):
    losses = first_losses(train_ocr.Reader(support, seed=0).train)
    assert_allclose(losses, reference_losses(), rtol=0, atol=1e-3)


def test_ocr_trains_as_in_pytorch():
    torch = pytest.importorskip("torch", reason="PyTorch is an optional oracle")
    F, packing = torch.nn.functional, torch.nn.utils.rnn
    p = {n: torch.tensor(v, requires_grad=True) for n, v in train_ocr.initial_parameters(0).items()}
    lstm = torch.nn.LSTM(train_ocr.LSTM.input_size, train_ocr.HIDDEN, bidirectional=True)
    torch.nn.utils.vector_to_parameters(p.pop("lstm").detach(), lstm.parameters())
    optimiser = torch.optim.SGD([*p.values(), *lstm.parameters()], 0, train_ocr.MOMENTUM)

    def train(batch, rate):
        x = F.conv2d(torch.from_numpy(batch.images), p["filters"], padding="same")
        x = F.max_pool2d(F.batch_norm(x, None, None, p["scale"], p["offset"], True).relu(), 2)
        x = x.permute(3, 0, 1, 2).flatten(2)
        states = lstm(packing.pack_padded_sequence(x, batch.columns, enforce_sorted=False))[0]
        logits = packing.pad_packed_sequence(states)[0] @ p["weights"] + p["bias"]
        labels, lengths = torch.tensor(np.concatenate(batch.labels)), list(map(len, batch.labels))
        loss = F.ctc_loss(
            logits.log_softmax(2), labels, batch.columns, lengths, reduction="none"
        ).mean()
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()

    losses = first_losses(train)
    assert losses[-1] < losses[0] / 2
    assert_allclose(reference_losses(), losses, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_ocr_learns_to_read():
    [verdict] = [
        line
        for line in run("train_ocr.py", "--backend", "reference").stdout.splitlines()
        if "held-out" in line
    ]
    assert float(verdict.partition("%")[0]) >= 95
