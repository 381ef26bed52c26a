"""Chains of pointwise steps, and bundles of independent ones, in our GPU kernel."""

import itertools

import numpy as np
import pytest

import dnnbackend as dnn
from dnnbackend.ops.batch_norm import NORM_OPERANDS
from dnnbackend.programs.nesting import flattened
from tests.backends import by_formula
from tests.helpers import get, put, randn, spec
from tests.programs.networks import CONV, checked, drawn, drawn_norm, operations_of

on_gpus = pytest.mark.backend("rocm", "cuda")
CHAIN = "pointwise_chain"


@pytest.fixture
def ours(support):
    """Its eager calls run our kernels, which a chain must match bit for bit."""
    return support.with_config(denied_algorithms=["miopen*", "cudnn*"])


def image(support, *shape, dtype="float16", seed=0):
    return put(support, randn(*shape, seed=seed), dtype=dtype, layout="channels_last")


def exactly(support, function, *arguments, **options):
    """The function's program, which has given the very numbers of its eager calls."""
    program = support.compile(function, *arguments, **options)
    results = (flattened(each(*arguments))[0] for each in (program, function))
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted.numpy(), strict=True)
    return program


@on_gpus
@pytest.mark.parametrize("shape", [(2, 8, 3, 3), (2, 5, 3, 3), (3, 520, 37, 37), (5, 36, 20, 20)])
def test_a_gate_and_its_product(ours, shape):
    """The third is large enough for each thread to take several rows."""

    def excite(x, gate):
        y = ours.elementwise("multiply", x, ours.activate(gate, "sigmoid"))
        return ours.elementwise("add", y, x)

    x, gate = image(ours, *shape), image(ours, *shape[:2], 1, 1)
    program, wanted = exactly(ours, excite, x, gate), get(x) * (1 + 1 / (1 + np.exp(-get(gate))))
    np.testing.assert_allclose(get(program(x, gate)), wanted, rtol=2e-3, atol=1e-6)
    assert operations_of(program) == [CHAIN]
    assert "fused from activate, elementwise, elementwise" in program.explain()


@on_gpus
def test_a_batch_norm_on_a_slice_with_a_result_that_is_needed_too(ours):
    norm, bias = drawn_norm(ours, 8), drawn(ours, 8)

    def function(x, wide):
        total = ours.bias_add(x[:, 4:12], bias)
        ours.batch_norm_inference(total, norm, activation="relu", out=wide[:, 8:])
        return total, wide

    x, wide = (image(ours, 2, 16, 3, 3, dtype="float32", seed=seed) for seed in (0, 1))
    program = checked(ours, function, x, wide)
    assert len(program.steps[0].problem.outputs) >= 2


@on_gpus
def test_a_large_batch_norm_works_out_its_gains_once_for_several_rows(ours):
    norm, x = drawn_norm(ours, 264), image(ours, 3, 264, 37, 37, dtype="float32")

    def function(x):
        return ours.elementwise("max", ours.batch_norm_inference(x, norm), x)

    scale, offset, mean, variance = (get(getattr(norm, n))[:, None, None] for n in NORM_OPERANDS)
    wanted = np.maximum((get(x) - mean) / np.sqrt(variance + 1e-5) * scale + offset, get(x))
    np.testing.assert_allclose(get(ours.compile(function, x)(x)), wanted, atol=1e-5)


@on_gpus
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_each_step_is_rounded_as_it_would_be_alone(ours, dtype):
    """So a product that overflows is infinite, though the exact sum would be finite."""
    large = float(np.finfo(dtype).max) * 0.75
    values = [large, -large, np.inf, np.nan, -0.0, *randn(59).astype(float) / 3]

    def function(x):
        return ours.elementwise("subtract", ours.elementwise("multiply", x, 1.7), x)

    program = exactly(ours, function, x := put(ours, values, dtype=dtype))
    assert (operations_of(program), get(program(x))[0]) == ([CHAIN], np.inf)


