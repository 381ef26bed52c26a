"""Settings from files, variables and arguments, and the choice of a backend."""

import os
import re
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend.config.sources import _with_quotes
from dnnbackend.reference import ReferenceSupport


def test_later_sources_win(file, monkeypatch):
    file.write_text("device = 1\nscratch_limit = 1\npooling_cache_entries = 1")
    monkeypatch.setenv("DNNBACKEND_DEVICE", "2")
    monkeypatch.setenv("DNNBACKEND_SCRATCH_LIMIT", "2")
    assert dnn.Config.load(device=3) == dnn.Config(
        device=3, scratch_limit=2, pooling_cache_entries=1
    )
    assert dnn.Config().device == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it(file, encoding, newline):
    text = '# réglages\nBackend = ["ROCm", "Reference"]\n'
    text += 'algorithm-mode = "Find"\nDETERMINISTIC = "on"\n'
    file.write_text(text, encoding, newline=newline)
    want = dnn.Config(backend=("rocm", "reference"), algorithm_mode="find", deterministic=True)
    assert dnn.Config.load() == want


def test_a_file_with_values_written_as_for_variables(file):
    file.write_text(
        "backend = reference  # no GPU\ndeterministic = True\nscratch_limit = 512 MiB\n"
    )
    assert dnn.Config.load() == dnn.Config(
        backend="reference", deterministic=True, scratch_limit=2**29
    )


def test_a_named_file_and_its_relative_folder(tmp_path, monkeypatch):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/site.toml").write_text("tuning_dir = Tuned#3  # beside this file")
    monkeypatch.setenv("DNNBACKEND_CONFIG", "etc/site.toml")
    assert dnn.Config.load().tuning_dir == tmp_path / "etc/Tuned#3"


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        *[("deterministic", text, True) for text in ("1", "true", "ON", " Yes\r", '"True"')],
        *[("pooling_cache", text, False) for text in ("0", "FALSE", "off", "no")],
        ("pooling_cache", "", True),
        ("scratch_limit", "512MiB", 2**29),
        ("scratch_limit", "512 MB", 512 * 10**6),
        ("scratch_limit", "1.5gib", 3 * 2**29),
        ("scratch_limit", "1e9", 10**9),
        ("scratch_limit", "None", None),
        ("find_time_limit", "2.5", 2.5),
        ("find_time_limit", "500 ms", 0.5),
        ("backend", "CUDA, reference", ("cuda", "reference")),
        ("backend", "my.module:MySupport", "my.module:MySupport"),
        ("denied_algorithms", "fft*, eng4?", ("fft*", "eng4?")),
        *[
            ("denied_algorithms", text, ("a", "b*"))
            for text in ('["a", "b*"]', "('a','b*')", '"a","b*"', "a b*", "a;b*")
        ],
        ("denied_algorithms", "None", ()),
        ("tuning_dir", "$HOME/t#3", Path.home() / "t#3"),
        ("tuning_dir", "~/Tuned", Path.home() / "Tuned"),
        ("device", "Local-Rank", "local_rank"),
        *[
            ("shipped_tuning", text, (Path("/a b.json"), Path.home()))
            for text in ("/a b.json:~", "/a b.json, $HOME", '["/a b.json", "~"]')
        ],
    ],
)
def test_a_value_as_people_type_it(monkeypatch, field, text, value):
    monkeypatch.setenv(f"DNNBACKEND_{field.upper()}", text)
    assert getattr(dnn.Config.load(), field) == value


