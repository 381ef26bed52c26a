"""A plug-in of the release is handed nothing newer, and still gets what lowerings can build.

Problems are judged by their own fields against the release's, never by their features.
"""

import contextlib
import enum
import json
import re

import attrs
import numpy as np
import pytest
from hypothesis import given, settings

import dnnbackend as dnn
from dnnbackend.conformance.anchors import anchors, dtypes_of
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import check
from dnnbackend.conformance.strategies import Scope, cases
from dnnbackend.ops.operation import known_features
from tests.compatibility import DATA
from tests.compatibility.released import Released
from tests.helpers import get, put, spec

RELEASE = json.loads((DATA / "names.json").read_text())
RELEASED = {
    name: old
    for module in RELEASE["modules"].values()
    for name, old in module.items()
    if "same_as" not in old
}
DTYPES = {"float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "uint8"}


def novelties(value):
    """Yields whatever in a value the release could not have stated."""
    name = type(value).__name__
    if isinstance(value, dnn.TensorSpec):
        if str(value.dtype) not in DTYPES:
            yield str(value.dtype)
    elif isinstance(value, enum.Enum):
        if f"{value.name}={value.value}" not in RELEASED.get(name, {}).get("values", "").split():
            yield value.value
    elif isinstance(value, tuple):
        for each in value:
            yield from novelties(each)
    elif attrs.has(type(value)):
        if name not in RELEASED:
            yield name
            return
        old = RELEASED[name].get("fields") or RELEASED[name]["parameters"]
        for field in attrs.fields(type(value)):
            each = getattr(value, field.name)
            if re.search(rf"\b{field.name}(=|,|$)", old):
                yield from novelties(each)
            elif each != field.default:
                yield field.name


def test_the_judge_sees_each_kind_of_novelty(reference):
    x, problem = spec(1, 1, 4), reference.problem
    found = {
        "gelu": problem("activate", x, "gelu"),
        "bool": problem("transform", x, dtype="bool"),
        "int64": problem("concatenate", [spec(2, 2, dtype="int64")]),
        "divide": problem("elementwise", "divide", x, x),
        "ElementwiseNumberProblem": problem("elementwise", "add", x, 1),
        "PaddingProblem": problem("pad", x, 1, mode="reflect"),
        "dilation": problem("pool", x, dnn.PoolingDescriptor("max", 2, dilation=2)),
    }
    assert all(set(novelties(each)) == {name} for name, each in found.items())


@pytest.mark.parametrize("operation", dnn.DnnSupport.OPERATIONS)
def test_no_case_brings_anything_new(operation):
    support, dtypes = Released(), dtypes_of(operation)
    newer = frozenset(known_features()) - set(dnn.Feature)

    def plan(case):
        with contextlib.suppress(dnn.UnsupportedError):
            support.plan(case.problem)  # which prepares the runner of every step

    drawn = cases(operation, Scope(dtypes, frozenset({"thin"}), favoured=newer))
    settings(max_examples=5)(given(drawn)(plan))()
    for dtype in dtypes:
        is_new = str(dtype) not in DTYPES
        if operation in RELEASE["operations"].split() and (dtype == "float32" or is_new):
            for case in anchors(operation, dtype):
                plan(case)
    assert support.asked
    for problem in support.handed:
        assert not list(novelties(problem)), problem
    # The borders have a family of their own, so that not even a hook sees them.
    assert not [each for each in support.asked if "PaddingProblem" in novelties(each)]


@pytest.mark.parametrize(
    "operation", ["elementwise", "elementwise_backward", "pad", "pad_backward", "pool"]
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_lowerings_give_it_the_newer_options(operation, dtype):
    for case in anchors(operation, np.dtype(dtype)):
        assert check(Released(), case), case


@pytest.mark.parametrize("data", [Data.WIDE, Data.NON_FINITE])
@pytest.mark.parametrize("mode", [each for each in dnn.ActivationMode if list(novelties(each))])
def test_lowerings_give_it_the_newer_activations(mode, data):
    support, x = Released(), spec(500)
    backward = support.problem("activate_backward", x, x, x, mode)
    assert check(support, Case(backward, data=data))
    if mode != "log":  # which nothing older can give to full precision
        assert check(support, Case(support.problem("activate", x, mode), data=data))


def test_it_copies_and_fills_the_newer_types():
    support = Released()
    labels = support.device.full((2, 3), 2**53 + 1, "int64")
    assert (support.transform(labels.permute((1, 0))).numpy() == 2**53 + 1).all()
    mask = support.pad(support.device.zeros((1, 1, 2), "bool"), 1, value=True)
    assert get(support.transform(mask, dtype="float32")).ravel().tolist() == [1, 0, 0, 1]


def test_a_hook_may_look_up_what_it_never_knew():
    class Tabled(Released):
        def elementwise_runners(self, problem):
            {"add": 0, "multiply": 1}[problem.operation]
            return super().elementwise_runners(problem)

    support = Tabled()
    x = put(support, [3, 4])
    assert get(support.elementwise("subtract", x, 1)).tolist() == [2, 3]
    with pytest.raises(KeyError):  # it should have known this one
        support.elementwise("max", x, x)


def test_a_hook_may_fail_in_any_way_on_what_it_never_knew():
    class Strict(Released):
        def activation_runners(self, problem):
            if problem.activation.mode in ("exp", "log"):
                raise ValueError("unknown mode")
            return super().activation_runners(problem)

        def elementwise_runners(self, problem):
            assert problem.operands["a"].dtype == problem.operands["b"].dtype
            return super().elementwise_runners(problem)

    support = Strict()
    x = put(support, [3, 3])
    assert get(support.softmax(x)).tolist() == pytest.approx([0.5, 0.5])
    assert get(support.elementwise("add", x, 1)).tolist() == [4, 4]
    with pytest.raises(dnn.UnsupportedError, match=r"raised ValueError\('unknown mode'\) for log"):
        support.activate(x, "log")
