"""How an algorithm is chosen, in immediate mode and in find mode."""

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

import dnnbackend as dnn
from dnnbackend.conformance.anchors import typical
from dnnbackend.conformance.check import check
from tests.backends import CLOCK, Scripted
from tests.backends import scripted as any_scripted
from tests.helpers import CASES, Ledger, get, put, randn, spec, unit_norm

X = np.array([-1.0, 2.0])
MODES = ["immediate", "find"]

pytestmark = pytest.mark.usefixtures("scripted_time")


@pytest.fixture
def scripted(tmp_path):
    return lambda *script, **settings: any_scripted(*script, tuning_dir=tmp_path, **settings)


def problem(support):
    return support.problem("activate", X, "relu")


def chosen(support, **options):
    assert_array_equal(get(support.activate(X, "relu", **options)), [0, 2])
    return support.launched[-1]


def test_immediate_mode_compiles_and_runs_only_the_first(scripted, tmp_path):
    support = scripted()
    assert [runner.name for runner in support.runners(problem(support))] == [
        "slow",
        "fast",
        "steady",
    ]
    assert chosen(support) == chosen(support) == "slow"
    assert (support.prepared, support.launched, support.searched) == (["slow"], ["slow"] * 2, [])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", MODES)
def test_a_runner_that_does_not_compile_makes_way(scripted, mode):
    support = scripted(("broken", None, {}), ("works", 1, {}), algorithm_mode=mode)
    assert chosen(support) == "works"


@pytest.mark.parametrize("exhaustive", [False, True])
def test_find_mode_searches_and_times_once(scripted, exhaustive):
    support = scripted(algorithm_mode="find", exhaustive_search=exhaustive)
    assert chosen(support) == "fast"
    timed = len(support.launched)
    assert chosen(support) == "fast"
    assert (support.searched, len(support.launched)) == ([exhaustive], timed + 1)
    lines = support.plan(problem(support)).explain().splitlines()
    assert lines[1:3] == [
        "  runs fast (5,000 bytes of scratch, 1,000.0 us): the fastest found",
        "  passed over slow: takes 20,000.0 us",
    ]


def test_find_gives_results_fastest_first_and_later_calls_take_the_winner(scripted):
    support = scripted()
    assert chosen(support) == "slow"
    algorithms, times, scratch = zip(*support.find(problem(support)), strict=True)
    assert (algorithms, scratch) == (("fast", "steady", "slow"), (5000, 0, 1000))
    assert_allclose(times, [0.001, 0.008, 0.02])
    assert chosen(support) == "fast"
    assert [runner.name for runner in support.runners(problem(support))] == list(algorithms)


def test_a_hopeless_candidate_is_dropped_early(scripted):
    support = scripted(("good", 0.01, {}), ("poor", 0.1, {}), ("awful", 5, {}))
    assert len(support.find(problem(support))) == 3
    assert [support.launched.count(name) for name in ("good", "poor", "awful")] == [6, 2, 1]


@pytest.mark.parametrize(("limit", "timed"), [(0, ["slow"]), ("125ms", ["fast", "slow"])])
def test_the_time_limit_ends_the_search(scripted, limit, timed):
    support = scripted(find_time_limit=limit)
    assert [result.algorithm for result in support.find(problem(support))] == timed
    assert sorted(support.prepared) == timed


def test_a_search_cut_short_is_resumed_and_replaces_nothing_better(scripted):
    hurried = scripted(algorithm_mode="find", find_time_limit=0)
    assert chosen(hurried) == "slow"
    assert "passed over fast: was not timed" in hurried.plan(problem(hurried)).explain()
    assert chosen(scripted(algorithm_mode="find", find_time_limit=None)) == "fast"
    assert len(hurried.find(problem(hurried))) == 1
    later = scripted(algorithm_mode="find")
    assert (chosen(later), later.searched) == ("fast", [])


def test_two_builds_share_a_record(scripted):
    builds = [[("slow", 0.2, {}), (name, 0.1, {})] for name in "abab"]
    supports = [scripted(*script, algorithm_mode="find") for script in builds]
    assert [(chosen(each), len(each.searched)) for each in supports] == [
        ("a", 1),
        ("b", 1),
        ("a", 0),
        ("b", 0),
    ]


@pytest.mark.parametrize("fails", [False, True])
def test_the_librarys_search_may_be_slow_or_fail(scripted, monkeypatch, fails):
    def search(*arguments):
        CLOCK.now += 1000
        if fails:
            raise dnn.LibraryError("vendorFind", 7)

    monkeypatch.setattr(Scripted, "search", search)
    assert chosen(scripted(algorithm_mode="find")) == "fast"


