"""Problems, plans and lowerings, as frameworks and backend authors meet them."""

import logging

import attrs
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import dnnbackend as dnn
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check
from dnnbackend.reference import ReferenceSupport
from tests.backends import Narrow, by_formula, scripted
from tests.helpers import CASES, Ledger, get, put, randn, spec

PADDED, UNPADDED = dnn.ConvolutionDescriptor(padding=1), dnn.ConvolutionDescriptor()
X, W = spec(2, 4, 6, 6), spec(8, 4, 3, 3)


@pytest.mark.parametrize(
    "operation", ["convolve", "convolve_backward_data", "convolve_backward_filter"]
)
def test_lowerings_fill_a_narrow_backends_gaps(operation):
    @given(CASES[operation].filter(lambda case: case.problem.x.rank < 5))
    def agrees(case):
        assert check(Narrow(), case)

    agrees()


def test_what_nothing_can_run_is_unsupported_with_reasons():
    with pytest.raises(
        dnn.UnsupportedError, match=r"narrow backend cannot run convolve.*\n.*nothing.*\n.*its step"
    ):
        Narrow().convolve(np.ones((1, 1, 3, 3, 3)), np.ones((1, 1, 3, 3, 3)), PADDED)
    with pytest.raises(dnn.UnsupportedError, match="cannot run transform"):
        dnn.DnnSupport().transform(np.ones(3))


@pytest.mark.parametrize(
    ("offer", "message"),
    [
        (
            dnn.Runner("lone", print),
            "activation_runners must yield its runners, not return a Runner",
        ),
        ([print], "activation_runners yields must be of type Runner"),
    ],
)
def test_a_hook_that_gives_no_runners_is_named(offer, message):
    class Careless(dnn.DnnSupport):
        def activation_runners(self, problem):
            return offer

    with pytest.raises(dnn.InvalidArgumentError, match=message):
        Careless().activate(np.ones(3), "relu")


@pytest.mark.parametrize(
    ("name", "hook"),
    [("convolve", "convolution"), ("pool", "pooling"), ("batchnorm", "batch_norm")],
)
def test_a_misspelt_hook_warns_but_a_helper_does_not(name, hook, recwarn):
    type("Helped", (dnn.DnnSupport,), {f"{n}_runners": None for n in (name, hook, "fft")})
    assert not recwarn
    with pytest.warns(RuntimeWarning, match=f"did you mean {hook}_runners"):
        type("Misspelt", (dnn.DnnSupport,), {f"{name}_runners": None})


@pytest.mark.parametrize(
    "operation",
    [
        "convolve",
        "convolve_backward_data",
        "convolve_backward_filter",
        "fused_convolve",
        "pool_backward",
        "elementwise",
    ],
)
def test_a_batch_past_the_index_limit_runs_in_slices(reference, monkeypatch, operation):
    for module in "ops.problem", "planning.lowerings.general":
        monkeypatch.setattr(f"dnnbackend.{module}.INDEX_LIMIT", 1000)
    x, y = spec(13, 4, 6, 6), spec(13, 8, 6, 6)
    arguments = {
        "convolve_backward_data": (y, W, PADDED, x.shape),
        "convolve_backward_filter": (x, y, PADDED, W.shape),
        "pool_backward": (x, x, x, dnn.PoolingDescriptor("average", 3, 1, 1)),
        "elementwise": ("max", x, spec(4, 1, 6)),
    }.get(operation, (x, W, PADDED))
    assert "batch_slices" in check(reference, Case(reference.problem(operation, *arguments)))


@pytest.mark.backend("rocm", "cuda")
def test_a_single_sample_past_the_index_limit_is_left_to_im2col(support):
    problem = support.problem("convolve", spec(1, 2, 2**15, 2**15), spec(2, 2, 1, 1), UNPADDED)
    assert support.runners(problem)[0].name == "im2col"
    with pytest.raises(dnn.UnsupportedError, match="x spans 2,147,483,648 elements"):
        support.with_config(denied_algorithms=["im2col"]).plan(problem)


def test_a_hooks_reason_for_offering_nothing_reaches_the_error():
    class Broken(dnn.DnnSupport):
        def convolution_runners(self, problem):
            if problem.x.rank == 4:
                raise dnn.UnsupportedError("the licence has expired")
            return ()

    for x, w in (X, W), (spec(2, 4, 6), spec(8, 4, 3)):  # the second only through a lowering
        with pytest.raises(dnn.UnsupportedError, match="the licence has expired"):
            Broken().plan(Broken().problem("convolve", x, w, PADDED))
    with pytest.raises(dnn.InvalidArgumentError, match=r"(?s)'fast' is not offered.*licence"):
        Broken().plan(Broken().problem("convolve", X, W, PADDED), algorithm="fast")


