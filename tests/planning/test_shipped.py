"""Which of several tuning records serves a problem, and what is said of those that do not."""

import json
import shutil

import pytest

import dnnbackend as dnn
from tests.backends import CLOCK, Scripted, scripted
from tests.helpers import spec

pytestmark = [pytest.mark.usefixtures("scripted_time"), pytest.mark.filterwarnings("error")]

# Untuned, "first" is chosen. Every setting allows "first" and "best", but not "picky".
PLAIN = ("first", 0.02, {"deterministic": True}), ("best", 0.002, {"deterministic": True})
PICKY = "picky", 0.001, {"scratch_bytes": 5000, "traits": {"tf32", "non_finite"}}
# Each as a looser value and a stricter one.
SETTINGS = [
    ("deterministic", False, True),
    ("allow_tf32", True, False),
    ("allow_deviations", True, False),
    ("denied_algorithms", (), ("picky",)),
    ("denied_algorithms", ("other",), ("Other", "p*")),
    ("scratch_limit", None, 100),
    ("scratch_limit", 8000, 100),
]


def plan(support):
    return support.plan(support.problem("activate", spec(2), "abs"))


def tune(folder, *script, **settings):
    support = scripted(*script, algorithm_mode="find", tuning_dir=folder, **settings)
    plan(support)
    return support.tuning_store


def won_by(name):
    return [(each, 0.001 if each == name else 0.01, {}) for each in ("first", "a", "b", "c")]


@pytest.fixture
def export(tmp_path):
    tune(tmp_path / "made").export_to(path := tmp_path / "tuned.json")
    return path


@pytest.mark.parametrize("mode", ["immediate", "find"])
@pytest.mark.parametrize("form", ["export", "store", "folder of exports"])
def test_shipped_winners_are_taken_without_timing_or_writing(export, tmp_path, mode, form):
    (tmp_path / "exports").mkdir()
    shutil.copy(export, tmp_path / "exports")
    path = {"export": export, "store": tmp_path / "made"}.get(form, tmp_path / "exports")
    before = set(tmp_path.rglob("*"))
    support = scripted(algorithm_mode=mode, shipped_tuning=path, tuning_dir=tmp_path / "own")
    assert plan(support).algorithm == "fast"
    assert f"the fastest in {path}" in plan(support).explain()
    assert support.launched == support.searched == support.tuning_store.records() == []
    assert set(tmp_path.rglob("*")) == before


def test_the_store_comes_first_and_then_each_shipped_path(tmp_path):
    a, b, c = (tune(tmp_path / name, *won_by(name)).folder for name in "abc")
    support = scripted(*won_by(None), tuning_dir=a, shipped_tuning=[b, c])
    assert plan(support).algorithm == "a"
    support = support.with_config(tuning_dir=tmp_path / "empty")
    assert plan(support).algorithm == "b"
    assert plan(support.with_config(shipped_tuning=[c, b])).algorithm == "c"


def test_an_exact_match_comes_first_wherever_it_is(tmp_path):
    looser = tune(tmp_path / "a", *won_by("a")).folder
    exact = tune(tmp_path / "b", *won_by("b"), scratch_limit=100).folder
    support = scripted(*won_by(None), tuning_dir=looser, shipped_tuning=exact, scratch_limit=100)
    assert plan(support).algorithm == "b"


def test_the_nearest_looser_record_is_taken(tmp_path):
    tune(tmp_path, *won_by("b"), scratch_limit=100)
    tune(tmp_path, *won_by("a"), allow_tf32=True)
    strict = {"scratch_limit": 100, "denied_algorithms": "c"}
    assert plan(scripted(*won_by(None), tuning_dir=tmp_path, **strict)).algorithm == "b"


@pytest.mark.parametrize("is_shipped", [False, True])
@pytest.mark.parametrize(("name", "loose", "strict"), SETTINGS)
class TestLooserSettings:
    @pytest.fixture
    def opened(self, tmp_path, is_shipped):
        """Tunes under some settings, and opens a backend with that record under others."""

        def open_backend(script, made_under, used_under):
            made_under, used_under = ({"allow_tf32": True} | s for s in (made_under, used_under))
            store = tune(tmp_path / "made", *script, **made_under)
            store.export_to(export := tmp_path / "tuned.json")
            shipped = {"tuning_dir": tmp_path / "own", "shipped_tuning": export}
            places = shipped if is_shipped else {"tuning_dir": store.folder}
            return scripted(*script, **places, **used_under)

        return open_backend

    @pytest.mark.parametrize("mode", ["immediate", "find"])
    def test_a_record_serves_stricter_settings(self, opened, name, loose, strict, mode):
        support = opened(PLAIN, {name: loose}, {name: strict, "algorithm_mode": mode})
        assert (plan(support).algorithm, support.launched) == ("best", [])
        assert "under looser settings" in plan(support).explain()

    def test_not_if_they_rule_out_its_winner(self, opened, name, loose, strict):
        chosen = plan(opened((*PLAIN, PICKY), {name: loose}, {name: strict}))
        assert chosen.algorithm == "first"
        assert "its winner is ruled out here: picky" in chosen.explain()

    def test_never_the_reverse(self, opened, name, loose, strict):
        chosen = plan(opened(PLAIN, {name: strict}, {name: loose}))
        assert chosen.algorithm == "first"
        assert f"it was made under stricter settings: {name} was" in chosen.explain()


