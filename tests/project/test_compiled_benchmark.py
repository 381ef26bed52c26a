"""The benchmark of compiled models, in miniature. No time is asserted."""

import json
import math

import pytest

torch = pytest.importorskip("torch")

from benchmarks.compiled.__main__ import CONTENDERS, heats_of, main  # noqa: E402
from benchmarks.compiled.cases import Case  # noqa: E402
from benchmarks.compiled.report import report_on  # noqa: E402
from benchmarks.compiled.worker import Settings, Task, Worker  # noqa: E402

UNET = Case("unet", 2, miniature=True)


@torch.no_grad()
def outcome(monkeypatch, compile):
    monkeypatch.setattr(torch, "compile", lambda model, **_: compile(model))
    monkeypatch.setattr("gc.freeze", lambda: None)
    worker = Worker(Task(UNET, True, ("ours",)), Settings("cpu", math.inf))
    worker.prepare()
    return worker.records["ours"]


def stale(model):
    answers = []

    def call(x):
        answers.append(model(x))
        return answers[0]

    return call


def without_a_bias(model):
    return lambda x: model(x) - model.last.bias[:, None, None]


def test_the_stock_model_passes_the_check(monkeypatch):
    record = outcome(monkeypatch, lambda model: model)
    assert "failure" not in record
    assert 0 < 100 * record["error"] < record["signal"]


@pytest.mark.parametrize("compile", [stale, without_a_bias])
def test_a_wrong_answer_fails(monkeypatch, compile):
    assert "the answers differ" in outcome(monkeypatch, compile)["failure"]


def test_a_row_is_met_only_if_every_case_is_measured_right_and_above_the_floor():
    def report(*ratios, **fields):
        records = [
            {"case": str(at), "contender": name, "is_frozen": True, "gpu": gpu, "first": first}
            for at, ratio in enumerate(ratios)
            for name, gpu, first in (("ours", 1, 1), ("inductor", ratio, 2))
        ]
        records[0] |= fields
        return report_on(records, ["0", "1"], ["ours", "inductor"])

    assert report(2.0, 0.9).is_met
    assert "| 2 of 2 | 2.00x | 0.50x | 1.2x, none under 0.9x | **missed** |" in report(8, 0.5).text
    assert not report(2.0).is_met
    assert not report(2.0, 2.0, failure="wrong").is_met
    memory = {"peak_bytes": 20, "eager_peak_bytes": 10, "folded_bytes": 4}
    assert "| 1.60 times | at most 1.5 times | **missed** |" in report(2, 2, **memory).text


def test_the_longest_heats_come_first_and_each_compiler_starts_cold():
    heats = heats_of([UNET, Case("densenet121", 1)], CONTENDERS)
    assert [heat[0].case.name for heat in heats] == ["densenet121"] * 2 + ["unet"] * 2
    assert {tuple(task.contenders[0] for task in heat) for heat in heats} == {("inductor", "ours")}


@pytest.mark.slow
def test_a_run_outlives_one_cases_failure(tmp_path, capsys):
    options = "--miniature", "--kernels", "--out", str(tmp_path), "--backend", "reference"
    too_large = str(2**40)
    cases = "--models", "unet", "--batches", too_large, "1", "--contenders", "ours", "eager"
    assert main([*options, *cases]) == 1
    records = [json.loads(line) for line in (tmp_path / "compiled.jsonl").read_text().splitlines()]
    failed = {each["case"] for each in records if "failure" in each}
    assert failed == {f"unet, batch {too_large}"}
    assert sum("wall" in each for each in records) == 2
    assert capsys.readouterr().out == (tmp_path / "compiled.md").read_text()
