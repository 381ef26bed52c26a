import pytest

import dnnbackend as dnn
from dnnbackend.conformance.case import Data
from tests.hipsim import control
from tests.rocm.helpers import (
    has_opencl_convolutions,
    names,
    need_opencl_convolutions,
    needs_simulator,
    norm,
    ones,
    right_runners,
    spec,
)

pytestmark = pytest.mark.backend("rocm")

MODES = ["cbna", "cna", "cbn", "cn", "cba", "ca", "cb", "na"]


def fusion(support, mode, activation="relu", parameters=(8,), dtype="float32", **conv):
    x = spec(2, 8, 9, 9, dtype=dtype)
    if mode == "na":
        return support.problem("batch_norm_inference", x, norm(*parameters), activation=activation)
    need_opencl_convolutions(support)
    return support.problem(
        "fused_convolve",
        x,
        spec(8, 8, 3, 3, dtype=dtype),
        dnn.ConvolutionDescriptor(padding=1, **conv),
        bias=spec(8, dtype=dtype) if "b" in mode else None,
        batch_norm=norm(*parameters) if "n" in mode else None,
        activation=activation if "a" in mode else None,
    )


@pytest.mark.parametrize("mode", MODES)
def test_miopens_plan_is_chosen_and_right(support, mode):
    problem = fusion(support, mode)
    assert support.plan(problem).algorithm == f"fusion_{mode}"
    for data in Data.NORMAL, Data.INTEGERS:
        assert f"fusion_{mode}" in right_runners(support, problem, data)


@needs_simulator
@pytest.mark.parametrize("mode", MODES)
def test_a_fusion_is_one_kernel(support, mode):
    problem = fusion(support, mode)
    plan, operands = support.plan(problem, algorithm=f"fusion_{mode}"), ones(support, problem)
    before = control.counters().launches
    plan(*operands)
    assert control.counters().launches == before + 1


@pytest.mark.parametrize("mode", ["cba", "ca", "cb"])
def test_plans_with_the_wider_winograd_bound_still_match_the_lowering(support, mode):
    problem = fusion(support, mode)
    operands = ones(support, problem)[:-1]
    fused = support.plan(problem, algorithm=f"fusion_{mode}")(*operands)
    unfused = support.plan(problem, algorithm="unfused")(*operands)
    assert fused.numpy() == pytest.approx(unfused.numpy(), rel=1e-5)


@pytest.mark.parametrize("mode", ["cbna", "na"])
@pytest.mark.parametrize(
    "activation",
    [
        "sigmoid",
        "relu6",
        "softplus",
        "abs",
        dnn.Activation("tanh", 0.5, -1.5),
        dnn.Activation("clipped_relu", 0.3),
        dnn.Activation("leaky_relu", 0.2),
        dnn.Activation("elu", 2),
    ],
    ids=str,
)
def test_activations_and_their_parameters_reach_the_plan(support, mode, activation):
    assert f"fusion_{mode}" in right_runners(support, fusion(support, mode, activation))


@pytest.mark.parametrize("mode", ["cbna", "na"])
def test_per_activation_batch_norm(support, mode):
    problem = fusion(support, mode, parameters=(8, 9, 9))
    assert f"fusion_{mode}" in right_runners(support, problem)


def test_a_plan_that_does_not_compile_makes_way_for_the_lowering(support, capfd):
    problem = fusion(support, "cbna", dtype="float16")
    assert names(support, problem)[0] == "fusion_cbna"
    plan = support.plan(problem)
    assert plan.algorithm == "unfused"
    assert "miopenCompileFusionPlan" in plan.passed_over["fusion_cbna"]
    assert capfd.readouterr().err == ""


@needs_simulator
def test_where_miopen_has_no_fused_kernel_its_convolution_still_serves(support, capfd):
    x, w, conv = spec(2, 8, 9, 9), spec(8, 8, 3, 3), dnn.ConvolutionDescriptor()
    problem = support.problem("fused_convolve", x, w, conv, bias=spec(8), activation="relu")
    chosen = "fusion_cba" if has_opencl_convolutions(support) else "unfused"
    assert support.plan(problem).algorithm == chosen
    assert chosen in right_runners(support, problem)
    assert capfd.readouterr().err == ""
