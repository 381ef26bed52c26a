"""What a planned call does besides enqueueing kernels: counted, since nothing can be timed."""

import gc
from collections import Counter
from functools import partial

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.binding import Owned
from tests.hipsim import control
from tests.rocm.helpers import need_opencl_convolutions, needs_simulator, norm, spec

pytestmark = [pytest.mark.backend("rocm"), needs_simulator]

X, W, CHANNEL, POOLED = spec(2, 4, 6, 6), spec(4, 4, 3, 3), spec(4), spec(2, 4, 3, 3)
LAST = spec(*X.shape, layout="channels_last")
CONV, NORM = dnn.ConvolutionDescriptor(padding=1), norm(4)
MAX, AVERAGE = dnn.PoolingDescriptor("max", 2), dnn.PoolingDescriptor("average", 2)
HEADS, LABELS, WEIGHTS = spec(1, 2, 5, 8), spec(2, 6, 6, dtype="int64"), spec(6, 6)
SUMS, GROUPED = spec(2, 4), spec(8, 4, 3)
LRN = dnn.LrnDescriptor(3)
TARGETS = {"labels": [1, 2, 2], "label_lengths": [2, 1], "input_lengths": [6, 4]}


def case(operation, algorithm, *arguments, costs=None, **keywords):
    """`costs` are those that cannot be avoided. docs/rocm.md gives the reason for each."""
    return pytest.param(
        operation, algorithm, arguments, keywords, costs or {}, id=f"{operation}-{algorithm}"
    )


def each(operation, algorithms, *arguments, **keywords):
    return [case(operation, name, *arguments, **keywords) for name in algorithms.split()]


CASES = [
    *each("convolve", "gemm_91 direct_85 other_layout im2col", X, W, CONV),
    *each("convolve_backward_data", "gemm_97 direct_86 im2col", X, W, CONV, X.shape),
    *each("convolve_backward_filter", "gemm_102 direct_87 im2col", X, X, CONV, W.shape),
    case("convolve_backward_bias", "kernel", X),
    case(
        "fused_convolve",
        "fusion_cbna",
        X,
        W,
        CONV,
        bias=CHANNEL,
        batch_norm=NORM,
        activation="relu",
    ),
    case("fused_convolve", "unfused", X, W, CONV, bias=CHANNEL, side_input=X, side_scale=2),
    *each("batch_norm_inference", "miopen kernel", X, NORM),
    *each("batch_norm_training", "miopen kernel", X, NORM),
    *each("batch_norm_backward", "miopen kernel", X, X, NORM, CHANNEL, CHANNEL),
    case("batch_norm_inference", "fusion_na", X, NORM, activation="relu"),
    case("batch_norm_training", "fusion_na", X, NORM, activation="relu"),
    case("batch_norm_backward", "fusion_na", X, X, NORM, CHANNEL, CHANNEL, y=X, activation="relu"),
    *each("pool", "miopen kernel", X, MAX),
    *each("pool_training", "miopen kernel", X, MAX),
    *each("pool_backward", "miopen kernel", X, POOLED, POOLED, AVERAGE),
    case("pool_backward", "recomputed_indices", X, POOLED, POOLED, MAX),
    *each("lrn", "miopen kernel", X, LRN),
    *each("lrn_backward", "miopen kernel", X, X, X, LRN),
    *each("activate", "miopen kernel", X, "tanh"),
    *each("activate_backward", "miopen kernel", X, X, X, "tanh"),
    case("ctc_loss", "kernel", spec(6, 2, 4), **TARGETS, costs={"uploads": 1}),
    case("elementwise", "kernel", "add", X, X, b_scale=2),
    case("transform", "kernel", X, layout="channels_last"),
    *each("matmul", "rocblas as_convolution kernel", spec(3, 4), spec(4, 5)),
    case("bias_add", "composed", X, CHANNEL),
    case("concatenate", "composed", [X, X]),
    case("pad", "composed", X, 1, value=3),
    case("slice", "composed", X, 1),
    case("separable_convolve", "composed", X, spec(4, 1, 3, 3), spec(4, 4, 1, 1), CONV),
    case("convolve_quantized", "composed", X, spec(*W.shape, dtype="int8"), CHANNEL, CONV),
    case("matmul_quantized", "composed", spec(3, 4), spec(4, 5, dtype="int8"), spec(5)),
    case("pad", "kernel", X, 1, mode="reflect"),
    case("pad_backward", "kernel", X, 1, mode="reflect"),
    case("elementwise_backward", "kernel", "divide", X, X, X),
    *each("softmax", "miopen kernel decomposed", X, 1),
    *each("softmax_backward", "miopen kernel", X, X, 1),
    *each("cross_entropy", "kernel decomposed", X, LABELS),
    case("cross_entropy_backward", "kernel", X, LABELS, spec(2, 6, 6)),
    *each("layer_norm", "miopen kernel", X),
    *each("layer_norm_training", "miopen kernel", X),
    case("layer_norm_backward", "kernel", X, X, spec(6), spec(6)),
    *each("group_norm", "miopen kernel", GROUPED, 4),
    *each("group_norm_training", "miopen kernel", GROUPED, 4),
    case("group_norm_backward", "kernel", X, X, 2, CHANNEL, CHANNEL, activation="silu"),
    *each("reduce", "miopen kernel", "sum", X, (2, 3)),
    case("reduce_backward", "kernel", "max", X, SUMS, SUMS, (2, 3)),
    case("linear", "unfused", X, WEIGHTS, bias=spec(6), activation="gelu"),
    case("linear_training", "unfused", X, WEIGHTS, activation="gelu"),
    case("linear_backward", "unfused", X, WEIGHTS, X, bias=spec(6), activation="gelu"),
    *each("attention", "kernel query_blocks", HEADS, HEADS, HEADS, causal=True),
    case("attention_training", "kernel", HEADS, HEADS, HEADS),
    case("attention_backward", "recomputed_log_sum", *[HEADS] * 5),
    case("convolve_transposed", "unfused", X, W, CONV, bias=CHANNEL),
    case("convolve_transposed_training", "unfused", X, W, CONV, activation="relu"),
    case("convolve_transposed_backward", "unfused", X, W, X, CONV, bias=CHANNEL),
    case("resize", "kernel", X, 9, "linear"),
    case("resize_backward", "kernel", X, POOLED.shape, "linear"),
    case("adaptive_pool", "kernel", X, "average", 4),
    case("adaptive_pool_training", "kernel", X, "max", 4),
    case("adaptive_pool_backward", "kernel", X, POOLED, POOLED, "average", 3),
    case("convolve", "as_2d", spec(2, 4, 6), spec(4, 4, 3), CONV),
    case("convolve", "asymmetric_pad", X, W, dnn.ConvolutionDescriptor([(0, 1)] * 2)),
    case("convolve", "flip_copy", X, W, dnn.ConvolutionDescriptor(1, flip_filter=True)),
    case("convolve", "packed_copies", LAST, W, CONV),
    case("convolve", "as_float32", *(s.like(dtype="float16") for s in (X, W)), CONV),
]

