"""The reference's fast runners, with tiles and blocks so small that test problems span many."""

import contextlib
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
import threadpoolctl
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dnnbackend as dnn
from dnnbackend.conformance.case import Case
from dnnbackend.conformance.check import check
from dnnbackend.conformance.strategies import cases
from dnnbackend.reference.fast import (
    batch_norm,
    blas,
    blocks,
    depthwise,
    gemm,
    shares,
    threads,
    winograd,
)
from tests.helpers import get, randn, spec

CONVOLUTIONS = "convolve", "convolve_backward_data", "convolve_backward_filter"
IN_BLOCKS = (
    *("batch_norm_inference", "batch_norm_training", "batch_norm_backward"),
    *("pool", "pool_training", "pool_backward", "lrn", "lrn_backward"),
    *("activate", "activate_backward", "elementwise"),
)
LOWERINGS = "*_layout", "as_*", "*_pad", "*_copies", "flip_copy", "accumulate_after", "direct"


def cut_small(patch, case, pieces):
    """A reference that cuts this case into about so many pieces, and has no lowerings."""
    size = max(each.size for each in case.problem.operands.values()) // pieces + 1
    for module, name, value in (
        (blocks, "BLOCK_ELEMENTS", size + 1),
        (blocks, "FEWEST_FOR_THREADS", 0),
        (blocks, "_BLOCKS_AT_ONCE", 3),
        (threads, "thread_count", lambda: 2),
        (blas, "thread_count", lambda: 2),
        (blas, "_is_only_thread", lambda: True),
        (shares, "FEWEST_FLOPS", 0),
        (shares, "FEWEST_SAMPLES", 1),
        (batch_norm, "_LONG_RUN", 4),
        (depthwise, "TILE_BYTES", 4 * size),
        (gemm, "CACHED_TILE_BYTES", 4 * size),
        (gemm, "LARGE_TILE_BYTES", 32 * size),
        (gemm, "_POSITIONS_PER_FILTER", 0),
        (winograd, "TILE_BYTES", 4 * size),
    ):
        patch.setattr(module, name, value)
    return dnn.get_backend("reference", config=dnn.Config(denied_algorithms=LOWERINGS))


def convolution_problem(support, method, x, w, conv):
    y = x.like(conv.output_shape(x.shape, w.shape))
    arguments = (x, w, conv), (y, w, conv, x.shape), (x, y, conv, w.shape)
    return support.problem(method, *arguments[CONVOLUTIONS.index(method)])


