"""Operations from another package: the example, and the rules that keep any new one right."""

import ast
import copy
import importlib
import os
import pickle
import subprocess
import sys

import attrs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnbackend as dnn
from dnnbackend import extend
from dnnbackend.conformance import extend as suite_extend
from dnnbackend.conformance.check import check
from dnnbackend.conformance.deviations import algorithms
from dnnbackend.conformance.suite import conform
from dnnbackend.ops import activation, problem
from dnnbackend.reference import ReferenceSupport
from tests.backends import by_formula
from tests.conformance.queued_device import QueuedSupport
from tests.helpers import get, put, spec
from tests.project.manual import ROOT

EXAMPLE = ROOT / "examples/cumsum_operation"

pytestmark = pytest.mark.usefixtures("own_registries")


@pytest.fixture
def cumsum():
    importlib.import_module("dnnbackend_cumsum_checks")
    return importlib.import_module("dnnbackend_cumsum").cumsum


class TestTheExample:
    def test_it_uses_only_public_names(self):
        public = {"dnn": dnn.__all__, "extend": extend.__all__ + suite_extend.__all__}
        nodes = [n for path in EXAMPLE.glob("*.py") for n in ast.walk(ast.parse(path.read_text()))]
        imported = {
            f"{node.module}.{each.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "dnnbackend"
            for each in node.names
        }
        assert imported == {"dnnbackend.extend", "dnnbackend.conformance.extend"}
        for node in nodes:
            if isinstance(node, ast.Attribute):
                assert not node.attr.startswith("_")
                assert node.attr in public.get(getattr(node.value, "id", None), [node.attr])

    def test_calls_and_plans(self, support, cumsum):
        x, out = put(support, [[1, 2, 3], [4, 5, 6]]), put(support, 0, (2, 3))
        assert_array_equal(get(cumsum(support, x)), [[1, 3, 6], [4, 9, 15]])
        assert cumsum(support, x, 0, reverse=True, out=out) is out
        assert_array_equal(get(out), [[5, 7, 9], [4, 5, 6]])
        plan = support.plan(support.problem("cumsum", spec(2, 3), axis=0))
        assert_array_equal(get(plan(x)), [[1, 2, 3], [5, 7, 9]])
        with pytest.raises(dnn.InvalidArgumentError, match="axis must be"):
            cumsum(support, x, [2])
        with pytest.raises(TypeError, match=r"cumsum\(\) got an unexpected keyword argument 'dim'"):
            cumsum(support, x, dim=0)

    def test_find_stores_a_winner_that_later_calls_take(self, reference, cumsum, tmp_path):
        support = reference.with_config(tuning_dir=tmp_path)
        stated = support.problem("cumsum", spec(4, 9))
        results = support.find(stated)
        assert {each.algorithm for each in results} == {"numpy", "cumsum_by_doubling", "direct"}
        plan = ReferenceSupport(support.config).plan(stated)
        assert plan.algorithm == results[0].algorithm
        assert "the fastest in the tuning store" in plan.explain()

    def test_capture(self, support, cumsum):
        x = put(support, [1, 1, 1, 1, 1])
        cumsum(support, x, algorithm="cumsum_by_doubling")
        with support.device.capture() as graph:
            y = cumsum(support, x, algorithm="cumsum_by_doubling")
        support.transform(x, scale=2, out=x)
        graph.replay()
        assert_array_equal(get(y), [2, 4, 6, 8, 10])

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_it_conforms(self, support, cumsum, dtype):
        result = conform(support, "cumsum", dtype, cases=4)
        assert (result.failure, result.unsupported) == (None, 0)
        assert result.runs_by_algorithm["cumsum_by_doubling"] >= 4

    def test_the_suite_catches_a_wrong_runner(self, cumsum):
        class IgnoresReverse(dnn.DnnSupport):
            def cumsum_runners(self, problem):
                launch = by_formula(attrs.evolve(problem, reverse=False))
                yield dnn.Runner("forward_only", launch, handles={"reverse"})

        failure = conform(IgnoresReverse(), "cumsum", "float32", shrink=False).failure
        assert "forward_only" in failure.message
        assert "import dnnbackend_cumsum_checks" in failure.reproducer

    def test_a_backend_without_it_refuses(self, cumsum):
        with pytest.raises(dnn.UnsupportedError, match="cumsum_runners offers nothing"):
            cumsum(dnn.DnnSupport(), np.ones(4))

    def test_host_fallback_runs_its_formula(self, cumsum):
        support = QueuedSupport(dnn.Config(host_fallback=True, denied_algorithms=["*"]))
        with pytest.warns(RuntimeWarning, match="cumsum.* runs on the host"):
            assert_array_equal(get(cumsum(support, put(support, [1, 2]))), [1, 3])

    def test_a_runner_must_claim_its_feature(self, cumsum):
        class Older(ReferenceSupport):
            pass

        def runners(support, problem):
            yield dnn.Runner("mine", by_formula(problem), handles=set(dnn.Feature))

        Older.offer("cumsum", runners)
        plain, backwards = (extend.describe("cumsum", spec(4), reverse=on) for on in (False, True))
        assert Older().plan(plain).algorithm == "mine"
        assert Older().plan(backwards).passed_over["mine"] == "does not handle reverse"
        assert ReferenceSupport().plan(plain).algorithm == "numpy"
        with pytest.raises(dnn.InvalidArgumentError, match="did you mean 'cumsum'"):
            Older.offer("cumsun", runners)

    def test_the_general_lowerings_serve_it(self, cumsum):
        class Float32Only(dnn.DnnSupport):
            def cumsum_runners(self, problem):
                if problem.dtype == "float32":
                    yield dnn.Runner("mine", by_formula(problem))

        x = np.ones((3, 2), np.float16).T
        assert_array_equal(get(cumsum(Float32Only(), x)), [[1, 2, 3]] * 2)

    def test_only_an_independent_axis_is_sliced(self, reference, cumsum):
        def names(axis):
            stated = reference.problem("cumsum", spec(2**16, 2**15), axis)
            return [runner.name for runner in reference.runners(stated)]

        assert "batch_slices" in names(1)
        assert "batch_slices" not in names(0)

    def test_its_operands_are_not_images(self, cumsum):
        transposed = spec(2, 3, 4, layout="channels_last")
        assert extend.describe("cumsum", transposed).features == {"strided"}

    def test_the_command_finds_checks_that_the_backends_module_imports(self, tmp_path):
        (tmp_path / "mine.py").write_text(
            "import dnnbackend_cumsum_checks\nfrom dnnbackend.reference import ReferenceSupport\n"
        )
        line = "conform --backend mine:ReferenceSupport -k cumsum-float32 --cases 1 -j 1"
        done = subprocess.run(
            [sys.executable, "-m", "dnnbackend", *line.split()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, EXAMPLE]))},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "cumsum_by_doubling (" in done.stdout


