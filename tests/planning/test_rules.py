"""What rules do to plans, and to the steps of lowerings."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnbackend as dnn
from dnnbackend.config.rules import Rule
from dnnbackend.reference import ReferenceSupport
from tests.backends import Narrow, by_formula, scripted
from tests.helpers import get, put, randn, spec

pytestmark = pytest.mark.filterwarnings("error")

CONV = dnn.ConvolutionDescriptor(padding=1)
X, W = spec(1, 2, 5, 5), spec(3, 2, 3, 3)


def activation(support, size=2):
    return support.plan(support.problem("activate", spec(size), "abs"))


def fused(support):
    return support.plan(support.problem("fused_convolve", X, W, CONV, activation="relu"))


def with_rules(backend, *rules, **settings):
    return backend(dnn.Config(rules=rules, **settings))


class Tf32(ReferenceSupport):
    """Its hook reads the setting itself, as a vendor's does."""

    def convolution_runners(self, problem):
        if self.config.allow_tf32:
            yield dnn.Runner("rough", by_formula(problem), handles={"padding"}, traits={"tf32"})
        yield from super().convolution_runners(problem)


class Fusing(ReferenceSupport):
    def fused_convolution_runners(self, problem):
        yield dnn.Runner("fusion", by_formula(problem), handles=problem.features)


class TestPreference:
    def test_the_first_matching_rule_applies_and_is_named(self):
        rules = [{"shape": "3"}, {"shape": "[23]", "algorithm": "ST*"}, {"algorithm": "fast"}]
        support = scripted(rules=rules)
        assert [activation(support, n).algorithm for n in (2, 3, 4)] == ["steady", "slow", "fast"]
        assert "rule 2 prefers it\n  rule 2 applies: shape=[23] -> algorithm=ST*" in (
            activation(support).explain()
        )
        assert_array_equal(get(support.activate(-np.ones(2, np.float32), "abs")), 1)
        assert support.launched == ["steady"]
        assert support.runners(activation(support).problem)[0].name == "steady"

    def test_a_call_that_names_an_algorithm_gets_it(self):
        support = scripted(rules=[{"algorithm": "steady"}])
        assert support.plan(activation(support).problem, algorithm="fast").algorithm == "fast"

    def test_patterns_are_tried_in_turn(self):
        script = ("a", 1, {}), ("b", None, {}), ("c", 1, {})
        support = scripted(*script, rules=[{"algorithm": ["absent", "b", "c"]}])
        assert activation(support).algorithm == "c"

    @pytest.mark.parametrize(
        ("rule", "cause"),
        [
            ({"algorithm": "fsat"}, "no such algorithm is on offer; did you mean 'fast'"),
            ({"algorithm": "fast", "scratch_limit": 2000}, "fast is ruled out: needs 5,000 bytes"),
        ],
    )
    def test_one_that_cannot_be_met_gives_one_warning_and_the_usual_choice(self, rule, cause):
        support = scripted(rules=[rule])
        with pytest.warns(RuntimeWarning, match=f"rule 1 .* is not met.*{cause}") as caught:
            plans = [activation(support, size) for size in (2, 2, 3)]
        assert ([plan.algorithm for plan in plans], len(caught)) == (["slow"] * 3, 1)
        assert cause in plans[2].explain()

    def test_it_beats_a_record_and_spares_timing(self, tmp_path, scripted_time):
        settings = {"tuning_dir": tmp_path, "algorithm_mode": "find"}
        assert activation(scripted(**settings)).algorithm == "fast"
        support = scripted(**settings, rules=[{"algorithm": "slow"}])
        assert [activation(support, size).algorithm for size in (2, 3)] == ["slow", "slow"]
        assert support.launched == support.searched == []

    def test_times_decide_among_several_that_match(self, tmp_path, scripted_time):
        support = scripted(tuning_dir=tmp_path, algorithm_mode="find", rules=[{"algorithm": "s*"}])
        assert activation(support).algorithm == "steady"

    def test_a_leaner_runner_still_serves_a_small_buffer(self):
        support = scripted(rules=[{"algorithm": "fast"}])
        with pytest.warns(RuntimeWarning, match="slow, which may be much slower"):
            support.activate(np.ones(2), "abs", scratch=support.device.empty((1000,), "uint8"))
        assert support.launched == ["slow"]

    def test_a_fusion_is_taken_apart_for_an_algorithm_of_its_step(self):
        assert fused(Fusing()).algorithm == "fusion"
        plan = fused(with_rules(Fusing, {"operation": "*convolve*", "algorithm": "im2col"}))
        assert (plan.algorithm, plan.steps[0].algorithm) == ("unfused", "im2col")

    def test_a_lowering_meets_the_rule_for_its_steps_too(self):
        rule = {"operation": "convolve", "algorithm": "other_layout"}
        support = with_rules(ReferenceSupport, rule)
        assert support.plan(support.problem("convolve", X, W, CONV)).algorithm == "other_layout"