def test_a_subclass_adds_an_algorithm_and_keeps_the_rest():
    class Extended(ReferenceSupport):
        def convolution_runners(self, problem):
            yield dnn.Runner("mine", by_formula(problem), handles={"padding"})
            yield from super().convolution_runners(problem)

    support = Extended()
    assert support.plan(support.problem("convolve", X, W, PADDED)).algorithm == "mine"
    strided = support.plan(support.problem("convolve", X, W, dnn.ConvolutionDescriptor(stride=2)))
    assert strided.algorithm == "gemm"
    assert "passed over mine: does not handle stride" in strided.explain()


def test_a_problem_describes_itself(reference):
    conv = dnn.ConvolutionDescriptor("same", stride=2, groups=2)
    problem = reference.problem("convolve", spec(2, 8, 6, 6, layout="channels_last"), W, conv)
    assert problem.outputs == (spec(2, 8, 3, 3, layout="channels_last"),)
    assert problem.inputs[1] == W
    assert problem.conv.padding == ((0, 1), (0, 1))
    assert problem.features == {
        "padding",
        "asymmetric",
        "stride",
        "groups",
        "channels_last",
        "strided",
    }
    assert problem.flops == 2 * 144 * 36
    with pytest.raises(dnn.InvalidArgumentError, match="did you mean 'convolve'"):
        reference.problem("convolv", X, W, conv)


def test_a_plan_takes_operands_scratch_and_launch_values(support):
    x, w = put(support, randn(*X.shape)), put(support, randn(*W.shape))
    plan = support.plan(support.problem("fused_convolve", X, W, PADDED, conv_scale=3))
    y, scratch = (
        support.device.empty(plan.problem.outputs[0]),
        support.device.empty((plan.scratch_bytes,), "uint8"),
    )
    assert plan(x, w, y, scratch=scratch, conv_scale=0.5) is y
    assert_allclose(4 * get(y), get(plan(x, w, conv_scale=2)), atol=1e-4)
    for message, call in {
        "side_scale must be 1": lambda: plan(x, w, conv_scale=1, side_scale=2),
        "takes no value 'scale'": lambda: plan(x, w, conv_scale=1, scale=2),
        r"takes the operands \(x, w\)": lambda: plan(x, conv_scale=1),
        "x is .* but the plan is for": lambda: plan(x[:1], w, conv_scale=1),
    }.items():
        with pytest.raises(dnn.InvalidArgumentError, match=message):
            call()


def test_a_plan_made_from_specs_may_still_run_in_place(reference):
    plan = reference.plan(
        reference.problem("fused_convolve", X, spec(4, 4, 3, 3), PADDED, side_input=X)
    )
    x, w, side = randn(*X.shape), randn(4, 4, 3, 3), randn(*X.shape, seed=1)
    want = get(plan(x, w, side))
    plan(x, w, side, side)
    assert_array_equal(side, want)


def test_a_problem_is_planned_once_and_new_values_plan_nothing(support, caplog):
    support, rnn = support.with_config(), dnn.RnnDescriptor("gru", 3, 2)
    x, params = put(support, randn(4, 2, 3)), put(support, randn(rnn.parameter_count))
    with caplog.at_level(logging.INFO, "dnnbackend"):
        for n in range(1, 5):
            support.elementwise("add", x, x, a_scale=n + 1)
            support.ctc_loss(x, [1] * n + [2], [n, 1], [n, 4])
            forward = support.rnn_forward(x, params, rnn, lengths=[n, 4 - n], training=True)
            support.rnn_backward(x, params, rnn, forward, forward.y)
    planned = [message.partition("(")[0].split()[-1] for message in caplog.messages]
    assert planned == ["elementwise", "ctc_loss", "rnn_forward", "rnn_backward"]


@pytest.mark.parametrize(
    "change",
    [
        {"padding": 0},
        {"padding": ((1, 0), (1, 1))},
        {"stride": 2},
        {"dilation": 2},
        {"flip_filter": True},
    ],
)
def test_every_field_is_part_of_the_cache_key(support, reference, change):
    arrays = np.rint(randn(*X.shape)), np.rint(randn(*W.shape))
    for conv in PADDED, attrs.evolve(PADDED, **change), PADDED:
        y = support.convolve(*(put(support, array) for array in arrays), conv)
        assert_allclose(
            get(y), get(reference.convolve(*arrays, conv, algorithm="direct")), atol=1e-3
        )


def test_explain_and_the_log_tell_the_same_story(caplog):
    support = Narrow()
    with caplog.at_level(logging.INFO, "dnnbackend"):
        plan = support.plan(support.problem("convolve", X, W, PADDED))
    lines = plan.explain().splitlines()
    assert (
        lines[1]
        == "  runs explicit_pad (2,048 bytes of scratch): the first in the backend's ranking"
    )
    assert lines[2] == "  passed over plain: does not handle padding"
    assert [step.problem.op.name for step in plan.steps] == [
        "fill",
        "transform",
        "convolve",
    ]
    assert lines[-1].startswith("    runs plain")
    assert caplog.messages == [f"narrow planned {plan.explain()}"]


