"""A device that has only a forward convolution and copies."""

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_array_equal

import dnnbackend as dnn
from dnnbackend.conformance.check import check
from dnnbackend.conformance.deviations import algorithms
from tests.backends import by_formula
from tests.helpers import CASES, Ledger, spec, unit_norm

CONV = dnn.ConvolutionDescriptor()

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on the host")


class ForwardOnly(dnn.DnnSupport):
    name = "forward_only"

    def convolution_runners(self, problem):
        if problem.kind == "forward":
            yield dnn.Runner("mine", by_formula(problem), handles={"padding", "stride", "groups"})


def leaves(support, *arguments, **keywords):
    plan = support.plan(support.problem(*arguments, **keywords))
    return [name for name in algorithms(plan, leaves_only=True) if name != "host_copy"]


@pytest.mark.parametrize("transposes", ["", "a", "b", "ab"])
def test_a_plain_matmul_runs_as_a_forward_convolution(transposes):
    a, b = np.arange(12.0).reshape(3, 4), np.arange(20.0).reshape(4, 5)
    a = np.asfortranarray(a) if "a" in transposes else a
    b = np.asfortranarray(b) if "b" in transposes else b
    assert_array_equal(ForwardOnly().matmul(a, b).numpy(), a @ b)
    assert leaves(ForwardOnly(), "matmul", a, b) == ["mine"]


def test_a_matmul_accumulates_on_a_backend_that_only_overwrites():
    class Adds(ForwardOnly):
        def elementwise_runners(self, problem):
            yield dnn.Runner("add", by_formula(problem), handles=set(dnn.Feature))

    a, b, y = np.arange(12.0).reshape(3, 4), np.arange(20.0).reshape(4, 5), np.ones((3, 5))
    Adds().matmul(a, b, out=y, accumulate=True)
    assert_array_equal(y, 1 + a @ b)


class TestHostFallback:
    @pytest.fixture
    def partial(self):
        return ForwardOnly(dnn.Config(host_fallback=True))

    def test_only_the_missing_step_of_a_fusion_goes_to_the_host(self, partial):
        x, w = np.float32([[[[-1, 2]]]]), np.float32([[[[3]]]])
        with pytest.warns(RuntimeWarning, match="cannot run activate.* runs on the host") as caught:
            y = partial.fused_convolve(x, w, CONV, activation="relu")
        assert len(caught) == 1
        assert_array_equal(y.numpy(), [[[[0, 6]]]])
        stated = partial.problem("fused_convolve", x, w, CONV, activation="relu")
        assert algorithms(partial.plan(stated)) == ["unfused", "mine", "host_fallback"]
        assert [each.name for each in partial.runners(stated)] == ["unfused", "host_fallback"]
        assert partial.plan(stated, algorithm="host_fallback").steps == ()
        with pytest.raises(dnn.UnsupportedError, match="nothing runs its step activate"):
            partial.with_config(host_fallback=False).plan(stated)

    def test_all_of_it_goes_at_once_if_no_step_is_on_the_device(self, partial):
        x, w, dilated = spec(1, 1, 5, 5), spec(1, 1, 2, 2), dnn.ConvolutionDescriptor(dilation=2)
        assert leaves(partial, "fused_convolve", x, w, dilated, activation="relu") == [
            "host_fallback"
        ]

    def test_a_lowering_that_only_converts_is_not_split(self, partial):
        x, w = spec(1, 1, 5, dtype="float16"), spec(1, 1, 2, dtype="float16")
        stated = partial.problem("convolve", x, w, dnn.ConvolutionDescriptor(1, dilation=2))
        assert algorithms(partial.plan(stated)) == ["host_fallback"]

    def test_all_of_it_goes_when_the_split_is_short_of_scratch(self, partial):
        x, side = np.ones((1, 1, 1, 1), np.float32), np.ones((1, 1, 1, 1), np.float32)
        keywords = {"side_input": side, "out": side}  # in place, the convolution needs a temporary
        ledger = Ledger(partial.device, refuses=lambda nbytes, asked: True)
        partial.fused_convolve(x, x, CONV, scratch=ledger, **keywords)
        with pytest.warns(RuntimeWarning, match="host_fallback, which may be much slower"):
            partial.fused_convolve(
                x, x, CONV, scratch=partial.device.empty((1,), "uint8"), **keywords
            )
        assert ledger.asked
        assert side == 3

    def test_batch_norm_stays_on_the_device_without_its_activation(self):
        class PlainNorm(dnn.DnnSupport):
            def batch_norm_runners(self, problem):
                yield dnn.Runner("mine", by_formula(problem))

        support, x = PlainNorm(dnn.Config(host_fallback=True)), np.float32([[-1], [3]])
        arguments = x, unit_norm(support, (1,), epsilon=0)
        y = support.batch_norm_training(*arguments, activation="relu").y
        assert_array_equal(y.numpy(), [[0], [1]])
        found = leaves(support, "batch_norm_inference", *arguments, activation="relu")
        assert found == ["mine", "host_fallback"]

    def test_a_step_on_the_host_cannot_be_captured(self, partial):
        x = partial.device.to_device(np.ones((1, 1, 1, 1), np.float32))
        partial.fused_convolve(x, x, CONV, activation="relu")
        with pytest.raises(dnn.CaptureError, match="host fallback"), partial.device.capture():
            partial.fused_convolve(x, x, CONV, activation="relu")

    @pytest.mark.parametrize(
        "operation", ["fused_convolve", "separable_convolve", "convolve_quantized"]
    )
    def test_it_gives_the_right_answer(self, partial, operation):
        seen = set()

        @given(CASES[operation])
        def agrees(case):
            seen.update(check(partial, case))

        agrees()
        assert seen & {"unfused", "composed"}

    @pytest.mark.parametrize("missing", ["activate", "convolve"])
    def test_on_each_backend(self, support, missing):
        class Lacking(type(support)):
            def offered_runners(self, problem):
                lacks = problem.op.name in (missing, "fused_convolve", "epilogue", "matmul")
                return () if lacks else super().offered_runners(problem)

        lacking = Lacking(dnn.Config(host_fallback=True))
        arrays = np.float32([[[[-1, 2]]]]), np.float32([[[[3]]]]), np.float32([1])
        x, w, bias = map(lacking.device.to_device, arrays)
        keywords = {"bias": bias, "activation": "relu"}
        assert_array_equal(lacking.fused_convolve(x, w, CONV, **keywords).numpy(), [[[[0, 7]]]])
        plan = lacking.plan(lacking.problem("fused_convolve", x, w, CONV, **keywords))
        on_host = [step.problem.op.name for step in plan.steps if step.algorithm == "host_fallback"]
        assert on_host == [missing]