@pytest.mark.parametrize("operation", dnn.DnnSupport.OPERATIONS)
def test_every_operation_can_be_tuned(reference, tmp_path, operation):
    support = reference.with_config(algorithm_mode="find", tuning_dir=tmp_path)
    case = typical(operation, np.dtype("float32"))
    assert support.plan(case.problem).algorithm in check(support, case)


def test_a_lone_candidate_is_never_timed_or_stored(scripted, tmp_path):
    support = scripted(("only", 1, {}), algorithm_mode="find")
    assert chosen(support) == "only"
    assert (support.launched, support.searched) == (["only"], [])
    assert support.find(problem(support)) == [("only", pytest.approx(1), 0)]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "immediate", "found"),
    [
        ({"denied_algorithms": "SL*"}, "fast", "fast"),
        ({"denied_algorithms": ["fast"]}, "slow", "steady"),
        ({"deterministic": True}, "steady", "steady"),
        ({"scratch_limit": "1 kB"}, "slow", "steady"),
        ({"scratch_limit": 0}, "steady", "steady"),
    ],
)
def test_settings_hold_in_both_modes_and_after_tuning_without_them(
    scripted, settings, immediate, found
):
    assert chosen(scripted(algorithm_mode="find")) == "fast"
    assert chosen(scripted(**settings)) == immediate
    assert chosen(scripted(algorithm_mode="find", **settings)) == found


@pytest.mark.parametrize(
    ("trait", "setting", "on"),
    [("tf32", "allow_tf32", True), ("non_finite", "allow_deviations", True)],
)
def test_a_trait_needs_its_permission(scripted, trait, setting, on):
    script = ("loose", 1, {"traits": {trait}}), ("exact", 1, {})
    assert [chosen(scripted(*script, **{setting: value})) for value in (on, not on)] == [
        "loose",
        "exact",
    ]


@pytest.mark.parametrize("mode", MODES)
def test_pinning(scripted, mode):
    support = scripted(algorithm_mode=mode, denied_algorithms="fast")
    assert chosen(support, algorithm="steady") == "steady"
    assert support.launched == ["steady"]
    with pytest.raises(dnn.UnsupportedError, match="fast: denied_algorithms has 'fast'"):
        chosen(support, algorithm="fast")


@pytest.mark.parametrize(("mode", "best"), [("immediate", "slow"), ("find", "fast")])
def test_best_algorithm_only(scripted, mode, best):
    support = scripted(algorithm_mode=mode, best_algorithm_only=True)
    assert [runner.name for runner in support.runners(problem(support))] == [best]
    assert [result.algorithm for result in support.find(problem(support))] == ["fast"]
    assert chosen(support, algorithm="steady") == "steady"


@pytest.mark.parametrize("mode", MODES)
def test_without_scratch_a_leaner_runner_serves_that_call(scripted, mode):
    support = scripted(algorithm_mode=mode)
    usual, refusing = chosen(support), Ledger(support.device, lambda nbytes, asked: True)
    assert [chosen(support, scratch=refusing), chosen(support)] == ["steady", usual]
    with pytest.raises(dnn.OutOfMemoryError, match="1,000 bytes"):
        chosen(support, scratch=refusing, algorithm="slow")


def test_a_short_buffer_is_served_by_the_best_runner_that_fits_it(scripted):
    needs = {"big": 5000, "medium": 3000, "small": 1000, "none": 0}
    support = scripted(*[(name, 1, {"scratch_bytes": n}) for name, n in needs.items()])
    buffer = support.device.empty((2000,), "uint8")
    with pytest.warns(RuntimeWarning, match="2,000 bytes, and big needs 5,000; small, which"):
        assert chosen(support, scratch=buffer) == "small"
    assert support.prepared == ["big", "small"]
    assert chosen(support) == "big"


@pytest.mark.parametrize("why", ["pinned", "deterministic", "nothing fits"])
def test_a_short_buffer_is_an_error_where_no_other_runner_may_serve(scripted, why):
    script = [
        (name, 1, {"scratch_bytes": nbytes, "deterministic": True})
        for name, nbytes in [("big", 5000), ("small", 1000)]
    ]
    support = scripted(*script, deterministic=why == "deterministic")
    buffer = support.device.empty((999 if why == "nothing fits" else 1000,), "uint8")
    with pytest.raises(dnn.InvalidArgumentError, match="scratch must be of at least 5,000 bytes"):
        chosen(support, scratch=buffer, algorithm="big" if why == "pinned" else None)
    assert support.launched == []