@pytest.mark.parametrize("source", ["file", "variable", "argument"])
@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("determinstic", "true", "did you mean 'deterministic'"),
        ("algorithm_mode", "imediate", "did you mean 'immediate'"),
        ("allow_tf32", "ture", "did you mean 'true'"),
        ("scratch_limit", "512 MBi", "did you mean 'MB'"),
        ("scratch_limit", "-1", "a size such as"),
        ("tuning_dir", "off", "not a switch"),
        ("tuning_dir", "$NOT_SET/t", "NOT_SET is not set"),
        ("device", "gpu", "a whole number"),
        ("find_time_limit", "nan", "give seconds"),
        ("backend", "rocn", "did you mean 'rocm'"),
    ],
)
def test_an_error_names_the_source_the_key_and_the_nearest_choice(
    file, monkeypatch, source, key, value, advice
):
    variable = f"DNNBACKEND_{key.upper()}"
    if source == "file":
        file.write_text(f'{key} = "{value}"')
    elif source == "variable":
        monkeypatch.setenv(variable, value)
    with pytest.raises(dnn.ConfigError) as caught:
        dnn.get_backend(config=dnn.Config.load(**{key: value}) if source == "argument" else None)
    named = {"file": str(file), "variable": variable, "argument": "the arguments"}
    assert all(part in str(caught.value) for part in (named[source], key, advice))


def test_shipped_paths_are_relative_to_the_file(file, tmp_path):
    file.write_text('shipped_tuning = ["a,b.json", "/opt/tuning"]')
    assert dnn.Config.load().shipped_tuning == (tmp_path / "a,b.json", Path("/opt/tuning"))
    file.write_text("shipped_tuning = tuned.json")
    assert dnn.Config.load().shipped_tuning == (tmp_path / "tuned.json",)


@pytest.mark.parametrize("name", ["VERSION", "HOME", "ROOT", "SERVICE", "RELEASE", "BIN_DIR"])
def test_a_stray_variable_is_only_warned_of(monkeypatch, name):
    monkeypatch.setenv(f"DNNBACKEND_{name}", "0.1.0")
    with pytest.warns(RuntimeWarning, match=f"DNNBACKEND_{name} is not a setting"):
        assert dnn.Config.load() == dnn.Config()


@pytest.mark.parametrize(
    ("name", "meant"),
    [("CONFG", "config"), ("ALGORITHM", "algorithm_mode"), ("DEVICES", "device")],
)
def test_a_misspelt_variable_is_an_error(monkeypatch, name, meant):
    monkeypatch.setenv(f"DNNBACKEND_{name}", "1")
    with pytest.raises(dnn.ConfigError, match=f"DNNBACKEND_{name}.*did you mean '{meant}'"):
        dnn.Config.load()


@pytest.mark.parametrize("text", [b"device = [", b"\xff\x00\xfe", b"device = 1\nDevice = 2", None])
def test_a_file_that_cannot_be_read(file, monkeypatch, text):
    monkeypatch.setenv("DNNBACKEND_CONFIG", str(file))
    if text is not None:
        file.write_bytes(text)
    with pytest.raises(dnn.ConfigError, match=str(file)):
        dnn.Config.load()


def test_with_config_shares_the_device(reference):
    other = reference.with_config(deterministic="on")
    assert (other.device, other.config.deterministic, reference.config.deterministic) == (
        reference.device,
        True,
        False,
    )
    with pytest.raises(dnn.ConfigError, match="cannot change backend or device"):
        reference.with_config(device=1)


def test_every_field_is_documented():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    assert [name for name in attrs.fields_dict(dnn.Config) if f"`{name}`" not in page] == []


class Missing(dnn.DnnSupport):
    name = "missing"
    priority = 99

    @classmethod
    def open_device(cls, ordinal):
        raise dnn.BackendUnavailableError("no libmissing.so; install it")


def test_the_first_usable_backend_of_a_list_serves():
    dnn.register_backend(Missing)
    with pytest.warns(RuntimeWarning, match="using the reference backend, as missing is unusable"):
        assert isinstance(dnn.get_backend(["missing", "reference"]), ReferenceSupport)
    with pytest.raises(
        dnn.BackendUnavailableError, match=r"missing: no libmissing\.so; install it"
    ):
        dnn.get_backend("missing")
    with pytest.raises(dnn.ConfigError, match="did you mean 'cuda'"):
        dnn.get_backend(["reference", "cudo"])