@attrs.frozen(kw_only=True, slots=False)
class ProductProblem(dnn.Problem):
    """Of all elements, plus the launch value `offset`."""

    FAMILY = "product"
    VALUES = ("offset",)

    x: dnn.TensorSpec
    y: dnn.TensorSpec
    empty_result = 1.0

    def independent_axes(self):
        return ()

    def launch_values(self, given):
        return {"offset": float(given.get("offset", 0))}


def register_product(kind=ProductProblem, name="product", **changes):
    def describe(x):
        return kind(x=x, y=dnn.TensorSpec((), x.dtype))

    def product(support, x, offset=0, **options):
        return support.run_operation(operation, (x,), values={"offset": offset}, options=options)

    fields = {"describe": describe, "function": product, "inputs": "x", "outputs": "y"} | changes
    operation = extend.register_operation(extend.Operation(name, kind, **fields))
    extend.register_formula(operation)(lambda _, given: {"y": given.x.prod() + given.offset})
    checks = suite_extend.Checks(None, lambda *_: {"y": 1e-3}, None)
    suite_extend.register_checks(operation, checks)
    return product


def test_launch_values_reach_the_formula(reference):
    product, x = register_product(), np.float32([2, 3])
    plan = reference.plan(reference.problem("product", x, offset=10))
    assert [get(y) for y in (product(reference, x, 1), plan(x), plan(x, offset=0))] == [7, 16, 6]


def test_an_empty_problem_gives_its_own_result(support):
    assert get(register_product()(support, put(support, []))) == 1


def test_the_oracle_catches_a_wrong_empty_result(reference):
    @attrs.frozen(kw_only=True, slots=False)
    class Careless(ProductProblem):
        empty_result = 0.0

    register_product(Careless)
    with pytest.raises(AssertionError, match=r"y\[\] is 0.0, not 1.0"):
        check(reference, suite_extend.Case(reference.problem("product", spec(0))))