@on_gpus
def test_gelu_by_hand_between_casts(ours):
    def gelu(x):
        x = ours.transform(x, dtype="float32")
        cube = ours.activate(x, dnn.Activation("power", gamma=3))
        inner = ours.elementwise("add", x, cube, b_scale=0.044715)
        gate = ours.elementwise("add", ours.activate(inner, dnn.Activation("tanh", 0.79788456)), 1)
        return ours.elementwise("multiply", x, gate, a_scale=0.5)

    assert operations_of(checked(ours, gelu, image(ours, 2, 8, 5, 5))) == [CHAIN]


@on_gpus
@pytest.mark.parametrize(
    ("dtypes", "steps"),
    [("float32 int8 float16", 1), ("float32 int32 float32", 1), ("int64 int64 int64", None)],
)
def test_integers_stay_exact(ours, dtypes, steps):
    first, middle, last = dtypes.split()
    values = [2**53 + 1, -3, 300] if first == "int64" else [0.5, 1.5, -1e10, 16777216, np.nan]

    def function(x):
        return ours.transform(ours.transform(x[::-1], dtype=middle), dtype=last)

    program = exactly(ours, function, ours.device.to_device(np.array(values, first)))
    assert operations_of(program).count(CHAIN) == (steps or 0)


@on_gpus
def test_a_value_is_evaluated_for_each_view_that_is_read(ours):
    bias = drawn(ours, 12)

    def gated(x):
        y = ours.bias_add(x, bias)
        return ours.elementwise("multiply", ours.activate(y[:, :6], "silu"), y[:, 6:])

    assert operations_of(exactly(ours, gated, drawn(ours, 5, 12))) == [CHAIN]


@on_gpus
def test_rotary_embeddings_need_no_concatenation(ours):
    cos, sin = (put(ours, randn(5, 16, seed=seed), dtype="float16") for seed in (1, 2))

    def rotated(x):
        halves = ours.elementwise("multiply", x[..., 8:], -1), x[..., :8]
        turned = ours.elementwise("multiply", ours.concatenate(halves, axis=-1), sin)
        return ours.elementwise("add", ours.elementwise("multiply", x, cos), turned)

    def function(both):
        return [rotated(both[:, :, at].permute((0, 2, 1, 3))) for at in range(2)]

    program = exactly(ours, function, put(ours, randn(2, 5, 2, 3, 16), dtype="float16"))
    assert [plan.problem.members for plan in program.steps] == [4]


@on_gpus
@pytest.mark.parametrize("count", [3, 400])
def test_a_bundle_takes_any_number_of_shapes_and_strides(ours, count):
    """The longer one needs several tables. The first two members need a kernel each."""
    shapes = [(300, 256), (259, 257), *((at % 7 + 1, at % 23 + 1) for at in range(count))]
    weights = [put(ours, randn(*shape), dtype="float16") for shape in shapes]
    gains = put(ours, randn(300, 1), dtype="float16")

    def function():
        return [
            ours.elementwise("multiply", w, gains[: w.shape[0]], a_scale=2 + at)
            for at, w in enumerate(weights)
        ]

    program = exactly(ours, function, freeze=False)
    assert operations_of(program) == [CHAIN]
    np.testing.assert_allclose(get(program()[0]), 2 * get(weights[0]) * get(gains), 1e-3, 1e-6)


@on_gpus
def test_live_filters_are_folded_in_two_steps_however_many_there_are(support):
    sizes = 4, 8, 6, 12, 4
    filters = [drawn(support, k, c, 3, 3) for c, k in itertools.pairwise(sizes)]
    norms = [drawn_norm(support, k, seed=k) for k in sizes[1:]]

    def function(x):
        for w, norm in zip(filters, norms, strict=True):
            x = support.batch_norm_inference(support.convolve(x, w, CONV), norm)
            x = support.activate(x, "tanh")
        return x

    program = support.compile(function, x := drawn(support, 2, 4, 5, 5), freeze=False)
    assert [getattr(plan.problem, "members", 0) for plan in program.steps[:3]] == [4, 4, 0]
    for _ in range(2):
        np.testing.assert_allclose(get(program(x)), get(function(x)), atol=1e-3)
        support.transform(filters[1], scale=-0.5, out=filters[1])
        support.transform(norms[3].mean, scale=2, out=norms[3].mean)