@pytest.mark.parametrize("operation", CONVOLUTIONS + IN_BLOCKS)
def test_cutting_changes_no_answer(operation):
    @settings(max_examples=settings().max_examples // 2)
    @given(cases(operation), st.integers(2, 6))
    def conforms(case, pieces):
        with pytest.MonkeyPatch.context() as patch:
            assert check(cut_small(patch, case, pieces), case)

    conforms()


@pytest.mark.parametrize("method", CONVOLUTIONS)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_winograd_and_the_transposed_filter_conform(method, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    dtype = draw("float32", "float64", "float16", "bfloat16")
    channels, sides = draw(16, 17, 32), (draw(6, 7, 13), draw(6, 8, 9, 10))
    padding = [(draw(1, 0, 2), draw(1, 0, 2)) for _ in sides]
    outputs = math.prod(side + sum(pad) - 2 for side, pad in zip(sides, padding, strict=True))
    batch = math.ceil(winograd.SHORTEST_SUM / outputs) + draw(0, 1, 4)
    x, w = (
        dnn.TensorSpec.packed(shape, dtype, draw(*dnn.Layout))
        for shape in [(batch, channels, *sides), (draw(16, 19), channels, 3, 3)]
    )
    conv = dnn.ConvolutionDescriptor(padding, flip_filter=draw(False, True))
    problem = convolution_problem(dnn.get_backend("reference"), method, x, w, conv)
    case = Case(problem, data=draw("normal", "integers"), seed=draw(*range(9)))
    with pytest.MonkeyPatch.context() as patch:
        right = check(cut_small(patch, case, draw(1, 3, 9)), case)
    assert "winograd" in right
    assert ("gemm_transposed" in right) == (method == "convolve_backward_data")


@pytest.mark.parametrize("method", CONVOLUTIONS)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_depthwise_conforms(method, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    dtype, axes = draw("float32", "float64", "float16", "bfloat16"), range(draw(2, 1, 3))
    shapes = (draw(1, 3), 17, *(draw(5, 6) for _ in axes)), (17, 1, *(draw(3, 1, 2) for _ in axes))
    x, w = (dnn.TensorSpec.packed(shape, dtype, draw(*dnn.Layout)) for shape in shapes)
    conv = dnn.ConvolutionDescriptor(
        [(draw(1, 0, 3), draw(1, 0)) for _ in axes],
        stride=[draw(1, 1, 2) for _ in axes],
        dilation=draw(1, 2),
        groups=17,
        flip_filter=draw(False, True),
    )
    problem = convolution_problem(dnn.get_backend("reference"), method, x, w, conv)
    if method == "convolve_backward_filter":
        problem = attrs.evolve(problem, accumulate=draw(False, True))
    case = Case(problem, data=draw("normal", "integers", "non_finite"))
    with pytest.MonkeyPatch.context() as patch:
        assert "depthwise" in check(cut_small(patch, case, draw(1, 3, 9)), case)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize("method", CONVOLUTIONS)
def test_a_non_finite_value_reaches_no_further_than_in_the_formula(
    reference, method, operand, poison, dtype
):
    x, w = dnn.TensorSpec((2, 16, 9, 9), dtype), dnn.TensorSpec((16, 16, 3, 3), dtype)
    problem = convolution_problem(reference, method, x, w, dnn.ConvolutionDescriptor(1))
    inputs = [randn(*each.shape).astype(each.dtype) for each in problem.inputs]
    inputs[operand][0, 0, 0, 0] = poison
    names = [runner.name for runner in reference.runners(problem)]
    finite = {
        name: np.isfinite(get(reference.plan(problem, algorithm=name)(*inputs))) for name in names
    }
    assert "winograd" in names
    for name in names:
        assert_array_equal(finite[name], finite["direct"], name)


def test_find_has_a_choice_but_immediate_mode_stays_exact(reference):
    x, w, conv = spec(4, 32, 40, 40), spec(32, 32, 3, 3), dnn.ConvolutionDescriptor(1)
    problem = convolution_problem(reference, "convolve_backward_data", x, w, conv)
    names = [runner.name for runner in reference.runners(problem)]
    assert names[:4] == ["gemm_transposed", "gemm", "gemm_large_tiles", "winograd"]


@pytest.mark.parametrize("method", CONVOLUTIONS)
def test_scratch_does_not_grow_with_the_batch(reference, method):
    def needs(batch):
        x, w, conv = spec(batch, 32, 28, 28), spec(32, 32, 3, 3), dnn.ConvolutionDescriptor(1)
        runners = reference.runners(convolution_problem(reference, method, x, w, conv))
        return {r.name: r.scratch_bytes for r in runners if r.name.startswith(("gemm", "wino"))}

    assert needs(100) == needs(1000) != {}


class TestThreads:
    @pytest.mark.parametrize(
        ("blas", "openmp", "count"),
        [("", "", 3), ("1", "2", 1), ("0", "2,1", 2), ("many", "", 3), ("64", "", 3)],
    )
    def test_they_follow_the_variables_of_blas(self, monkeypatch, blas, openmp, count):
        monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2})
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", blas)
        monkeypatch.setenv("OMP_NUM_THREADS", openmp)
        assert threads.thread_count() == count

    def test_their_number_changes_no_bit(self, reference, monkeypatch):
        x, norm = randn(8, 4, 256, 256), dnn.BatchNorm(randn(4), randn(4))
        results = []
        for count in 1, 4:
            monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
            results.append([get(t).tobytes() for t in reference.batch_norm_training(x, norm)])
        assert results[0] == results[1]

    def test_a_helper_has_the_callers_settings_and_its_error_is_the_callers(self, monkeypatch):
        monkeypatch.setattr(threads, "thread_count", lambda: 2)
        both, before = threading.Barrier(2, timeout=30), threading.enumerate()

        def work(_):
            both.wait()
            if threading.current_thread() not in before:
                np.log(np.zeros(1))

        with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
            threads.in_threads(work, [0, 1])
        assert set(threading.enumerate()) <= set(before)

    def test_the_caller_works_alone_when_none_can_start(self, monkeypatch):
        def refuse(_):
            raise RuntimeError("can't start new thread")

        monkeypatch.setattr(threads, "thread_count", lambda: 4)
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert threads.in_threads(abs, [-1, -2, -3]) == [1, 2, 3]


def test_a_launch_leaves_numpys_settings_alone(reference):
    before = np.getbufsize(), np.geterr()
    reference.activate(randn(4), "relu")
    assert (np.getbufsize(), np.geterr()) == before


@pytest.mark.parametrize("layout", list(dnn.Layout))
def test_batch_norm_keeps_its_digits_over_a_million_values(reference, layout):
    x = reference.device.to_device(1000 + randn(16, 2, 256, 256), layout=layout)
    norm = dnn.BatchNorm(np.ones(2, np.float32), np.zeros(2, np.float32))
    got, want = (reference.batch_norm_training(x, norm, algorithm=a) for a in ("numpy", "direct"))
    for name in "saved_mean", "saved_inv_std":
        assert_allclose(get(getattr(got, name)), get(getattr(want, name)), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("layout", list(dnn.Layout))
def test_batch_norm_sums_a_few_repeated_values_without_drift(reference, layout, dtype):
    """Their roundings do not cancel, as those of random values do."""
    x, parameter = spec(1, 2, 65537, 1, dtype=dtype, layout=layout), spec(2, dtype=dtype)
    problem = reference.problem("batch_norm_training", x, dnn.BatchNorm(parameter, parameter))
    assert check(reference, Case(problem, data="integers", seed=1))["numpy"] < 0.25


def test_ctc_keeps_paths_that_are_far_too_unlikely_for_float64(reference):
    logits, rng = 300 * randn(40, 3, 5).astype(np.float64), np.random.default_rng(0)
    targets = rng.integers(1, 5, (3, 12)), [12, 7, 0], [40, 31, 9]
    got, want = (reference.ctc_loss(logits, *targets, algorithm=a) for a in ("numpy", "direct"))
    assert get(want.loss).min() > 745
    assert_allclose(get(got.loss), get(want.loss), rtol=1e-13)
    assert_allclose(get(got.gradient), get(want.gradient), atol=1e-10)


@pytest.mark.parametrize("setting", ["stride", "dilation"])
def test_a_step_that_is_never_taken_may_be_huge(reference, setting):
    x, conv = randn(1, 1, 2, 2**21 + 8), dnn.ConvolutionDescriptor(**{setting: (2**40, 1)})
    y = get(reference.convolve(x, np.ones((1, 1, 1, 1), np.float32), conv, algorithm="gemm"))
    assert_array_equal(y, x[:, :, :1] if setting == "stride" else x)


@pytest.mark.parametrize("algorithm", ["lstm", "numpy", "direct"])
def test_a_nan_does_not_reach_the_gradient_past_a_length(reference, algorithm):
    rnn, x = dnn.RnnDescriptor("lstm", 1, 1), np.array([np.nan, 0]).reshape(2, 1, 1)
    params = np.ones(rnn.parameter_count)
    forward = reference.rnn_forward(x, params, rnn, lengths=[1], training=True, algorithm=algorithm)
    assert_array_equal(get(reference.rnn_backward(x, params, rnn, forward, np.ones_like(x)).dx), x)


def test_a_filter_is_not_transposed_to_multiply_mostly_padding(reference):
    x, w, conv = spec(8, 32, 2100), spec(32, 32, 3), dnn.ConvolutionDescriptor(dilation=1024)
    problem = convolution_problem(reference, "convolve_backward_data", x, w, conv)
    assert reference.plan(problem).algorithm == "gemm"


@pytest.mark.parametrize("layout", dnn.Layout)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_uneven_shares_of_a_batch_conform(monkeypatch, reference, dtype, layout):
    conv = dnn.ConvolutionDescriptor(1, groups=2)
    x, w = (dnn.TensorSpec.packed(s, dtype, layout) for s in [(5, 32, 6, 7), (32, 16, 3, 3)])
    problems = [convolution_problem(reference, method, x, w, conv) for method in CONVOLUTIONS]
    problems.append(
        reference.problem("convolve_backward_filter", x, x, conv, w.shape, accumulate=True)
    )
    for case in map(Case, problems):
        assert "gemm_in_threads" in check(cut_small(monkeypatch, case, 3), case)


@pytest.fixture
def three_blas_threads():
    with threadpoolctl.threadpool_limits(3):
        if "openblas" not in np.show_config("dicts")["Build Dependencies"]["blas"]["name"]:
            pytest.skip("NumPy's BLAS is not known to be OpenBLAS")
        yield


def test_blas_gets_its_threads_back_even_after_an_error(three_blas_threads, monkeypatch):
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread()])
    with contextlib.suppress(KeyError), blas.single_threaded() as lent:
        within = lent, blas.thread_count()
        raise KeyError
    assert (within, blas.thread_count()) == ((3, 1), 3)


