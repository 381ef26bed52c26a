"""Tuning stores and pickles that the release wrote."""

import hashlib
import json
import pickle

import pytest

import dnnbackend as dnn
from dnnbackend.reference import ReferenceSupport
from tests.compatibility import DATA
from tests.compatibility.calls import HOOKS, problems
from tests.frameworks import NO_TORCH

WINNERS = json.loads((DATA / "winners.json").read_text())


def _with_a_newcomer(name):
    def hook(self, problem):
        yield dnn.Runner("newcomer", lambda call: None, handles=set(dnn.Feature))
        yield from getattr(ReferenceSupport, name)(self, problem)

    return hook


# It keeps the name "reference", as a later version of that backend would.
Extended = type("Extended", (ReferenceSupport,), {name: _with_a_newcomer(name) for name in HOOKS})


@pytest.fixture
def export(reference):
    """The release's export, as if it had been made with the NumPy that is installed here."""
    document = json.loads((DATA / "tuning.json").read_text())
    for record in document["records"]:
        record["key"]["library"] = reference.version
    return document


def import_export(export, folder):
    (path := folder / "export.json").write_text(json.dumps(export))
    assert dnn.TuningStore(folder).import_from(path) == len(WINNERS)


def lay_out_folder(export, folder):
    """Names each record's file as the release did."""
    for record in export["records"]:
        digest = hashlib.sha256(json.dumps(record["key"], sort_keys=True).encode()).hexdigest()
        (folder / f"{digest[:32]}.json").write_text(json.dumps(record))


def chosen(support):
    return {label: support.plan(problem).algorithm for label, problem in problems(support).items()}


@pytest.mark.parametrize("install", [import_export, lay_out_folder])
@pytest.mark.parametrize("backend", [ReferenceSupport, Extended])
def test_a_tuning_store_keeps_its_winners(backend, install, export, tmp_path):
    install(export, tmp_path)
    assert chosen(backend(dnn.Config(tuning_dir=tmp_path))) == WINNERS


def test_without_the_store_other_runners_win(tmp_path):
    """Otherwise the test above would pass with a store that is ignored."""
    config = dnn.Config(tuning_dir=tmp_path)
    assert not chosen(ReferenceSupport(config)).items() & WINNERS.items()
    assert set(chosen(Extended(config)).values()) == {"newcomer"}


def test_pickled_problems_load_and_plan(reference):
    loaded = pickle.loads((DATA / "problems.pickle").read_bytes())
    assert loaded == problems(reference)
    planned = {label: reference.plan(problem).algorithm for label, problem in loaded.items()}
    assert planned == chosen(reference.with_config())


def test_a_pickled_converted_model_gives_pytorchs_answer():
    torch = pytest.importorskip("torch", reason=NO_TORCH)
    saved = torch.load(DATA / "model.pt", weights_only=False)
    ours = [type(each).__module__.startswith("dnnbackend.") for each in saved["model"]]
    assert ours == [not isinstance(each, torch.nn.Flatten) for each in saved["model"]]
    y, _ = saved["model"](saved["x"])
    torch.testing.assert_close(y, saved["y"])