def test_a_library_error_names_the_problem():
    class Failing(dnn.DnnSupport):
        def activation_runners(self, problem):
            def launch(call):
                raise dnn.LibraryError("vendorActivate", 7)

            yield dnn.Runner("vendor", launch, scratch_bytes=8)

    support = Failing()
    with pytest.raises(
        dnn.LibraryError, match=r"vendorActivate failed with status 7 in activate\(x="
    ):
        support.activate(np.ones(2), "relu", scratch=(ledger := Ledger(support.device)))
    assert (ledger.asked, ledger.lent) == ([8], {})


def test_a_closed_backend_refuses_calls():
    with scripted() as support:
        pass
    with pytest.raises(dnn.InvalidArgumentError, match="closed"):
        support.activate(np.ones(2), "relu")


class TestHostFallback:
    @pytest.fixture
    def helpless(self, support):
        return support.with_config(denied_algorithms=["*"])

    def test_nothing_runs_on_the_host_unasked(self, helpless):
        with pytest.raises(dnn.UnsupportedError, match="denied_algorithms"):
            helpless.activate(put(helpless, [1]), "relu")

    def test_it_is_the_last_choice(self, support):
        support = support.with_config(host_fallback=True)
        assert "host_fallback" not in [
            r.name for r in support.runners(support.problem("convolve", X, W, PADDED))
        ]

    @pytest.mark.filterwarnings("ignore:.*runs on the host")
    @pytest.mark.parametrize(
        "operation", ["fused_convolve", "batch_norm_training", "rnn_backward", "ctc_loss"]
    )
    def test_it_gives_the_right_answer(self, helpless, operation):
        support = helpless.with_config(host_fallback=True)

        @given(CASES[operation].filter(lambda case: not case.problem.is_empty))
        def agrees(case):
            assert list(check(support, case)) == ["host_fallback"]

        agrees()

    def test_it_warns_once_for_each_problem(self, helpless):
        support = helpless.with_config(host_fallback=True)
        with pytest.warns(RuntimeWarning, match="activate.* runs on the host") as caught:
            results = [get(support.activate(put(support, [-1, 2]), "relu")) for _ in range(2)]
        assert_array_equal(results, [[0, 2]] * 2)
        assert len(caught) == 1


def test_a_fusions_batch_norm_step_may_itself_be_lowered(reference):
    x, w = np.ones((1, 2, 3, 3), np.float32), np.ones((2, 2, 1, 1), np.float32)
    norm = dnn.BatchNorm(*np.float32([[3, 3], [0, 0], [0, 0], [1, 1]]), epsilon=0)
    support = reference.with_config(denied_algorithms=["numpy"])
    y = support.fused_convolve(x, w, dnn.ConvolutionDescriptor(), batch_norm=norm)
    assert (y.numpy() == 6).all()


def test_launch_values_of_a_problem_are_its_plans_defaults(reference):
    x = np.zeros((1, 1, 1))
    fives, plain = (reference.problem("pad", x, 1, **value) for value in ({"value": 5}, {}))
    assert fives == plain
    results = reference.plan(fives)(x), reference.plan(fives)(x, value=7), reference.plan(plain)(x)
    assert [get(y)[0, 0, 0] for y in results] == [5, 7, 0]


def test_equal_specs_do_not_mean_in_place(reference):
    assert not reference.problem("activate", X, "relu", out=X).in_place
    assert reference.problem("activate", X, "relu", in_place=True).in_place
    with pytest.raises(dnn.InvalidArgumentError, match="no input to write over"):
        reference.problem("convolve", X, W, PADDED, in_place=True)


def test_a_plan_for_any_address_takes_an_aligned_one(support):
    plan = support.plan(
        support.problem("activate", dnn.TensorSpec((2,), "f4", aligned=False), "abs")
    )
    assert_array_equal(get(plan(put(support, [-1, 2]))), [1, 2])


def test_operands_without_a_batch_axis_are_never_sliced(reference):
    x, w = spec(2**30, 3), spec(3, 3, dtype="int8")
    problem = reference.problem("matmul_quantized", x, w, spec(3))
    assert [runner.name for runner in reference.runners(problem)] == ["composed", "direct"]


def test_a_hook_may_refuse_by_raising():
    class Refusing(Narrow):
        def convolution_runners(self, problem):
            if problem.features:
                raise dnn.UnsupportedError("only plain ones")
            return super().convolution_runners(problem)

    support = Refusing()
    assert support.plan(support.problem("convolve", X, W, PADDED)).algorithm == "explicit_pad"