def test_auto_warns_of_a_gpu_that_it_cannot_use(monkeypatch):
    monkeypatch.setattr(dnn.register_backend(Missing), "hardware_present", lambda: True)
    with pytest.warns(RuntimeWarning, match="auto passes over the missing backend"):
        assert dnn.get_backend().name != "missing"


def test_a_plug_in_is_found_through_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plug_in.py").write_text(
        "import dnnbackend\nclass Mine(dnnbackend.DnnSupport): name = 'mine'"
    )
    (metadata := tmp_path / "plug_in-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plug_in\nVersion: 1.0")
    (metadata / "entry_points.txt").write_text(
        "[dnnbackend.backends]\nmine = plug_in:Mine\nbroken = absent:Class"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert {"mine", "broken", "reference"} <= set(dnn.list_backends())
    monkeypatch.setenv("DNNBACKEND_BACKEND", "Mine")
    assert dnn.get_backend().name == dnn.get_backend("plug_in:Mine").name == "mine"
    with pytest.raises(dnn.BackendUnavailableError, match="cannot import absent:Class"):
        dnn.get_backend("broken")
    with pytest.warns(RuntimeWarning, match="skipping the broken backend"):
        assert dnn.get_backend("auto").name != "mine"


def test_importing_loads_no_backend_or_framework():
    code = "import sys, dnnbackend; print(*sys.modules)"
    environment = {**os.environ, "PYTHONPATH": str(Path(dnn.__file__).parents[1])}
    loaded = subprocess.check_output(
        [sys.executable, "-c", code], text=True, env=environment
    ).split()
    assert "dnnbackend.support" in loaded
    assert not {"hip", "cuda", "torch", "hypothesis", "dnnbackend.gpu"}.intersection(loaded)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("backend = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("backend = " + "{a = " * 5000, "nested too deeply"),
        ("backend = [" + "9" * 5000 + "]", "digits"),
        ("backend = [0x" + "f" * 5000 + "]", "an integer of 20,000 bits"),
        ("backend = a" + " " * 150_000 + "'", "line 1"),
        ("a." * 100_000 + "a = 1", "more than 100 dots"),
        ("find_time_limit = " + "9" * 150_000 + "x", "give seconds"),
        ("tuning_dir = " + "$HOME" * 100_000, "at most 16,384 characters"),
        ("".join(f"[b{n}{'.a' * 99}]\n" for n in range(20_000)), "more than 100 dots"),
        ("tuning_dir = " + "${" * 999 + "a" * 5_000_000, "at most 16,384 characters"),
    ],
    ids=range(10),
)
def test_an_odd_file_gets_a_short_error_of_ours(file, text, cause):
    file.write_text(text)
    with pytest.raises(dnn.ConfigError, match=cause) as caught:
        dnn.Config.load()
    assert len(str(caught.value)) < 1000


def test_an_endless_file_is_refused(monkeypatch):
    monkeypatch.setenv("DNNBACKEND_CONFIG", "/dev/zero")
    with pytest.raises(dnn.ConfigError, match="larger than 64 MiB"):
        dnn.Config.load()


def test_long_files_and_values_within_the_limits_load(file):
    names = [f"a.{number}[" for number in range(5000)]
    dots = "." * 500
    file.write_text(
        f"# {dots}\n" * 4000
        + f"denied_algorithms = {names}  # {dots}\n"
        + f'tuning_dir = """\n/{dots}\\\n{dots}"""\n'
        + f"scratch_limit = {'0' * 5000}7 KiB"
    )
    config = dnn.Config.load()
    assert config.denied_algorithms == tuple(names)
    assert (config.tuning_dir, config.scratch_limit) == (Path(f"/{dots}{dots}"), 7 << 10)


@settings(max_examples=1000)
@given(st.text("a1 \t#'\"[{", max_size=8))
def test_a_value_needs_quotes_exactly_where_it_always_did(value):
    value = value.lstrip()
    bare = re.fullmatch(r"([^\s'\"\[{#][^']*?)(\s+#.*|\s*)", value)  # the rule, in a slow form
    assert _with_quotes(f"a = {value}") == (f"a = '{bare[1]}'" if bare else f"a = {value}")
