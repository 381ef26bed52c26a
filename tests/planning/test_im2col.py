"""Convolution as matrix products, on every backend and on one that has nothing else."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnbackend as dnn
from dnnbackend.conformance.bounds import allowed
from dnnbackend.conformance.case import Case, Data
from dnnbackend.conformance.check import oracle_inputs
from dnnbackend.conformance.compare import compare
from dnnbackend.conformance.deviations import algorithms
from dnnbackend.conformance.launching import Trial, run
from dnnbackend.conformance.suite import conform
from dnnbackend.planning.candidates import place_of
from dnnbackend.planning.lowerings import im2col
from dnnbackend.planning.lowerings.recipe import Recipe
from dnnbackend.reference import ReferenceSupport
from dnnbackend.reference.formulas import evaluate
from tests.backends import Narrow, by_formula
from tests.helpers import CASES, KINDS, convolution, spec

MIB = 1 << 20


class OnlyMatmul(dnn.DnnSupport):
    """Its products are of packed matrices, in their own type."""

    name = "only_matmul"

    def matmul_runners(self, problem):
        def launch(call):
            a, b, y = map(np.asarray, (call.a, call.b, call.y))
            y[...] = (a.astype(float) @ b.astype(float)).astype(a.dtype)

        yield dnn.Runner("product", launch, handles=self.HANDLES, deterministic=True)

    HANDLES = frozenset()

    def elementwise_runners(self, problem):
        return ReferenceSupport().elementwise_runners(problem)


def assert_right(support, case):
    """Holds the lowering alone to the suite's bounds, amid the suite's fences."""
    plan, arrays = support.plan(case.problem, algorithm="im2col"), case.arrays()
    given = oracle_inputs(case, arrays)
    expected = evaluate(case.problem, given)
    bounds = allowed(case, given, expected, frozenset())
    for name, result in run(support, Trial(plan, arrays, {}))[0].items():
        compare(name, result, expected[name], bounds[name])
    return plan


def products(plan):
    return sum(step.problem.FAMILY == "matmul" for step in plan.steps)


@pytest.mark.parametrize(
    ("operation", "dtype"),
    [*((kind, "float16") for kind in KINDS), ("convolve", "int8"), ("convolve", "float64")],
)
def test_a_backend_with_only_matmul_gets_every_convolution(operation, dtype):
    result = conform(OnlyMatmul(), operation, dtype, cases=10)
    assert (result.failure, result.unsupported) == (None, 0)
    assert result.runs_by_algorithm["im2col"]


@pytest.mark.parametrize("kind", KINDS)
def test_tiles_of_any_size_give_the_same_answer(support, monkeypatch, kind):
    tiled = []

    @settings(max_examples=settings().max_examples // 2)
    @given(CASES[kind], st.integers(1, 9))
    def agrees(case, parts):
        problem = case.problem
        columns = problem.flops // 2 // problem.w.shape[0] * problem.conv.groups
        monkeypatch.setattr(im2col, "TILE_BYTES", (columns + problem.y.size) * 4 // parts)
        if not problem.is_empty:
            tiled.append(products(assert_right(support.with_config(), case)) > 1)

    agrees()
    assert any(tiled)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", dnn.Layout)
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 4, 4, 5, 4), (6, 2, 2, 3, 2), {"groups": 2, "padding": 1}),
        ((3, 6, 5, 5), (4, 3, 1, 1), {"groups": 2}),
        ((2, 3, 9, 13), (4, 3, 4, 5), {"stride": (4, 3), "dilation": (1, 2)}),
        ((1, 2, 4, 4), (2, 2, 2, 1), {"padding": 300, "stride": 300}),
    ],
    ids=["nine axes", "pointwise", "patches", "far"],
)
def test_geometries_that_are_seldom_drawn(support, kind, layout, x, w, options):
    problem = convolution(support, kind, x, w, "float16", layout, **options)
    assert products(assert_right(support, Case(problem, {}, Data.INTEGERS)))


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gradients_are_summed_in_float32_across_taps_and_tiles(support, monkeypatch, kind, dtype):
    monkeypatch.setattr(im2col, "TILE_BYTES", 8000)
    problem = convolution(support, kind, (6, 4, 8, 8), (8, 4, 3, 3), dtype, padding=1)
    assert products(assert_right(support.with_config(), Case(problem))) >= 6


def test_a_backend_that_claims_every_feature_gets_no_product_of_mixed_types():
    class Boastful(OnlyMatmul):
        HANDLES = frozenset(dnn.Feature)

    problem = convolution(Boastful(), KINDS[1], (2, 4, 8, 8), (8, 4, 3, 3), "float16")
    assert "as_float32" in algorithms(assert_right(Boastful(), Case(problem)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", dnn.Layout)
def test_scratch_does_not_grow_with_the_batch_and_heeds_the_limit(reference, kind, layout):
    def scratch_bytes(support, batch):
        shapes = (batch, 64, 56, 56), (64, 64, 3, 3)
        problem = convolution(support, kind, *shapes, layout=layout, padding=1)
        return support.plan(problem, algorithm="im2col").scratch_bytes

    assert 32 * MIB < scratch_bytes(reference, 256) <= 65 * MIB
    assert 2 * MIB < scratch_bytes(reference.with_config(scratch_limit=8 * MIB), 4) <= 8 * MIB


def test_unpadded_windows_move_in_one_copy_and_pointwise_ones_in_none(reference):
    def steps(w, **options):
        problem = convolution(
            reference, "convolve", (2, 3, 32, 32), w, layout="channels_last", **options
        )
        return [step.problem.FAMILY for step in reference.plan(problem, algorithm="im2col").steps]

    assert steps((8, 3, 16, 16), stride=16) == ["transform", "matmul"]
    assert steps((8, 3, 1, 1)) == ["matmul"]


@pytest.mark.parametrize(("size", "fills"), [(32, []), (33, ["fill"])])
def test_a_patch_embeddings_gradient_needs_no_sum(reference, size, fills):
    shapes = (2, 3, size, size), (8, 3, 16, 16)
    problem = convolution(
        reference, "convolve_backward_data", *shapes, stride=16, layout="channels_last"
    )
    steps = reference.plan(problem, algorithm="im2col").steps
    assert [step.problem.FAMILY for step in steps] == [*fills, "matmul", "transform"]
    assert_right(reference, Case(problem))


def test_a_backend_may_rank_it_among_its_own_runners():
    class Ranks(OnlyMatmul):
        def convolution_runners(self, problem):
            yield place_of("im2col")
            yield dnn.Runner("mine", by_formula(problem))

    support = Ranks()
    problem = convolution(support, "convolve", (1, 2, 4, 4), (2, 2, 3, 3))
    names = [runner.name for runner in support.runners(problem)]
    assert (names[:2], names.count("im2col")) == (["im2col", "mine"], 1)
    assert support.plan(problem).algorithm == "im2col"
    assert support.plan(problem, algorithm="mine").algorithm == "mine"
    assert support.with_config(scratch_limit=0).plan(problem).algorithm == "mine"
    assert_right(support, Case(problem))


def test_neither_lowering_uses_the_other():
    strided = convolution(Narrow(), "convolve", (1, 2, 4, 4), (2, 2, 3, 3), padding=1)
    with pytest.raises(dnn.UnsupportedError, match="nothing runs its step matmul"):
        Narrow().plan(strided, algorithm="im2col")
    product = OnlyMatmul().problem("matmul", spec(3, 4), spec(4, 5))
    with pytest.raises(dnn.UnsupportedError, match="nothing runs its step convolve"):
        OnlyMatmul().plan(product, algorithm="as_convolution")


def test_a_lowering_onto_a_last_resort_is_a_last_resort():
    class Naive(OnlyMatmul):
        def convolution_runners(self, problem):
            handles = {"channels_last"}
            yield dnn.Runner("naive", by_formula(problem), handles=handles, last_resort=True)

    problem = convolution(Naive(), "convolve", (1, 2, 4, 4), (2, 2, 3, 3), layout="channels_last")
    assert [each.name for each in Naive().runners(problem)] == ["im2col", "naive", "other_layout"]


def test_a_lowering_whose_step_falls_to_a_last_resort_makes_way():
    class Refusing(OnlyMatmul):
        def convolution_runners(self, problem):
            def prepare():
                raise dnn.UnsupportedError("it does not compile")

            yield dnn.Runner("fast", prepare=prepare)
            yield dnn.Runner("naive", by_formula(problem), last_resort=True)

    support = Refusing()
    problem = convolution(support, "convolve", (1, 2, 4, 4), (2, 2, 3, 3), layout="channels_last")
    assert support.runners(problem)[0].name == "other_layout"
    assert support.plan(problem).algorithm == "im2col"
    assert support.plan(problem, algorithm="other_layout").algorithm == "other_layout"
    assert "naive" in algorithms(support.with_config(denied_algorithms=["im2col"]).plan(problem))


def test_no_steps_are_built_once_the_scratch_is_over_the_limit(reference):
    problem = convolution(reference, KINDS[1], (256, 64, 56, 56), (64, 64, 3, 3), padding=1)
    recipe = Recipe(problem, 256, scratch_limit=0)
    assert im2col.convolution_as_matmul(problem, recipe)
    assert len(recipe.steps) < 5
    with pytest.raises(dnn.UnsupportedError, match="over the limit of 0"):
        reference.with_config(scratch_limit=0).plan(problem, algorithm="im2col")