def test_blas_is_left_alone_while_another_thread_could_be_using_it(three_blas_threads):
    def borrow():
        with blas.single_threaded() as lent:
            return lent, blas.thread_count()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(borrow).result() == borrow() == (1, 3)


def test_another_thread_can_limit_blas_afterwards(monkeypatch):
    def limit():
        with threadpoolctl.threadpool_limits(3):
            return blas.thread_count()

    monkeypatch.setattr(blas, "_is_only_thread", lambda: True)
    expected = limit()
    with blas.single_threaded():
        pass
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(limit).result() == expected


@pytest.mark.parametrize(
    ("loaded", "chosen"),
    [
        (["/site/scipy.libs/openblas", "/usr/lib/mkl", "/site/numpy.libs/openblas"], 2),
        (["/site/scipy.libs/openblas", "/usr/lib/openblas"], 1),
        (["/site/scipy.libs/openblas", "/usr/lib/mkl"], None),
        (["/usr/lib/openblas", "/usr/lib/mkl"], None),
        ([], None),
    ],
)
def test_only_numpys_own_openblas_is_controlled(monkeypatch, loaded, chosen):
    controller = threadpoolctl.ThreadpoolController()
    controller.lib_controllers = libraries = [
        SimpleNamespace(filepath=path, user_api="blas", internal_api=path.rpartition("/")[2])
        for path in loaded
    ]
    monkeypatch.setattr(blas, "ThreadpoolController", lambda: controller)
    if chosen is None:
        assert blas._find_openblas() is None
    else:
        assert blas._find_openblas().lib_controllers == [libraries[chosen]]