class TestSettings:
    def test_a_rule_adds_to_the_general_denials(self):
        rules = [{"shape": "2", "denied_algorithms": "fast"}]
        support = scripted(denied_algorithms="slow", rules=rules)
        assert [activation(support, size).algorithm for size in (2, 3)] == ["steady", "fast"]

    @pytest.mark.parametrize(
        ("general", "limit", "chosen"),
        [(None, 0, ["steady", "slow"]), (0, None, ["slow", "steady"])],
    )
    def test_a_rule_replaces_the_scratch_limit(self, general, limit, chosen):
        support = scripted(scratch_limit=general, rules=[{"shape": "2", "scratch_limit": limit}])
        assert [activation(support, size).algorithm for size in (2, 3)] == chosen

    @pytest.mark.parametrize(
        ("general", "mode", "chosen"),
        [("immediate", "find", ["fast", "slow"]), ("find", "immediate", ["slow", "fast"])],
    )
    def test_a_rule_sets_the_mode(self, tmp_path, scripted_time, general, mode, chosen):
        rules = [{"shape": "2", "algorithm_mode": mode}]
        support = scripted(algorithm_mode=general, tuning_dir=tmp_path, rules=rules)
        assert [activation(support, size).algorithm for size in (2, 3)] == chosen
        assert len(support.tuning_store.records()) == 1

    def test_a_record_is_kept_under_the_rules_settings(self, tmp_path, scripted_time):
        rules = [{"denied_algorithms": "fast"}]
        activation(scripted(algorithm_mode="find", tuning_dir=tmp_path, rules=rules))
        assert activation(scripted(tuning_dir=tmp_path)).algorithm == "slow"
        alike = scripted(tuning_dir=tmp_path, denied_algorithms="fast")
        assert activation(alike).algorithm == "steady"

    def test_hooks_see_the_rules_settings_until_the_backend_is_closed(self):
        support = with_rules(Tf32, {"shape": "1x*", "allow_tf32": True})
        one, two = (support.problem("convolve", spec(n, 2, 5, 5), W, CONV) for n in (1, 2))
        assert (support.plan(one).traits, support.plan(two).traits) == ({"tf32"}, set())
        assert not support.config.allow_tf32
        support.close()
        with pytest.raises(dnn.InvalidArgumentError, match="closed"):
            support.plan(one)

    def test_a_plug_ins_own_with_config_is_used_and_its_close_runs_once(self):
        calls = []

        class Noting(ReferenceSupport):
            def with_config(self, **changes):
                calls.append(changes["allow_tf32"])
                return super().with_config(**changes)

            def close(self):
                calls.append("close")
                super().close()

        with with_rules(Noting, {"allow_tf32": True}) as support:
            activation(support)
        assert calls == [True, "close"]

    @pytest.mark.backend("rocm")
    def test_closing_frees_the_handle_of_a_rules_copy(self, support):
        config = dnn.Config(rules=[{"scratch_limit": "1GiB"}])
        with dnn.get_backend("rocm", config=config) as opened:
            handle = weakref.ref(opened.handle)
            opened.runners(opened.problem("convolve", X, W, CONV))
        assert handle() is None


