"""The side-by-side benchmark's rows give PyTorch's answers. Nothing here is timed."""

from xml.etree import ElementTree

import attrs
import pytest

torch = pytest.importorskip("torch")

from benchmarks.side_by_side import convolutions, report  # noqa: E402
from benchmarks.side_by_side.__main__ import main, run  # noqa: E402
from benchmarks.side_by_side.arena import Arena  # noqa: E402
from benchmarks.side_by_side.measure import Result  # noqa: E402
from benchmarks.side_by_side.rows import Outcome, cpu_rows, gpu_rows  # noqa: E402
from benchmarks.torch_resnet50 import TorchResNet50  # noqa: E402
from tests.cli.faulty import LastElementWrong  # noqa: E402

# In miniature the batches are all alike. torch.compile would take minutes.
ROWS = [row for row in gpu_rows() if "32" not in row.title and "compile" not in row.peer]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.title} ({row.peer})")
def test_a_gpu_row_gives_the_peers_answer(support, row):
    """PyTorch is on the GPU where it has one, and otherwise on the CPU."""
    peer_device = "cuda" if torch.cuda.is_available() and not support.device.is_host else "cpu"
    dtype = "float32" if support.device.is_host else "float16"
    if "ResNet" in row.title and support.device.is_simulated:
        pytest.skip("a whole network takes minutes in the simulator")
    outcome = run(Arena(support, peer_device, dtype, "channels_last", miniature=True), row, 0)
    assert outcome.failure is None
    assert outcome.results


def test_a_wrong_answer_fails_its_row():
    arena = Arena(LastElementWrong(), "cpu", "float32", "channels_first", miniature=True)
    outcome = run(arena, next(cpu_rows()), 0)
    assert "the answers differ" in outcome.failure
    assert not outcome.is_met
    assert "**failed:**" in report.table([outcome])


def test_the_layers_are_resnets(reference):
    model, met = TorchResNet50(), set()

    def note(conv, inputs):
        sizes = *inputs[0].shape[1:3], conv.out_channels, conv.kernel_size[0], conv.stride[0]
        met.add(convolutions.Convolution(*sizes))

    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(note)
    model(torch.zeros(1, 3, 224, 224))
    assert set(convolutions.layers(Arena(reference, "cpu", "float32", ""))) == met


def test_one_slow_layer_shows_as_a_miss_whatever_the_mean():
    row = attrs.evolve(next(cpu_rows()), title="a <b> & c", target=1.0, floor=0.9)
    outcome = Outcome(row, (Result("fast", 1.0, 8.0, 0), Result("slow", 1.0, 0.5, 0)))
    assert "| 2.00x, lowest 0.50x | 1x, none under 0.9x | **missed** |" in report.table([outcome])
    texts = list(ElementTree.fromstring(report.chart([outcome], "here & now")).itertext())
    assert {"here & now", "a <b> & c (eager)", "2.00x, lowest 0.50x < 0.9x"} <= set(texts)


@pytest.mark.backend("rocm")
def test_a_simulated_device_is_never_timed(support, capsys):
    if not support.device.is_simulated:
        pytest.skip("this device is real")
    with pytest.raises(SystemExit):
        main(["--backend", "rocm"])
    assert "simulated" in capsys.readouterr().err