@pytest.fixture
def shared(monkeypatch, reference):
    """A problem whose batch is shared between two threads."""
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    monkeypatch.setattr(blas, "thread_count", lambda: 2)
    conv = dnn.ConvolutionDescriptor(1)
    return reference.problem("convolve", spec(8, 32, 28, 28), spec(32, 32, 3, 3), conv)


@pytest.mark.parametrize(
    ("settings", "algorithm"),
    [
        ({}, "gemm_in_threads"),
        ({"deterministic": True}, "gemm"),
        ({"denied_algorithms": ["gemm", "gemm_large_tiles"]}, "winograd"),
    ],
)
def test_shares_obey_the_settings(shared, settings, algorithm):
    support = dnn.get_backend("reference", config=dnn.Config(**settings))
    assert support.plan(shared).algorithm == algorithm


@pytest.mark.parametrize("method", ["convolve", "fused_convolve"])
def test_scratch_that_serves_a_small_batch_serves_a_shared_one(reference, shared, method):
    x, w = randn(*shared.x.shape), randn(*shared.w.shape)
    rest = w, dnn.ConvolutionDescriptor(1)
    options = {"activation": "relu"} if method == "fused_convolve" else {}
    support = dnn.get_backend("reference", config=dnn.Config())
    small, large = (support.plan(support.problem(method, a, *rest, **options)) for a in (x[:7], x))
    assert small.scratch_bytes < large.scratch_bytes

    scratch = support.device.empty((small.scratch_bytes,), "uint8")
    with pytest.warns(RuntimeWarning, match="scratch has"):
        assert_allclose(get(large(x, w, scratch=scratch)), get(large(x, w)), atol=1e-3)


@pytest.mark.parametrize("layout", dnn.Layout)
@pytest.mark.parametrize("side", [7, 56, 70])
@pytest.mark.parametrize(("mean", "spread"), [(0, 3e18), (0, 1e25), (2.0**123, 0)])
def test_batch_norms_sums_outgrow_float32(reference, layout, side, mean, spread):
    x = reference.device.to_device(
        randn(2, 2, side, side) * spread + mean, layout=layout, dtype="float32"
    )
    norm = dnn.BatchNorm(np.ones(2, np.float32), np.zeros(2, np.float32))
    fast, exact = (reference.batch_norm_training(x, norm, algorithm=a) for a in ("numpy", "direct"))
    assert_allclose(get(fast.saved_inv_std), get(exact.saved_inv_std), rtol=1e-5)
    assert_allclose(get(fast.y), get(exact.y), atol=1e-5)