@on_gpus
def test_freezing_compiles_no_kernel_for_each_shape(support, monkeypatch):
    weights, sources = [drawn(support, 3 + at, 5 + 3 * at) for at in range(12)], set()
    kernel = support.device.kernel
    monkeypatch.setattr(support.device, "kernel", lambda *a: sources.add(a[0]) or kernel(*a))

    def function(x):
        gains = (support.activate(w[:, :1], "abs") for w in weights)
        scaled = (support.elementwise("divide", *each) for each in zip(weights, gains, strict=True))
        return [support.elementwise("add", x, each[:2, :2]) for each in scaled]

    program = support.compile(function, x := drawn(support, 2, 2))
    assert len(sources) <= 2
    np.testing.assert_allclose(get(program(x)[-1]), get(function(x)[-1]), rtol=1e-6)


@on_gpus
def test_find_mode_times_a_bundle_and_a_rule_keeps_its_steps_apart(support, tmp_path):
    weights = [drawn(support, size) for size in (3, 5)]
    finding = support.with_config(algorithm_mode="find", tuning_dir=tmp_path)
    ruled = support.with_config(rules=[{"operation": "activate", "algorithm": "kernel"}])
    for backend, wanted in (finding, [CHAIN]), (ruled, ["activate"] * 2):

        def function(backend=backend):
            return [backend.activate(w, "abs") for w in weights]

        assert operations_of(checked(backend, function, freeze=False)) == wanted


def test_a_backend_that_claims_every_problem_is_asked_about_no_chain():
    asked = set()

    class Eager(dnn.DnnSupport):
        name = "eager"

        def default_runners(self, problem):
            asked.add(problem.op.name)
            return [dnn.Runner("any", by_formula(problem), handles=problem.features)]

        activation_runners = elementwise_runners = default_runners

    support = Eager(dnn.Config())

    def function(x):
        return support.activate(support.elementwise("add", x, x), "relu")

    program = checked(support, function, drawn(support, 3))
    assert operations_of(program) == ["elementwise", "activate"]
    assert CHAIN not in asked


@on_gpus
@pytest.mark.parametrize(
    ("channels", "is_cast", "is_folded"), [(8, False, True), (256, False, False), (256, True, True)]
)
def test_a_large_live_filter_is_folded_only_if_it_is_copied_anyway(
    support, channels, is_cast, is_folded
):
    w = put(support, 1, (channels, channels, 3, 3), "float16" if is_cast else "float32")
    norm = drawn_norm(support, channels)

    def function(x):
        filters = support.transform(w, dtype="float32") if is_cast else w
        return support.batch_norm_inference(support.convolve(x, filters, CONV), norm)

    program = support.compile(function, spec(1, channels, 3, 3), freeze=False)
    assert any("variance" in plan.problem.operands for plan in program.steps) is not is_folded


@on_gpus
@pytest.mark.parametrize(("width", "products"), [(8, 1), (1024, 3)])
def test_live_sibling_linears_are_merged_if_they_are_small(support, width, products):
    weights = [drawn(support, width, width, seed=seed) for seed in range(3)]

    def function(x):
        a, b, c = (support.linear(x, w) for w in weights)
        return support.elementwise("max", support.elementwise("max", a, b), c)

    program = support.compile(function, x := drawn(support, 2, width), freeze=False)
    assert operations_of(program).count("linear") == products
    np.testing.assert_allclose(get(program(x)), get(function(x)), atol=1e-3)