NETWORKS = {
    "tanh": (dnn.RnnDescriptor("tanh", 4, 3), 3),
    "lstm": (dnn.RnnDescriptor("lstm", 4, 3), 3),
    "gru-bidirectional": (dnn.RnnDescriptor("gru", 4, 3, bidirectional=True), 3),
    "lstm-dropout": (dnn.RnnDescriptor("lstm", 4, 3, num_layers=2, dropout=0.5), 3),
    # MIOpen spreads a long and deep one over streams of its own.
    "lstm-long": (dnn.RnnDescriptor("lstm", 3, 3, num_layers=2), 33),
}


@pytest.fixture
def fresh(support):
    """Another support, whose handle has compiled nothing."""
    gc.disable()  # what earlier tests left must not be freed, with a wait, amid a count
    try:
        with type(support)(dnn.Config()) as opened:
            yield opened
    finally:
        gc.enable()


@pytest.fixture
def costs_of(support, monkeypatch):
    """Runs a function and gives what it cost. A block is memory from the support's pool."""
    counts = Counter()

    def count(owner, method, name):
        original = getattr(owner, method)

        def counted(*arguments, **keywords):
            counts[name] += 1
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, method, counted)

    count(Owned, "__init__", "descriptors")
    count(type(support.allocator), "allocate", "blocks")
    count(type(support.device), "raw_upload", "uploads")

    def measure(function):
        counts.clear()
        before = control.counters()._asdict()
        function()
        changes = {name: n - before[name] for name, n in control.counters()._asdict().items()}
        del changes["queued"]
        assert changes.pop("launches")
        return {name: n for name, n in {**counts, **changes}.items() if n}

    return measure


def tensors(support, value):
    """The argument, with a tensor of ones for each spec."""
    match value:
        case dnn.TensorSpec():
            ones = numpy.ones(value.shape)
            return support.device.to_device(ones, dtype=value.dtype, layout=value.layout)
        case dnn.BatchNorm():
            return dnn.BatchNorm(*tensors(support, [value.scale] * 4))
        case list():
            return [tensors(support, each) for each in value]
    return value


