"""Where the library is looked for, and what `auto` does without it."""

import pytest

import dnnbackend as dnn
from dnnbackend.onednn import OneDnnSupport, loader
from dnnbackend.reference import ReferenceSupport
from dnnbackend.support import catalogue

pytestmark = pytest.mark.backend("onednn")


@pytest.fixture
def no_wheel(monkeypatch):
    monkeypatch.setattr(loader, "_wheel_path", lambda: None)
    monkeypatch.delenv(loader.OVERRIDE, raising=False)


def on_the_cpu():
    return dnn.get_backend("auto", dlpack_type=1).name


def test_auto_prefers_it_to_the_reference(support):
    assert on_the_cpu() == "onednn"


@pytest.mark.filterwarnings("error")
def test_without_the_extra_auto_is_quietly_the_reference(no_wheel):
    assert on_the_cpu() == "reference"
    assert dnn.device_count("onednn") == 0
    with pytest.raises(dnn.BackendUnavailableError, match=r"pip install \"\.\[onednn\]\""):
        dnn.get_backend("onednn")


def test_a_missing_openmp_is_named(monkeypatch):
    def refuse(path):
        raise OSError("libgomp.so.1: cannot open shared object file")

    monkeypatch.setenv(loader.OVERRIDE, "libdnnl.so.3")
    monkeypatch.setattr(loader, "_open", refuse)
    with pytest.raises(dnn.BackendUnavailableError, match="package libgomp1"):
        dnn.get_backend("onednn")


def test_a_plug_in_of_the_same_name_keeps_it(monkeypatch):
    class Theirs(ReferenceSupport):
        name = "onednn"

    class Unnamed(OneDnnSupport):
        pass

    monkeypatch.setattr(catalogue, "registered", {})
    with pytest.raises(dnn.InvalidArgumentError, match="is taken"):
        dnn.register_backend(Unnamed)
    dnn.register_backend(Theirs)
    assert type(dnn.get_backend("onednn")) is Theirs


def test_the_variable_names_another_copy(support, no_wheel, monkeypatch):
    monkeypatch.setenv(loader.OVERRIDE, support.library.dll._name)
    assert on_the_cpu() == "onednn"


@pytest.mark.parametrize(
    ("path", "cause"), [("/nowhere/libdnnl.so.3", "No such file"), ("libm.so.6", "is not oneDNN")]
)
def test_a_wrong_variable_is_reported_and_no_other_copy_is_tried(monkeypatch, path, cause):
    monkeypatch.setenv(loader.OVERRIDE, path)
    with pytest.warns(RuntimeWarning, match=f"{loader.OVERRIDE}: .*{cause}"):
        assert on_the_cpu() == "reference"
