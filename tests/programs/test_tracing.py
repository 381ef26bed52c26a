"""What a compiled function may do, and the errors for what it may not."""

import numpy as np
import pytest

import dnnbackend as dnn
from tests.backends import Narrow
from tests.compatibility.released import Released
from tests.helpers import put, spec
from tests.programs.networks import (
    CONV,
    SHAPE,
    assert_same,
    checked,
    drawn,
    drawn_norm,
    operations_of,
    residual_block,
)


def test_the_function_is_called_once_and_a_spec_is_example_enough(reference):
    seen = []
    program = reference.compile(lambda x: seen.append(x) or reference.activate(x, "relu"), spec(2))
    for _ in range(2):
        assert program(put(reference, [-1, 2])).numpy().tolist() == [0, 2]
    assert [(each.shape, each.device) for each in seen] == [((2,), reference.device)]
    assert program.arguments == program.results == (spec(2),)


def test_results_keep_their_nesting_and_each_has_memory_of_its_own(support):
    x, constant = drawn(support, 2, 4), drawn(support, 3)

    def function(x):
        trained = support.layer_norm_training(x, rms=True)
        return {"norm": trained, "rest": [trained.y, (x, constant), trained.y[:, ::2], None]}

    results = checked(support, function, x)(x)
    assert results["norm"].saved_mean is None
    again, (argument, copy), part, nothing = results["rest"]
    assert nothing is None
    tensors = x, constant, results["norm"].y, again, argument, copy, part
    assert len({each.memory for each in tensors}) == len(tensors)


def test_arguments_may_be_written(support):
    def step(total, x):
        support.elementwise("add", total[1:], x, out=total[1:])

    total, x = put(support, [1, 2, 3]), put(support, [10, 20])
    program = support.compile(step, total, x)
    assert [program(total, x), program(total, x)] == [None, None]
    assert total.numpy().tolist() == [1, 22, 43]


def test_a_function_may_allocate_and_call_plans(support):
    plan = support.plan(support.problem("activate", spec(2, 4), "relu"))

    def function(x):
        y = support.device.full((4, 4), 7, "float32")
        plan(x, y[:2])
        return y, plan(x)

    checked(support, function, drawn(support, 2, 4))


def test_a_training_step_compiles(support):
    pooling = dnn.PoolingDescriptor("max", 2)

    def step(x, w, dw, *norm):
        norm, product = dnn.BatchNorm(*norm), support.convolve(x, w, CONV)
        y, *saved = support.batch_norm_training(product, norm)
        pooled, reserve = support.pool_training(y, pooling)
        dy = support.pool_backward(y, pooled, pooled, pooling, reserve=reserve)
        dproduct = support.batch_norm_backward(product, dy, norm, *saved).dx
        support.convolve_backward_filter(x, dproduct, CONV, w.shape, accumulate=True, out=dw)
        return pooled

    def state():
        norm, w = drawn_norm(support, 4), drawn(support, 4, 4, 3, 3, seed=1)
        vectors = norm.scale, norm.offset, norm.mean, norm.variance
        return drawn(support, *SHAPE), w, put(support, 1, w.shape), *vectors

    ours, eager = state(), state()
    program = support.compile(step, *ours)
    for _ in range(2):
        assert_same([program(*ours), ours], [step(*eager), eager])


def test_a_recurrent_layer_passes_its_reserve_inside_a_program(support):
    rnn = dnn.RnnDescriptor("lstm", 3, 4)
    params = drawn(support, rnn.parameter_count)

    def step(x):
        forward = support.rnn_forward(x, params, rnn, training=True)
        gradients = support.rnn_backward(x, params, rnn, forward, forward.y)
        return forward.y, gradients.dx, gradients.dparams

    program = checked(support, step, drawn(support, 5, 2, 3))
    other = drawn(support, 5, 2, 3, seed=1)
    assert_same(program(other), step(other))


def test_empty_tensors_compile(support):
    x = support.device.empty((0, *SHAPE[1:]), "float32")
    assert checked(support, residual_block(support)[0], x)(x).shape == (0, 4, 3, 3)