def planned(support, plan, **values):
    """A launch that is given its outputs and scratch."""
    operands = tensors(support, list(plan.problem.operands.values()))
    return partial(plan, *operands, scratch=support.device.empty(plan.scratch_spec), **values)


def warm(costs_of, function):
    """The costs once the pool has the blocks, which then come at no cost from HIP."""
    function()
    costs = costs_of(function)
    costs.pop("blocks", None)
    return costs


def test_every_operation_has_a_case(support):
    tested = {each.values[0] for each in CASES} | {"rnn_forward", "rnn_backward"}
    assert tested == set(support.OPERATIONS)


@pytest.mark.parametrize(("operation", "algorithm", "arguments", "keywords", "costs"), CASES)
def test_a_call_only_enqueues(fresh, costs_of, operation, algorithm, arguments, keywords, costs):
    if algorithm == "fusion_cbna":
        need_opencl_convolutions(fresh)
    plan = fresh.plan(fresh.problem(operation, *arguments, **keywords), algorithm=algorithm)
    launch = planned(fresh, plan)
    assert [costs_of(launch), costs_of(launch)] == [costs, costs]  # even the first

    given = {name: tensors(fresh, value) for name, value in keywords.items()}
    method = partial(getattr(fresh, operation), *tensors(fresh, list(arguments)), **given)
    assert warm(costs_of, partial(method, algorithm=algorithm)) == costs
    with fresh.device.create_stream() as stream:
        assert warm(costs_of, partial(method, algorithm=algorithm, stream=stream)) == costs


def test_miopens_ctc_compiles_at_its_launch_and_waits(fresh, costs_of):
    """We wait once, and MIOpen for each of its five copies of labels and lengths."""
    logits, costs = tensors(fresh, spec(6, 2, 4)), {"uploads": 1, "waits": 6}
    launch = planned(
        fresh, fresh.plan(fresh.problem("ctc_loss", logits), algorithm="miopen"), **TARGETS
    )
    assert [costs_of(launch), costs_of(launch)] == [costs | {"live_modules": 2}, costs]
    assert warm(costs_of, partial(fresh.ctc_loss, logits, **TARGETS, algorithm="miopen")) == costs


def test_the_pooling_cache_costs_nothing(fresh, costs_of):
    x = tensors(fresh, X)

    def step():
        y = fresh.pool(x, MAX)
        fresh.pool_backward(x, y, y, MAX)

    step()  # the miss after which `pool` saves indices
    hits = fresh.pooling_cache.stats.hits
    assert warm(costs_of, step) == {}
    assert fresh.pooling_cache.stats.hits == hits + 2


@pytest.mark.parametrize("ragged", [False, True], ids=["whole", "ragged"])
@pytest.mark.parametrize("network", NETWORKS)
def test_an_rnn_only_uploads_the_order_of_its_rows(fresh, costs_of, network, ragged):
    rnn, steps = NETWORKS[network]
    x, params = tensors(fresh, [spec(steps, 3, rnn.input_size), spec(rnn.parameter_count)])
    values = {"lengths": [steps, 1, steps - 1]} if ragged else {}
    learning = {"training": True, "dropout_state": fresh.dropout_state(0), **values}
    result = fresh.rnn_forward(x, params, rnn, **learning)
    upload = {"uploads": 1}
    in_training = upload if ragged or rnn.dropout else {}
    passes = [
        ("rnn_forward", (), values, upload if ragged else {}, {}),
        ("rnn_forward", (), learning, in_training, {"blocks": 1}),  # a reserve is always new
        ("rnn_backward", (result, result.y), {}, in_training, {}),
    ]
    for operation, more, keywords, costs, reserve in passes:
        arguments = x, params, rnn, *more
        method = partial(getattr(fresh, operation), *arguments, **keywords)
        assert warm(costs_of, method) == costs
        launch = planned(fresh, fresh.plan(fresh.problem(operation, *arguments, **keywords)))
        assert costs_of(launch) == costs | reserve


def test_an_rnn_describes_each_number_of_running_sequences_once(fresh, costs_of):
    rnn, steps = NETWORKS["tanh"]
    problem = fresh.problem("rnn_forward", spec(steps, 3, 4), spec(rnn.parameter_count), rnn)
    launch = planned(fresh, fresh.plan(problem))
    created = [
        costs_of(partial(launch, lengths=lengths)).get("descriptors", 0)
        for lengths in ([3, 3, 3], [3, 3, 1], [3, 2, 1], [1, 0, 3])
    ]
    assert created == [0, 3, 3, 0]
