"""The suite's test of programs catches wrong passes, and its bounds are narrow."""

import functools

import attrs
import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.conformance.programs.anchors import program_anchors
from dnnbackend.conformance.programs.oracle import Oracle
from dnnbackend.conformance.suite import conform
from dnnbackend.programs import constants, passes
from dnnbackend.programs.listing import Listing
from dnnbackend.reference import ReferenceSupport
from tests.backends import by_formula


def each_step(rewrite):
    @functools.wraps(rewrite)
    def whole(listing, target):
        return listing.with_steps(map(rewrite, listing.steps))

    return whole


@each_step
def forgets_epsilon(step):
    is_norm = step.problem.op.name == "batch_norm_inference"
    return step.with_slots({}, epsilon=0.0) if is_norm else step


@each_step
def commutes_subtraction(step):
    if getattr(step.problem, "operation", None) != "subtract" or {"a", "b"} - step.slots.keys():
        return step
    return step.with_slots({"a": step.slots["b"], "b": step.slots["a"]})


@each_step
def takes_a_view_from_its_start(step):
    inputs = {name: step.slots[name] for name in step.problem.input_names}
    forwards = {name: slot for name, slot in inputs.items() if min(slot.strides, default=0) >= 0}
    return step.with_slots({name: attrs.evolve(slot, offset=0) for name, slot in forwards.items()})


def drops_writes_to_arguments(listing, target):
    def is_needed(step):
        return any(slot.source not in listing.arguments for slot in step.writes)

    return listing.with_steps(filter(is_needed, listing.steps))


def puts_overwrites_last(listing, target):
    def overwrites(step):
        return step.problem.in_place and step.writes[0].source not in listing.results

    return listing.with_steps(sorted(listing.steps, key=overwrites))


def folds_in_bfloat16(listing, target):
    writer = listing.writer()
    for step in listing.steps:
        if (w := step.slots.get("w")) and w.source in listing.fixed:
            narrow = writer.copy(w, writer.temporary(dnn.TensorSpec(w.shape, "bfloat16")))
            step = step.with_slots({"w": writer.copy(narrow, writer.temporary(w.spec.like()))})
        writer.steps.append(step)
    return listing.with_steps(writer.steps, writer)


def failure(dtype="float32", **options):
    return conform(ReferenceSupport(), "compile", dtype, **{"shrink": False, **options}).failure


@pytest.mark.parametrize(
    ("wrong", "dtype"),
    [
        (forgets_epsilon, "bfloat16"),
        (commutes_subtraction, "float16"),
        (takes_a_view_from_its_start, "float16"),
        (drops_writes_to_arguments, "float16"),
        (puts_overwrites_last, "float16"),
        (folds_in_bfloat16, "float32"),
    ],
)
def test_the_quick_profile_catches_a_wrong_pass(monkeypatch, wrong, dtype):
    monkeypatch.setattr(passes, "PASSES", (wrong, *passes.PASSES))
    assert "elements are wrong" in failure(dtype).message


def test_it_catches_a_fusion_past_a_write(monkeypatch):
    monkeypatch.setattr(Listing, "is_unchanged", lambda *_: True)
    assert "elements are wrong" in failure().message


def test_it_catches_constants_that_are_not_copied(monkeypatch):
    monkeypatch.setattr(constants, "freeze", lambda listing, *_: listing)
    assert "elements are wrong" in failure().message


@pytest.mark.slow
def test_a_failure_shrinks_and_its_reproducer_fails_alike(monkeypatch):
    monkeypatch.setattr(passes, "PASSES", (drops_writes_to_arguments,))
    found = failure(shrink=True)
    assert found.reproducer.count(" = support.") <= 2
    with pytest.raises(AssertionError) as caught:
        exec(found.reproducer, {})
    assert found.message.startswith(str(caught.value))


def test_a_function_with_an_unsupported_call_is_no_pass():
    class Nothing(dnn.DnnSupport):
        name = "nothing"

    result = conform(Nothing(), "compile", "float32", cases=3)
    assert (result.passed, result.failure) == (0, None)
    assert result.unsupported


def test_a_backend_that_supports_little_still_gets_real_functions():
    class Pointwise(dnn.DnnSupport):
        name = "pointwise"

        def activation_runners(self, problem):
            return [dnn.Runner("formula", by_formula(problem))]

        elementwise_runners = transform_runners = activation_runners

    result = conform(Pointwise(), "compile", "float32", cases=6)
    assert result.failure is None
    assert result.passed >= 4 <= result.unsupported


def test_a_program_must_run_if_its_eager_calls_do(monkeypatch):
    def refuses(listing, target):
        raise dnn.UnsupportedError("no runner")

    monkeypatch.setattr(passes, "PASSES", (refuses,))
    assert "only the program is refused" in failure().message


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_bounds_are_a_few_roundings_of_each_layer(dtype):
    for case in program_anchors(np.dtype(dtype)):
        oracle = Oracle(case, case.arrays())
        *_, widest = oracle.bounds(frozenset())
        for name, values in oracle.expected.items():
            share = np.linalg.norm(widest[name]) / np.linalg.norm(values)
            assert share < {"float16": 0.03, "float32": 2e-4}[dtype]
