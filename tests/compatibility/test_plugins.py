"""Backends and conformance reproducers that were written for the release."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose

import dnnbackend as dnn
from dnnbackend.conformance.check import check
from dnnbackend.conformance.strategies import Scope, cases
from tests.compatibility import DATA
from tests.compatibility.calls import HOOKS, problems
from tests.compatibility.data.dnnbackend_fft import FftSupport

NAMES = json.loads((DATA / "names.json").read_text())["modules"]["dnnbackend"]
REPRODUCERS = (DATA / "reproducers.txt").read_text().strip().split("\n\n")


def released_values(enum):
    return {pair.partition("=")[2] for pair in NAMES[enum]["values"].split()}


def test_the_example_plugin_plans_and_runs(reference):
    support = dnn.get_backend(f"{FftSupport.__module__}:FftSupport", config=dnn.Config())
    rng, conv = np.random.default_rng(0), dnn.ConvolutionDescriptor(padding=1, stride=2)
    x, w = rng.normal(size=(2, 3, 7, 6)), rng.normal(size=(4, 3, 3, 3))
    plan = support.plan(support.problem("convolve", x, w, conv))
    assert (support.name, plan.algorithm) == ("fft", "fft")
    for y in plan(x, w), support.convolve(x, w, conv):
        assert_allclose(y.numpy(), reference.convolve(x, w, conv).numpy(), atol=1e-12)
    dilated = support.problem("convolve", x, w, dnn.ConvolutionDescriptor(dilation=2))
    assert "fft" not in [runner.name for runner in support.runners(dilated)]


def test_the_example_plugin_conforms():
    support, passed = FftSupport(), set()

    @settings(max_examples=8)
    @given(cases("convolve", Scope(without=frozenset({"dilation", "groups", "flip"}))))
    def conforms(case):
        passed.update(check(support, case))

    conforms()
    assert "fft" in passed


@pytest.mark.parametrize("source", REPRODUCERS, ids=lambda source: source.split()[1])
def test_a_printed_reproducer_runs(source):
    setup, _, last_line = source.rpartition("\n")
    exec(setup, names := {})
    assert "direct" in eval(last_line, names)  # `check` gives the runners that were right


def claims_everything(hooks):
    """A backend whose runners claim all of `dnn.Feature`, and the problems that they are given."""
    handed = []

    def hook(self, problem):
        def prepare():
            handed.append(problem)
            return lambda call: None

        yield dnn.Runner("everything", prepare=prepare, handles=set(dnn.Feature))

    return type("Everything", (dnn.DnnSupport,), dict.fromkeys(hooks, hook))(), handed


def plan_every_runner(support, problem):
    """Planning a lowering hands its steps to the backend too."""
    for runner in support.runners(problem):
        support.plan(problem, algorithm=runner.name)


def assert_nothing_new(handed):
    features, modes = released_values("Feature"), released_values("ActivationMode")
    for problem in handed:
        assert problem.features <= features, problem
        if activation := getattr(problem, "activation", None):
            assert activation.mode in modes, problem


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "hooks", [HOOKS, ["matmul_runners", "elementwise_runners"]], ids=["all", "few"]
)
def test_claiming_every_feature_brings_no_new_one_through_a_lowering(hooks, dtype):
    support, handed = claims_everything(hooks)
    for problem in problems(support, dtype).values():
        plan_every_runner(support, problem)
    assert handed
    assert_nothing_new(handed)


@pytest.mark.parametrize("operation", dnn.DnnSupport.OPERATIONS)
def test_claiming_every_feature_brings_no_new_option_or_operation(operation):
    support, handed = claims_everything(HOOKS)

    @settings(max_examples=5)
    @given(cases(operation, Scope(favoured=frozenset(dnn.Feature))))
    def plan(case):
        plan_every_runner(support, case.problem)

    plan()
    assert_nothing_new(handed)


def test_claiming_every_feature_brings_no_new_activation():
    support, handed = claims_everything(HOOKS)
    x, w = dnn.TensorSpec((1, 2, 4, 4), "float32"), dnn.TensorSpec((2, 2, 1, 1), "float32")
    conv = dnn.ConvolutionDescriptor()
    for mode in dnn.ActivationMode:
        plan_every_runner(support, support.problem("activate", x, mode))
        plan_every_runner(support, support.problem("activate_backward", x, x, x, mode))
        plan_every_runner(support, support.problem("fused_convolve", x, w, conv, activation=mode))
    assert len(handed) >= len(released_values("ActivationMode"))
    assert_nothing_new(handed)


def test_a_runners_handles_are_still_members_of_the_enum():
    assert [each.name for each in dnn.Runner("mine", print, handles={"padding"}).handles] == [
        "PADDING"
    ]