@attrs.frozen(kw_only=True, slots=False)
class Unfinished(dnn.Problem):
    x: dnn.TensorSpec
    y: dnn.TensorSpec


class Undecorated(ProductProblem):
    pass


def variant(fields=(), slots=False, **members):
    annotations = {"__annotations__": dict.fromkeys(fields, int), "__module__": __name__}
    kind = type("Variant", (ProductProblem,), annotations | dict.fromkeys(fields, 0) | members)
    return attrs.frozen(kw_only=True, slots=slots)(kind)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kind": Unfinished}, "must define empty_result and independent_axes and FAMILY"),
        ({"kind": Undecorated}, "attrs.frozen"),
        ({"kind": variant(slots=True)}, "slots=False"),
        ({"kind": variant(["images"])}, "field images would hide"),
        ({"kind": variant(FAMILY="pooling")}, "'pooling' belongs to dnnbackend"),
        ({"kind": dict}, "subclass of Problem"),
        ({"name": "convolve"}, "dnnbackend.ops.convolution has already taken"),
        ({"name": "a-b"}, "identifier"),
        ({"inputs": "x z"}, "no field for the operand z"),
        ({"inputs": "x y"}, "call.y would have two meanings"),
        ({"inputs": "", "outputs": "x y"}, "result must be a named tuple"),
        ({"reusable": "y"}, "not an input"),
    ],
)
def test_a_faulty_operation_is_refused(changes, cause):
    before = dict(extend.operations())
    with pytest.raises(dnn.InvalidArgumentError, match=cause):
        register_product(**changes)
    assert extend.operations() == before


def test_a_describe_function_must_keep_its_inputs(reference):
    product = register_product(describe=lambda x: ProductProblem(x=spec(9), y=spec()))
    with pytest.raises(dnn.InvalidArgumentError, match="each input's spec unchanged"):
        product(reference, np.ones(2, np.float32))


def test_a_hook_of_a_registered_family_is_not_taken_for_a_misspelling(recwarn):
    @attrs.frozen(kw_only=True, slots=False)
    class WeightNormProblem(ProductProblem):
        FAMILY = "weight_norm"

    register_product(WeightNormProblem)
    type("Mine", (dnn.DnnSupport,), {"weight_norm_runners": None})
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="did you mean weight_norm_runners"):
        type("Mine", (dnn.DnnSupport,), {"weightnorm_runners": None})


def test_lowerings_that_lead_to_each_other_end():
    register_product()

    def again(problem, recipe):
        recipe.rerun({})
        return True

    for name in "first", "second":
        extend.register_lowering(extend.Lowering(name, ProductProblem, again))
    stated = extend.describe("product", spec(2))
    assert dnn.DnnSupport().runners(stated) == []
    assert algorithms(ReferenceSupport().plan(stated, algorithm="first")) == ["first", "numpy"]
    with pytest.raises(dnn.InvalidArgumentError, match="'unfused' already exists"):
        extend.register_lowering(extend.Lowering("unfused", ProductProblem, again))


def test_a_new_activation_or_type_never_reaches_an_older_runner(monkeypatch):
    """Here elu and float64 play the newcomers."""
    monkeypatch.setattr(activation, "MODE_FEATURES", {"elu"})
    monkeypatch.setattr(problem, "DTYPE_FEATURES", {np.dtype("float64"): "float64"})
    monkeypatch.setattr("dnnbackend.ops.operation._features", {*dnn.Feature, "elu", "float64"})
    x, w, norm = spec(1, 2, 3), spec(2, 2, 1), dnn.BatchNorm(*[spec(2)] * 4)
    for mode, new in ("relu", set()), ("elu", {"elu"}):
        for stated in (
            extend.describe("activate", x, mode),
            extend.describe("activate_backward", x, x, x, mode),
            extend.describe("batch_norm_inference", x, norm, activation=mode),
            extend.describe("fused_convolve", x, w, dnn.ConvolutionDescriptor(), activation=mode),
        ):
            assert stated.features - set(dnn.Feature) == new
    assert extend.describe("transform", x, dtype="float64").features == {"float64"}


def test_a_copied_problem_keeps_its_launch_values(reference):
    register_product()
    stated = reference.problem("product", x := np.float32([2]), offset=10)
    for copied in copy.copy(stated), pickle.loads(pickle.dumps(stated)):
        assert get(reference.plan(copied)(x)) == 12