@pytest.mark.parametrize(
    ("settings", "chosen"),
    [
        ({"deterministic": True}, "fusion"),
        ({"denied_algorithms": "atomic"}, "fusion"),
        ({"denied_algorithms": "steady"}, "unfused"),
    ],
)
@pytest.mark.parametrize("step_has_a_record", [False, True])
def test_a_lowering_is_allowed_only_with_the_steps_that_made_it_win(
    tmp_path, settings, chosen, step_has_a_record
):
    def taking(name, seconds, **properties):
        def launch(call):
            CLOCK.now += seconds

        return dnn.Runner(name, launch, handles=set(dnn.Feature), **properties)

    class Backend(dnn.DnnSupport):
        def fused_convolution_runners(self, problem):
            yield taking("fusion", 0.005, deterministic=True)

        def convolution_runners(self, problem):
            yield taking("atomic", 0.001)
            yield taking("steady", 0.05, deterministic=True)

        def activation_runners(self, problem):
            yield taking("only", 0.0001, deterministic=True)

    def algorithm(**settings):
        support = Backend(dnn.Config(tuning_dir=tmp_path, **settings))
        x, conv = spec(1, 1, 3, 3), dnn.ConvolutionDescriptor()
        return support.plan(
            support.problem("fused_convolve", x, x, conv, activation="relu")
        ).algorithm

    assert algorithm(algorithm_mode="find") == "unfused"
    for path in tmp_path.iterdir():
        if not step_has_a_record and "fused_convolve" not in path.read_text():
            path.unlink()
    assert algorithm(**settings) == chosen


def test_a_looser_record_that_could_not_be_written_serves_too(tmp_path):
    (tmp_path / "file").touch()
    support = scripted(tuning_dir=tmp_path / "file/store", algorithm_mode="find")
    with pytest.warns(dnn.TuningStoreWarning):
        plan(support)
    stricter = support.with_config(algorithm_mode="immediate", scratch_limit="8GiB")
    assert plan(stricter).algorithm == "fast"


def test_a_record_that_another_process_adds_later_is_found(tmp_path):
    support = scripted(tuning_dir=tmp_path / "store", scratch_limit="8GiB")
    assert plan(support).algorithm == "slow"
    tune(tmp_path / "store")
    assert plan(support.with_config()).algorithm == "fast"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"library": "scripted 0.9"}, "its library is 'scripted 0.9', not 'scripted'"),
        ({"device": "Acme NPU"}, "its device is 'Acme NPU', not 'CPU'"),
        ({"backend": "rocm"}, "its backend is 'rocm', not 'scripted'"),
        ({"settings": {"newer": 1}}, "this release does not know its settings"),
        ({"settings": {"scratch_limit": []}}, "this release does not know its settings"),
        ({"settings": None}, "this release does not know its settings"),
    ],
)
@pytest.mark.parametrize("limit", [None, "8GiB"])
def test_explain_says_why_a_record_does_not_apply(export, tmp_path, change, reason, limit):
    document = json.loads(export.read_text())
    document["records"][0]["key"] |= change
    export.write_text(json.dumps(document))
    chosen = plan(scripted(tuning_dir=tmp_path / "own", shipped_tuning=export, scratch_limit=limit))
    assert chosen.algorithm == "slow"
    assert f"unused tuning record in {export}: {reason}" in chosen.explain()


@pytest.mark.parametrize(
    ("script", "settings", "reason"),
    [
        (PLAIN, {}, "none of the algorithms that it timed is on offer"),
        ((*Scripted.SCRIPT, *PLAIN), {"algorithm_mode": "find"}, "it predates the candidate best"),
        ((), {"algorithm_mode": "find", "exhaustive_search": True}, "search was not exhaustive"),
    ],
)
def test_explain_says_why_a_record_is_not_enough(export, tmp_path, script, settings, reason):
    support = scripted(*script, tuning_dir=tmp_path / "own", shipped_tuning=export, **settings)
    assert reason in plan(support).explain()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent.json", "No such file"),
        ("empty", "no records"),
        ("cut.json", "Expecting"),
        ("none.json", "no records"),
    ],
)
def test_a_shipped_path_that_is_no_use_gives_one_warning(export, tmp_path, name, cause):
    (tmp_path / "empty").mkdir()
    dnn.TuningStore(tmp_path / "empty").export_to(tmp_path / "none.json")
    (tmp_path / "cut.json").write_text('{"format": ')
    with pytest.warns(dnn.TuningStoreWarning, match=f"{name} of shipped_tuning: .*{cause}") as got:
        support = scripted(tuning_dir=tmp_path / "own", shipped_tuning=[tmp_path / name, export])
    assert (plan(support.with_config(log_commands=False)).algorithm, len(got)) == ("fast", 1)
