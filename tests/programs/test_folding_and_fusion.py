"""Dead steps, folded scales, fused epilogues and merged linear layers."""

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.reference import ReferenceSupport
from tests.backends import CLOCK, by_formula
from tests.helpers import put, spec
from tests.programs.networks import (
    CONV,
    SHAPE,
    checked,
    drawn,
    drawn_norm,
    operations_of,
    residual_block,
)


def test_a_residual_block_becomes_one_convolution_and_explain_says_so(reference):
    program = checked(reference, residual_block(reference)[0], drawn(reference, *SHAPE))
    assert operations_of(program) == ["fused_convolve", "pool"]
    assert program.steps[0].problem.input_names == ("x", "w", "bias", "side_input")
    text = program.explain()
    assert "fused from convolve, batch_norm_inference, elementwise, activate" in text
    assert f"runs {program.steps[1].algorithm}" in text
    assert f"holds {program.memory_bytes:,} bytes" in text


def test_dead_steps_are_dropped_and_fixed_ones_run_once(reference):
    w = drawn(reference, 3, 3)

    def function(x):
        reference.softmax(x)
        return reference.linear(x, reference.softmax(reference.matmul(w, w)))

    program = checked(reference, function, drawn(reference, 2, 3))
    assert (operations_of(program), program.constant_bytes >= w.nbytes) == (["linear"], True)


def test_calls_in_place_fuse_too(reference):
    w, norm = drawn(reference, 4, 4, 3, 3), drawn_norm(reference, 4)

    def function(x):
        y = reference.convolve(x, w, CONV)
        reference.batch_norm_inference(y, norm, out=y)
        return reference.activate(y, "relu", out=y)

    program = checked(reference, function, drawn(reference, *SHAPE))
    assert operations_of(program) == ["fused_convolve"]


@pytest.mark.parametrize("freeze", [True, False])
def test_scales_fold_into_grouped_transposed_filters_and_linear_layers(support, freeze):
    w, norm = drawn(support, 4, 3, 2, 2), drawn_norm(support, 6)
    matrix, gain = drawn(support, 5, 6, seed=2), drawn(support, 5, seed=3)
    conv = dnn.ConvolutionDescriptor(stride=2, groups=2)

    def function(x):
        y = support.batch_norm_inference(support.convolve_transposed(x, w, conv), norm)
        z = support.elementwise("multiply", gain, support.linear(y[:, :, 0, 0], matrix, bias=gain))
        return y, support.elementwise("divide", support.elementwise("subtract", z, gain), 4)

    program = checked(support, function, drawn(support, *SHAPE), freeze=freeze)
    assert not freeze or {"batch_norm_inference", "elementwise"}.isdisjoint(operations_of(program))


def test_a_residual_fuses_through_views(reference):
    w, bias = drawn(reference, 4, 4), drawn(reference, 4, seed=1)

    def function(x):
        y = reference.linear(x.permute((0, 2, 3, 1)), w).permute((0, 3, 1, 2))
        return reference.elementwise("add", x, reference.bias_add(y, bias))

    x = put(reference, drawn(reference, *SHAPE).numpy(), layout="channels_last")
    assert operations_of(checked(reference, function, x)) == ["linear"]


def test_a_value_with_another_reader_is_not_fused_away(reference):
    w = drawn(reference, 4, 4, 3, 3)

    def function(x):
        y = reference.convolve(x, w, CONV)
        return reference.activate(y, "relu"), y

    program = checked(reference, function, drawn(reference, *SHAPE))
    assert operations_of(program) == ["convolve", "activate"]


def test_a_product_does_not_move_past_a_write_of_its_input(reference):
    w = put(reference, [[1, 1]])

    def function(x):
        y = reference.linear(x, w)
        reference.transform(x, scale=10, out=x)
        return reference.activate(y, "relu")

    x = put(reference, [[1, 2]])
    assert reference.compile(function, x)(x).numpy().tolist() == [[3]]