def test_only_a_reload_may_register_a_name_again():
    register_product()
    register_product()
    with pytest.raises(dnn.InvalidArgumentError, match="already taken that name"):
        register_product(kinds="backward")


@pytest.mark.parametrize(
    ("kind", "x", "cause"),
    [
        (variant(own_features=lambda self: {"odd": True}), [1.0], "'odd', which the operation's"),
        (variant(["axes"], axes=attrs.Factory(list)), [1.0], "not hashable"),
        (variant(empty_result={"z": 0}), [], "empty_result of y"),
        (ProductProblem, np.int8([1]), "x must have type"),
    ],
)
def test_a_faulty_problem_is_named(reference, kind, x, cause):
    with pytest.raises(dnn.InvalidArgumentError, match=cause):
        register_product(kind)(reference, np.asarray(x))


@pytest.mark.parametrize("results", [{}, {"y": [1, 2]}, {"y": 1, "x": [1]}, np.ones(())])
def test_a_formula_must_give_exactly_its_outputs(reference, results):
    product = register_product()
    extend.register_formula(extend.operations()["product"])(lambda *_: results)
    with pytest.raises(dnn.InvalidArgumentError, match=r"formula of product .* \{'y': \(\)\}"):
        product(reference, np.ones(1))


def test_a_step_takes_the_values_that_it_was_described_with(reference):
    product = register_product()

    def build(problem, recipe):
        scaled = recipe.temporary(problem.x)
        padding = extend.describe("pad", spec(1, 1, 2), [(0, 1)], value=7)
        padded = recipe.temporary(padding.outputs[0])
        recipe.run(
            extend.describe("transform", problem.x, scale=5), {"x": recipe["x"], "y": scaled}
        )
        recipe.run(padding, {"x": scaled.reshape((1, 1, 2)), "y": padded})
        last = extend.describe("product", padded.spec)
        recipe.run(last, {"x": padded, "y": recipe["y"]}, offset=extend.Passed("offset"))
        return True

    extend.register_lowering(extend.Lowering("steps", ProductProblem, build))
    assert get(product(reference, np.float32([1, 2]), 1, algorithm="steps")) == 5 * 10 * 7 + 1


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda problem, recipe: recipe.rerun({}), "must return True or False"),
        (lambda problem, recipe: True, "no step of mine writes y"),
        (lambda problem, recipe: recipe.run(problem, {"x": recipe["x"]}), "no slot for y"),
        (lambda problem, recipe: recipe.fill(recipe["y"], extend.Passed("ofset")), "'ofset'"),
    ],
)
def test_a_faulty_lowering_is_named(reference, build, cause):
    product = register_product()
    with pytest.raises(dnn.InvalidArgumentError, match="subclass of Problem"):
        extend.Lowering("mine", extend.operations()["product"], build)
    extend.register_lowering(extend.Lowering("mine", ProductProblem, build))
    with pytest.raises(dnn.InvalidArgumentError, match=cause):
        product(reference, np.ones(1), algorithm="mine")


def test_a_backward_case_gets_results_of_the_forward_with_its_values():
    @attrs.frozen(kw_only=True, slots=False)
    class Backward(ProductProblem):
        x: None = None
        dx: dnn.TensorSpec

    register_product()
    operation = extend.Operation("back", Backward, None, None, inputs="y", outputs="dx")
    forward = extend.describe("product", spec(2))
    checks = suite_extend.Checks(None, None, None, forward=lambda _: forward, ranges={"x": (2, 2)})
    suite_extend.register_checks(extend.register_operation(operation), checks)
    case = suite_extend.Case(Backward(y=spec(), dx=spec(2)), {"offset": 10})
    assert case.arrays() == {"y": 14}


def test_options_are_not_taken_for_values(reference):
    x, operation = np.ones(1), extend.operations()["activate"]
    with pytest.raises(dnn.InvalidArgumentError, match="takes no value 'out'"):
        reference.run_operation(operation, (x,), ("relu",), {"out": x})


def test_a_subclass_may_override_run_operation():
    seen = []

    class Watching(ReferenceSupport):
        def run_operation(self, operation, *packed, **more):
            seen.append(operation.name)
            return super().run_operation(operation, *packed, **more)

    assert get(Watching().activate(np.float32([-1]), "abs")) == 1
    assert seen == ["activate"]