def test_deterministic_never_changes_the_algorithm_for_memory(scripted):
    both = {"deterministic": True}
    support = scripted(("big", 1, {"scratch_bytes": 9, **both}), ("small", 1, both), **both)
    with pytest.raises(dnn.OutOfMemoryError):
        chosen(support, scratch=Ledger(support.device, lambda nbytes, asked: True))


@pytest.mark.parametrize(
    "refused", [lambda n, asked: n > 100, lambda n, asked: asked < 2], ids=["scratch", "buffers"]
)
def test_find_short_of_memory_gives_the_answer_and_stores_nothing(tmp_path, reference, refused):
    ledger = Ledger(reference.device, refused)
    support = Scripted(dnn.Config(algorithm_mode="find", tuning_dir=tmp_path), allocator=ledger)
    assert chosen(support) in ("steady", "slow")
    assert (ledger.lent, list(tmp_path.iterdir())) == ({}, [])


@pytest.mark.usefixtures("real_time")
class TestOnEveryBackend:
    @pytest.fixture
    def real_time(self, scripted_time, monkeypatch):
        monkeypatch.undo()

    def test_find_leaves_the_callers_tensors_alone(self, support, tmp_path):
        support = support.with_config(algorithm_mode="find", tuning_dir=tmp_path)
        norm, x = unit_norm(support, (2,)), put(support, 10, (3, 2, 4, 4))
        support.batch_norm_training(x, norm)
        assert_allclose(get(norm.mean), 1, rtol=1e-6)
        rnn, state = dnn.RnnDescriptor("tanh", 4, 2, 2, dropout=0.5), support.dropout_state(0)
        support.rnn_forward(
            x[0], put(support, randn(rnn.parameter_count)), rnn, training=True, dropout_state=state
        )
        assert state.calls == 1

    def test_find_times_every_runner(self, support, tmp_path):
        support = support.with_config(tuning_dir=tmp_path, find_time_limit=None)
        problem = support.problem(
            "convolve", spec(2, 8, 9, 9), spec(8, 8, 3, 3), dnn.ConvolutionDescriptor(1)
        )
        results = support.find(problem)
        assert len(results) > 1
        assert 0 < results[0].time == min(result.time for result in results)
        plan = support.plan(problem)
        assert (plan.algorithm, plan.scratch_bytes) == (
            results[0].algorithm,
            results[0].scratch_bytes,
        )
        assert plan.profile(samples=1).time > 0

    @pytest.mark.parametrize("operation", CASES)
    def test_deterministic_repeats_every_bit(self, support, operation):
        support = support.with_config(deterministic=True)

        @settings(max_examples=max(settings().max_examples // 10, 2))
        @given(CASES[operation])
        def repeats(case):
            assert all(runner.deterministic for runner in support.runners(case.problem))
            check(support, case)  # which runs each deterministic runner twice

        repeats()

    @pytest.mark.backend("cuda")
    @pytest.mark.parametrize("dtype", ["float32", "float16"])
    def test_deterministic_holds_at_sizes_that_fill_a_gpu(self, support, dtype):
        support = support.with_config(deterministic=True)
        conv, pooling = dnn.ConvolutionDescriptor(1), dnn.PoolingDescriptor("max", 3, 1, 1)
        x, w = (
            put(support, randn(*s) / 4, dtype=dtype, layout="channels_last")
            for s in [(32, 64, 28, 28), (64, 64, 3, 3)]
        )
        rnn = dnn.RnnDescriptor("lstm", 128, 128, 2)
        steps, params = (
            put(support, randn(*s) / 16, dtype=dtype)
            for s in [(40, 32, 128), (rnn.parameter_count,)]
        )

        def results():
            norm, forward = (
                unit_norm(support, (64,)),
                support.rnn_forward(steps, params, rnn, training=True),
            )
            tensors = [
                support.convolve(x, w, conv),
                support.convolve_backward_data(x, w, conv, x.shape),
                support.convolve_backward_filter(x, x, conv, w.shape),
                *support.batch_norm_training(x, norm),
                *support.batch_norm_backward(x, x, norm)[:3],
                support.pool_backward(x, support.pool(x, pooling), x, pooling),
                *support.rnn_backward(steps, params, rnn, forward, steps),
                *support.ctc_loss(steps, np.ones((32, 9), int), [9] * 32, [40] * 32),
            ]
            return tuple(tensor.numpy().tobytes() for tensor in tensors)

        assert len({results() for _ in range(5)}) == 1