def test_a_pinned_algorithm_keeps_its_step(reference):
    w, norm = drawn(reference, 4, 4, 3, 3), drawn_norm(reference, 4)

    def function(x):
        y = reference.convolve(x, w, CONV, algorithm="direct")
        return reference.batch_norm_inference(y, norm, activation="relu")

    first = checked(reference, function, drawn(reference, *SHAPE)).steps[0]
    assert (first.problem.op.name, first.algorithm) == ("convolve", "direct")


@pytest.mark.parametrize(
    ("pattern", "runs"), [("convolve", "convolve"), ("*convolve", "fused_convolve")]
)
def test_a_step_is_fused_only_if_its_rule_still_applies(reference, pattern, runs):
    support = reference.with_config(rules=[{"operation": pattern, "algorithm": "direct"}])
    first = checked(support, residual_block(support)[0], drawn(support, *SHAPE)).steps[0]
    assert (first.problem.op.name, first.algorithm) == (runs, "direct")


def timed_backend(fused_seconds, **settings):
    """A convolution and an activation take a millisecond each."""

    def runners(problem, seconds=0.001):
        def launch(call):
            CLOCK.now += seconds
            by_formula(problem)(call)

        return [dnn.Runner("timed", launch, handles=problem.features)]

    class Timed(dnn.DnnSupport):
        name = "timed"
        convolution_runners = activation_runners = staticmethod(runners)

        def fused_convolution_runners(self, problem):
            return runners(problem, fused_seconds) if fused_seconds else []

    return Timed(dnn.Config(**settings))


@pytest.mark.usefixtures("scripted_time")
@pytest.mark.parametrize(
    ("seconds", "mode", "is_kept"),
    [
        (None, "immediate", False),
        (0.005, "immediate", True),
        (0.005, "find", False),
        (0.0015, "find", True),
    ],
)
def test_a_fusion_needs_a_runner_and_find_mode_times_it(seconds, mode, is_kept, tmp_path):
    support = timed_backend(seconds, algorithm_mode=mode, tuning_dir=tmp_path)
    w = drawn(support, 4, 4, 3, 3)
    x = drawn(support, *SHAPE)
    program = checked(support, lambda x: support.activate(support.convolve(x, w, CONV), "relu"), x)
    first = program.steps[0]
    assert ((first.problem.op.name, first.algorithm) == ("fused_convolve", "timed")) is is_kept
    assert seconds or operations_of(program) == ["convolve", "activate"]


@pytest.mark.backend("rocm", "cuda")
def test_linear_layers_of_one_input_become_one_product(support):
    weights, bias = [drawn(support, 8, 8, seed=seed) for seed in range(3)], drawn(support, 8)

    def attend(x):
        layers = zip(weights, [bias, None, bias], strict=True)
        products = (support.linear(x, w, bias=bias) for w, bias in layers)
        heads = (each.reshape((2, 5, 2, 4)).permute((0, 2, 1, 3)) for each in products)
        return support.attention(*heads, scale=0.1)

    program = checked(support, attend, drawn(support, 2, 5, 8, seed=4))
    assert [plan.problem.w.shape for plan in program.steps[:1]] == [(24, 8)]
    assert operations_of(program).count("linear") == 1


def test_folding_rounds_a_16_bit_filter_once():
    support = ReferenceSupport(dnn.Config())
    w = put(support, 1000, (1, 1, 1, 1), "float16")
    norm = dnn.BatchNorm(*(put(support, [each]) for each in (1, 0, 0, 1e16)))

    def function(x):
        return support.batch_norm_inference(
            support.convolve(x, w, dnn.ConvolutionDescriptor()), norm
        )

    program = support.compile(function, spec(1, 1, 1, 1, dtype="float16"))
    # The gain, 1e-8, is itself too small for float16.
    y = program(put(support, 32, (1, 1, 1, 1), "float16"))
    assert y.numpy().item() == 32 * np.float16(1e-5)