class TestSteps:
    def test_a_rule_reaches_a_step(self):
        plan = fused(with_rules(Tf32, {"operation": "convolve", "allow_tf32": True}))
        assert (plan.steps[0].algorithm, plan.traits) == ("rough", {"tf32"})
        assert "rule 1 applies" in plan.steps[0].explain()

    def test_a_slow_step_that_is_preferred_does_not_demote_its_lowering(self):
        plan = fused(with_rules(ReferenceSupport, {"operation": "convolve", "algorithm": "direct"}))
        assert (plan.algorithm, plan.steps[0].algorithm) == ("unfused", "direct")

    def test_a_step_inherits_its_lowerings_settings(self):
        rules = {"operation": "fused_convolve", "denied_algorithms": "gemm*"}, {"allow_tf32": False}
        step = fused(with_rules(ReferenceSupport, *rules)).steps[0]
        assert "gemm" in fused(ReferenceSupport()).steps[0].algorithm
        assert "gemm" not in step.algorithm

    @pytest.mark.parametrize("strict", ["fused_convolve", "convolve"])
    def test_of_two_rules_the_stricter_holds(self, strict):
        rules = {"operation": strict, "allow_tf32": False}, {"allow_tf32": True}
        assert fused(with_rules(Tf32, *rules)).traits == set()

    def test_a_step_stays_within_its_lowerings_scratch(self):
        rule = {"operation": "convolve", "scratch_limit": "1GiB"}
        assert fused(with_rules(ReferenceSupport, rule)).scratch_bytes > 0
        assert fused(with_rules(ReferenceSupport, rule, scratch_limit=0)).scratch_bytes == 0

    def test_a_step_alone_is_tuned(self, tmp_path):
        rule = {"operation": "convolve", "algorithm_mode": "find"}
        fused(support := with_rules(ReferenceSupport, rule, tuning_dir=tmp_path))
        tuned = {record.key["operation"] for record in support.tuning_store.records()}
        assert "convolve" in tuned
        assert "fused_convolve" not in tuned

    def test_an_unmet_rule_of_a_step_is_warned_of(self):
        with pytest.warns(RuntimeWarning, match=r"rule 1 .* is not met.*first for activate"):
            fused(with_rules(ReferenceSupport, {"operation": "activate", "algorithm": "absent"}))


