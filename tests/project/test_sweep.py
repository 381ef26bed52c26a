"""The sweep and the benchmark of models, in miniature. No time is asserted."""

import json
import os
import sys
from types import SimpleNamespace

import attrs
import pytest

torch = pytest.importorskip("torch")

from benchmarks import models  # noqa: E402
from benchmarks.side_by_side.convolutions import Convolution  # noqa: E402
from benchmarks.sweep import report  # noqa: E402
from benchmarks.sweep.__main__ import main  # noqa: E402
from benchmarks.sweep.entries import entries, for_the_cpu  # noqa: E402
from benchmarks.sweep.modern_networks import modern_entries  # noqa: E402
from benchmarks.sweep.networks import NETWORKS  # noqa: E402
from benchmarks.sweep.worker import Settings, Worker  # noqa: E402
from dnnbackend.reference import ReferenceSupport  # noqa: E402
from tests.cli.faulty import LastElementWrong  # noqa: E402

ENTRIES = entries(NETWORKS) + modern_entries()


def outcome(support, entry, **settings):
    worker = Worker(support, Settings(miniature=True, **settings))
    worker.prepare(entry)
    return worker.time_next()


def first(text):
    return next(entry for entry in ENTRIES if text in entry.label)


def test_there_are_enough_distinct_problems():
    distinct = {attrs.evolve(entry, network="") for entry in ENTRIES}
    assert len({entry.label for entry in ENTRIES}) == len(distinct) == len(ENTRIES) >= 400
    assert {entry.layer.target(entry.direction) for entry in ENTRIES} == {None, *report.TARGETS}


def test_the_cpu_gets_each_layer_in_float32_and_is_judged_by_layout():
    listed = for_the_cpu(ENTRIES)
    assert {entry.dtype for entry in listed} == {"float32"}
    assert {type(entry.layer).__name__ for entry in ENTRIES} - {
        type(entry.layer).__name__ for entry in listed
    } == {"Int8"}

    def is_met(layout, *ratios):
        entry = next(each for each in listed if each.layout == layout)
        fields = {"ours": 1.0, "algorithm": "some"}
        return report.cpu_sweep([entry.record(peer=r, ratio=r, **fields) for r in ratios]).is_met

    assert is_met("channels_first", 0.92)
    assert not is_met("channels_last", 0.92)
    assert not is_met("channels_last", 8.0, 0.4)


def test_every_family_and_direction_gives_the_peers_answer(reference):
    called = set()

    class Noting(ReferenceSupport):
        def run_operation(self, operation, *arguments):
            called.add(operation.name)
            return super().run_operation(operation, *arguments)

    support = Noting()
    # The last of each kind is in float32, if it has that type.
    for entry in {(each.layer.family, each.direction): each for each in ENTRIES}.values():
        record = outcome(support, entry)
        assert (record["failure"], record.get("peer_error")) == (None, None), entry.label
        assert json.loads(json.dumps(record))["problem"]
    stems = "convolve", "fused", "batch_norm", "pool", "lrn", "rnn", "ctc", "activate"
    stems += (
        "softmax",
        "cross",
        "reduce",
        "resize",
        "adaptive",
        "linear",
        "layer",
        "group",
        "attention",
    )
    wanted = {name for name in reference.OPERATIONS if name.startswith(stems)}
    left_out = {name for name in wanted if name.startswith(("convolve_quant", "convolve_transp"))}
    assert called == wanted - left_out | {"matmul"}


def test_every_modern_layer_gives_the_peers_answer(reference):
    for entry in modern_entries():
        if entry.dtype == "float16" and entry.batch > 1 and entry.layout != "channels_first":
            record = outcome(reference, entry)
            assert (record["failure"], record.get("peer_error")) == (None, None), entry.label


def test_a_seed_draws_other_sizes_for_the_same_rows():
    usual, drawn = modern_entries(), modern_entries(seed=1)
    assert drawn == modern_entries(seed=1) != modern_entries(seed=2)
    assert [each.layer.family for each in drawn] == [each.layer.family for each in usual]
    assert len(set(usual) & set(drawn)) < len(usual) / 10