def test_a_plug_in_gets_lowerings_for_the_steps_that_it_lacks():
    narrow = Narrow(dnn.Config())
    w, bias = drawn(narrow, 3, 4, 3, 3), drawn(narrow, 3)
    x = drawn(narrow, *SHAPE)
    program = checked(narrow, lambda x: narrow.bias_add(narrow.convolve(x, w, CONV), bias), x)
    assert "by plain" in program.explain()


@pytest.mark.parametrize("freeze", [True, False])
def test_a_released_plug_in_with_its_own_device_runs_programs(freeze):
    plug_in = Released(dnn.Config())
    program = checked(plug_in, residual_block(plug_in)[0], drawn(plug_in, *SHAPE), freeze=freeze)
    assert operations_of(program)[-2:] == ["fused_convolve", "pool"]


def test_what_the_backend_cannot_run_fails_in_compile():
    narrow = Narrow(dnn.Config())
    with pytest.raises(dnn.UnsupportedError, match="lrn"):
        narrow.compile(lambda x: narrow.lrn(x, dnn.LrnDescriptor(3)), spec(*SHAPE))


@pytest.mark.parametrize("read", [np.asarray, np.from_dlpack, float, lambda x: x.numpy()])
def test_reading_a_symbolic_tensor_says_why_it_cannot(reference, read):
    with pytest.raises(dnn.InvalidArgumentError, match="a symbolic tensor has no values"):
        reference.compile(read, spec(1))


def refused_functions(support):
    constant, norm, other = put(support, 1, SHAPE), drawn_norm(support, 4), support.with_config()
    rnn = dnn.RnnDescriptor("gru", 6, 2, num_layers=2, dropout=0.5)
    params, state = drawn(support, rnn.parameter_count), support.dropout_state(1)
    inner = support.compile(lambda x: support.activate(x, "relu"), constant)
    escaped = []
    support.compile(escaped.append, constant)
    stream = support.device.default_stream
    with support.device.capture() as graph:
        inner(constant)
    return [
        (lambda x: support.activate(x, "relu", out=constant), "would write y, which is a constant"),
        (lambda x: support.batch_norm_training(x, norm), "would write mean, which is a constant"),
        (lambda x: support.rnn_forward(x[0], params, rnn, lengths=[4] * 6), "cannot hold.*lengths"),
        (
            lambda x: support.rnn_forward(x[0], params, rnn, training=True, dropout_state=state),
            "cannot hold.*dropout",
        ),
        (lambda x: support.ctc_loss(x[0], [[1]] * 6, [1] * 6, [4] * 6), "call ctc_loss outside"),
        (lambda x: support.activate(x, "relu", stream=stream), "give stream= to the program"),
        (lambda x: other.activate(x, "relu"), "another backend object"),
        (lambda x: support.activate(escaped[0], "relu"), "from another compile"),
        (lambda x: support.softmax(x[:, :3], out=x[:, 1:]), "overlap"),
        (lambda x: support.convolve(x, constant[:, :3], CONV), "channels"),
        (lambda x: support.compile(inner, x), "cannot compile"),
        (inner, "cannot call a program"),
        (lambda x: graph.replay(), "cannot replay a graph"),
        (lambda x: support.device.capture().__enter__(), "cannot capture a graph"),
        (lambda x: support.activate(x, "relu", algorithm=["numpy"]), "algorithm must be"),
        (lambda x: (x, {x}), "result 1 is a set; a compiled function returns only tensors"),
        (None, "function must be callable"),
    ]


def test_what_a_program_cannot_hold_is_refused_and_leaves_the_backend_usable(reference):
    for function, message in refused_functions(reference):
        with pytest.raises(dnn.InvalidArgumentError, match=message):
            reference.compile(function, spec(*SHAPE))
    assert reference.activate(put(reference, [-1, 2]), "relu").numpy().tolist() == [0, 2]


def test_a_symbolic_tensor_is_refused_outside_its_function(reference):
    escaped = []
    reference.compile(escaped.append, spec(2))
    with pytest.raises(dnn.InvalidArgumentError, match="symbolic"):
        reference.activate(escaped[0], "relu")


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        ((2, 3), {}, "example 0"),
        (spec(2), {"freeze": "no"}, "freeze"),
        (spec(2), {"share": True}, "share"),
    ],
)
def test_bad_arguments_of_compile_are_named(reference, example, options, message):
    with pytest.raises(dnn.InvalidArgumentError, match=message):
        reference.compile(lambda x: x, example, **options)