class TestRunOn:
    @pytest.fixture
    def hosted(self, support):
        """Gives the backend with these rules. A subclass stands in for the reference itself."""
        base = Fusing() if support.device.is_host else support
        return lambda *rules: base.with_config(rules=rules)

    def test_a_call_goes_to_the_host_without_a_warning(self, hosted, reference):
        support = hosted({"operation": "ctc_loss", "run_on": "reference"})
        logits, labels = randn(6, 2, 4).astype(np.float32), ([1, 2, 3], [2, 1], [6, 5])
        got = support.ctc_loss(put(support, logits), *labels)
        for ours, theirs in zip(got, reference.ctc_loss(logits, *labels), strict=True):
            assert_array_equal(get(ours), get(theirs))
        plan = support.plan(support.problem("ctc_loss", spec(6, 2, 4)))
        assert [each.name for each in support.runners(plan.problem)] == ["host_fallback"]
        assert "rule 1 sends it to reference" in plan.explain()
        assert support.plan(plan.problem, algorithm="host_fallback").algorithm == "host_fallback"

    def test_the_other_effects_hold_on_the_host(self, hosted):
        for effect in {"algorithm": "direct"}, {"denied_algorithms": "numpy"}:
            support = hosted({"operation": "activate", "run_on": "reference"} | effect)
            assert activation(support).steps[0].algorithm == "direct"

    @pytest.mark.parametrize("operation", ["rnn_*", "rnn_forward"])
    def test_a_backward_pass_follows_its_forward_pass(self, hosted, reference, operation):
        support = hosted({"operation": operation, "run_on": "reference"})
        assert_allclose(self.lstm_gradient(support), self.lstm_gradient(reference), atol=1e-5)

    def test_a_backward_pass_cannot_leave_its_reserve(self, reference):
        support = with_rules(Fusing, {"operation": "rnn_backward", "run_on": "reference"})
        with pytest.warns(RuntimeWarning, match="it must run where its forward pass did"):
            assert_array_equal(self.lstm_gradient(support), self.lstm_gradient(reference))

    def lstm_gradient(self, support):
        rnn = dnn.RnnDescriptor("lstm", 4, 3)
        x, params = put(support, randn(3, 2, 4)), put(support, randn(rnn.parameter_count))
        forward = support.rnn_forward(x, params, rnn, training=True)
        return get(support.rnn_backward(x, params, rnn, forward, forward.y).dx)

    def test_a_step_goes_to_the_host(self, reference):
        support = with_rules(Narrow, {"operation": "activate", "run_on": "reference"})
        assert [step.algorithm for step in fused(support).steps][-1] == "host_fallback"
        x, w = (randn(*each.shape).astype(np.float32) for each in (X, W))
        assert_allclose(get(fused(support)(x, w)), get(fused(reference)(x, w)), atol=1e-5)

    @pytest.mark.backend("rocm", "cuda")
    def test_a_step_that_the_host_lacks_stays(self, support):
        support = support.with_config(rules=[{"shape": "1x3x5x5", "run_on": "reference"}])
        problem = support.problem("fused_convolve", X, W, CONV, bias=spec(3), activation="gelu")
        with pytest.warns(RuntimeWarning, match="reference cannot run this step"):
            assert not support.plan(problem, algorithm="unfused").compiled.uses_host

    def test_a_named_lowering_keeps_its_steps_on_the_device(self, hosted):
        support = hosted({"run_on": "reference"})
        plan = support.plan(support.problem("convolve", X, W, CONV), algorithm="im2col")
        assert not plan.compiled.uses_host

    def test_the_general_limits_are_for_the_device(self):
        support = with_rules(Fusing, {"run_on": "reference"}, denied_algorithms="numpy")
        assert activation(support).steps[0].algorithm == "numpy"

    def test_the_host_backend_itself_makes_no_copies(self, reference):
        plan = activation(reference.with_config(rules=[{"run_on": "reference"}]))
        assert plan.algorithm == "numpy"

    def test_a_host_that_cannot_run_it_is_named(self, reference):
        support = reference.with_config(rules=[{"run_on": "tests.backends:Narrow"}])
        with pytest.raises(dnn.UnsupportedError, match="the narrow backend cannot run activate"):
            activation(support)


def test_a_planned_call_reads_no_rule(support, monkeypatch):
    support = support.with_config(rules=[{"operation": "lrn"}, {"scratch_limit": "1GiB"}])
    x, plan = put(support, [-1.0, 2.0]), activation(support)

    def calls():
        support.activate(x, "abs")
        support.activate(x, "abs", out=x)
        plan(x, x)
        return get(support.plan(plan.problem)(x))

    calls()
    monkeypatch.delattr(Rule, "matches")
    assert_array_equal(calls(), [1, 2])


@pytest.mark.backend("rocm", "cuda")
@pytest.mark.parametrize(("operation", "hits"), [("pool", 0), ("pool*", 1)])
def test_the_pooling_cache_does_not_slip_past_a_rule(support, operation, hits):
    support = support.with_config(rules=[{"operation": operation, "algorithm": "kernel"}])
    x, pooling = put(support, randn(1, 2, 4, 4)), dnn.PoolingDescriptor("max", 2)
    for _ in range(2):
        y = support.pool(x, pooling)
        support.pool_backward(x, y, y, pooling)
    assert support.pooling_cache.stats.hits == hits