@pytest.mark.parametrize("text", ["dense convolution, forward, float32", "int8"])
def test_a_wrong_answer_fails_the_run(text):
    record = outcome(LastElementWrong(), first(text))
    assert "the answers differ" in record["failure"]
    assert not report.sweep([record | {"ratio": 9.0}]).is_met


class _WrongInFloat16(Convolution):
    def peer(self, x, w, bias=None):
        return super().peer(x, w, bias) * (2 if x.dtype == torch.float16 else 1)

    def fitted(self, arena):
        return self


def test_a_wider_run_shows_that_the_peer_is_the_wrong_one(reference):
    entry = attrs.evolve(first("forward, float16"), layer=_WrongInFloat16(2, 4, 2, 3))
    record = outcome(reference, entry)
    assert record["failure"] is None
    assert record["error"] < 1e-3 < 0.9 < record["peer_error"]


def test_a_slow_problem_or_a_missed_target_shows_whatever_the_rest():
    def records(text, *ratios):
        fields = {"ours": 1.0, "algorithm": "some"}
        return [first(text).record(peer=each, ratio=each, **fields) for each in ratios]

    assert report.sweep(records("dense", 8.0, 0.8)).is_met
    text, is_met = report.sweep(records("dense", 8.0, 0.5))
    assert not is_met
    assert "| 2 | 2.00x | 2.00x |  | 0.50x | 1 | 1.0x, 0.8x | **missed** |" in text
    assert text.index("| 0.50x | some") < text.index("| 8.00x | some")
    assert not report.sweep(records("groups of 1 at 112x112 + bias + silu", 1.9)).is_met
    assert report.sweep(records("int8", 0.85)).is_met
    assert not report.sweep(records("layer norm, backward", 1.2)).is_met
    assert not report.sweep(records("group norm + SiLU, forward", 8.0, 0.85)).is_met
    assert not report.sweep(records("attention, forward", 0.75)).is_met
    assert report.sweep(records("attention, backward", 0.75)).is_met


class EndsAtLrnBackward(ReferenceSupport):
    def lrn_runners(self, problem):
        if problem.kind == "backward":
            os._exit(3)
        return self.default_runners(problem)


def test_a_crash_is_one_problems_failure(tmp_path, capsys):
    backend, chosen = f"{__name__}:EndsAtLrnBackward", "LRN.*channels-first, batch 1:.* 96 "
    options = "--miniature", "--algorithms", "2", "--out", str(tmp_path)
    assert main(["--backend", backend, "-k", chosen, *options]) == 1
    lines = (tmp_path / "sweep.jsonl").read_text().splitlines()
    records = {record["direction"]: record for record in map(json.loads, lines)}
    assert len(lines) == 2
    assert "status 3" in records["backward"]["failure"]
    assert records["forward"]["failure"] is None
    assert records["forward"]["algorithms"][0]["ours"] == records["forward"]["ours"] > 0
    assert capsys.readouterr().out == (tmp_path / "sweep.md").read_text()


@pytest.mark.parametrize("entry", models.entries()[:2], ids=lambda entry: entry.direction)
def test_a_converted_model_gives_the_stock_answer(reference, monkeypatch, entry):
    def create_model(name, num_classes):
        layers = torch.nn.Conv2d(3, 4, 8, 8), torch.nn.BatchNorm2d(4), torch.nn.Flatten()
        return torch.nn.Sequential(*layers, torch.nn.Linear(256, num_classes))

    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(create_model=create_model))
    record = outcome(reference, entry)
    assert record["failure"] is None
    assert "| resnet50 |" in models.report_on([record]).text


@pytest.mark.parametrize("direction", models.EAGER_TARGETS)
def test_an_eager_model_is_held_to_its_own_target(reference, direction):
    label = f"eager, {direction}, float16 channels-last, batch 1: stock unet"
    record = outcome(reference, next(each for each in models.entries() if each.label == label))
    assert record["failure"] is None
    target = models.EAGER_TARGETS[direction]
    assert models.report_on([record | {"ratio": target}]).is_met
    assert not models.report_on([record | {"ratio": target - 0.01}]).is_met


@pytest.mark.backend("rocm")
def test_a_simulated_device_is_never_timed(support, capsys):
    if not support.device.is_simulated:
        pytest.skip("this device is real")
    with pytest.raises(SystemExit):
        main(["--backend", "rocm"])
    assert "simulated" in capsys.readouterr().err
