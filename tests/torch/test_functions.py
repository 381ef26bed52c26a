"""The adapter's functions: their gradients, and their contracts with `torch.library`."""

import pytest

import dnnbackend as dnn
from tests.frameworks import NO_TORCH

torch = pytest.importorskip("torch", reason=NO_TORCH)
ours = pytest.importorskip("dnnbackend.torch")
F = torch.nn.functional

LSTM = dnn.RnnDescriptor("lstm", 2, 3, 2, bidirectional=True, projection_size=2)
GRU = dnn.RnnDescriptor("gru", 2, 2, 2, dropout=0.3)
IMAGE, FILTER = (2, 2, 5, 4), (4, 2, 3, 2)
TARGETS = torch.tensor([[1, 1], [2, 0]]), [5, 3], [2, 1]


def frozen_norm(function):
    return lambda x, w, b: function(x, torch.ones_like(w), torch.full_like(w, 2), w, b)


def gru_with_dropout(x, params):
    torch.manual_seed(1)
    return ours.rnn(x, params, GRU, training=True)[:2]


# Our function, PyTorch's where it has one, and the operands' shapes.
CASES = {
    "convolve": (
        lambda x, w, b: ours.convolve(x, w, b, (2, 1), 1, (1, 2)),
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), 1, (1, 2)),
        [IMAGE, FILTER, (4,)],
    ),
    "convolve_same_grouped": (
        lambda x, w: ours.convolve(x, w, padding="same", groups=2),
        lambda x, w: F.conv1d(F.pad(x, (1, 2)), w, groups=2),
        [(2, 2, 5), (4, 1, 4)],
    ),
    "transposed": (
        lambda x, w, b: ours.convolve_transposed(x, w, b, 2, 1, 1),
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1),
        [(1, 4, 3, 2), FILTER, (2,)],
    ),
    "fused_relu": (
        lambda x, w, b, s: ours.fused_convolve(x, w, b, side_input=s, activation="relu"),
        lambda x, w, b, s: (F.conv2d(x, w, b) + s).relu(),
        [IMAGE, FILTER, (4,), (2, 4, 3, 3)],
    ),
    "fused_elu": (
        lambda x, w, b: ours.fused_convolve(x, w, b, activation="elu"),
        lambda x, w, b: F.elu(F.conv2d(x, w, b)),
        [IMAGE, FILTER, (4,)],
    ),
    "batch_norm": (
        lambda x, w, b, s: ours.batch_norm(
            x, None, None, w, b, True, side_input=s, activation="relu"
        ),
        lambda x, w, b, s: (F.batch_norm(x, None, None, w, b, True) + s).relu(),
        [IMAGE, (2,), (2,), IMAGE],
    ),
    "frozen_norm": (frozen_norm(ours.batch_norm), frozen_norm(F.batch_norm), [IMAGE, (2,), (2,)]),
    "max_pool": (
        lambda x: ours.pool(x, "max", 3, 2, 1, True),
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        [IMAGE],
    ),
    "average_pool": (
        lambda x: ours.pool(x, "average", 2, None, 1, True),
        lambda x: F.avg_pool2d(x, 2, None, 1, True, False),
        [IMAGE],
    ),
    "lrn": (lambda x: ours.lrn(x, 3, 0.5), lambda x: F.local_response_norm(x, 3, 0.5), [IMAGE]),
    "ctc": (
        lambda x: ours.ctc_loss(x, *TARGETS),
        lambda x: F.ctc_loss(x.log_softmax(2), *TARGETS),
        [(5, 2, 3)],
    ),
    "lstm": (
        lambda x, params, h, c: ours.rnn(x, params, LSTM, h, c, lengths=[2, 3]),
        None,
        [(3, 2, 2), (LSTM.parameter_count,), (4, 2, 2), (4, 2, 3)],
    ),
    "gru_dropout": (gru_with_dropout, None, [(3, 2, 2), (GRU.parameter_count,)]),
}


def operands(name, place):
    torch.manual_seed(0)
    return [torch.randn(s, dtype=torch.float64).to(place).requires_grad_() for s in CASES[name][2]]


def with_gradients(function, inputs):
    results = function(*inputs)
    results = [results] if torch.is_tensor(results) else results
    return *results, *torch.autograd.grad(sum(each.sin().sum() for each in results), inputs)


@pytest.mark.parametrize("name", CASES)
def test_gradcheck(place, name):
    # Vendors' kernels may add in any order. The slow mode takes two launches for each parameter.
    options = {"nondet_tol": 1e-12, "fast_mode": name == "lstm"}
    assert torch.autograd.gradcheck(CASES[name][0], operands(name, place), **options)


@pytest.mark.parametrize("name", ["convolve", "transposed"])
def test_convolution_has_second_derivatives(place, name):
    options = {"nondet_tol": 1e-12, "fast_mode": True}
    assert torch.autograd.gradgradcheck(CASES[name][0], operands(name, place), **options)


@pytest.mark.parametrize("name", ["fused_relu", "batch_norm", "max_pool", "lrn", "ctc", "lstm"])
def test_missing_derivatives_raise_and_are_not_taken_for_zero(name):
    function, (x, *others) = CASES[name][0], operands(name, "cpu")
    y = function(x.sin(), *others)
    [gradient] = torch.autograd.grad((y[0] if name == "lstm" else y).sum(), x, create_graph=True)
    with pytest.raises(dnn.UnsupportedError, match=r"no second derivative.*revert") as caught:
        gradient.square().sum().backward()
    assert isinstance(caught.value, RuntimeError)
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(dnn.UnsupportedError, match="forward-mode"),
    ):
        function(x.detach(), *others)


def test_ctc_takes_lengths_of_any_shape():
    [x], (labels, *lengths) = operands("ctc", "cpu"), TARGETS
    columns = [torch.tensor(each)[:, None] for each in lengths]
    assert torch.equal(ours.ctc_loss(x, labels, *columns), ours.ctc_loss(x, *TARGETS))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[1]])
def test_values_and_gradients_are_pytorchs(place, name):
    function, stock, _ = CASES[name]
    got = with_gradients(function, operands(name, place))
    torch.testing.assert_close(
        got, with_gradients(stock, operands(name, "cpu")), check_device=False
    )


@pytest.mark.parametrize("name", [name for name in CASES if name != "gru_dropout"])
def test_compiles_without_a_graph_break(place, name):
    function, inputs = CASES[name][0], operands(name, place)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(function, inputs))


@pytest.mark.parametrize("activation", list(map(str, dnn.ActivationMode)))
def test_a_fusion_has_each_activations_slope(place, activation):
    x = torch.linspace(-7.1, 7.2, 9, dtype=torch.float64, device=place).view(1, 1, 9)
    x = x.abs() if activation in ("log", "sqrt") else x
    w = torch.ones_like(x[..., :1])
    assert torch.autograd.gradcheck(
        lambda x: ours.fused_convolve(x, w, activation=activation), x.requires_grad_()
    )


def test_a_reserve_lives_as_long_as_autograd_needs_it(place):
    from dnnbackend.torch.recurrent import _forwards

    inputs, before = operands("gru_dropout", place), set(_forwards)
    y = gru_with_dropout(*inputs)[0]
    assert len(_forwards.keys() - before) == 1
    expected = torch.autograd.grad(y.sum(), inputs)
    assert not _forwards.keys() - before
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        y = gru_with_dropout(*inputs)[0]
    assert not _forwards.keys() - before
    torch.testing.assert_close(torch.autograd.grad(y.sum(), inputs), expected)


def test_bad_calls_raise_the_librarys_errors(place):
    x, w = torch.ones(1, 2, 3, 3, device=place), torch.ones(1, 2, 3, 3, device=place)
    for call in [
        lambda: ours.convolve(x, w.double()),
        lambda: ours.convolve(x.long(), w.long()),
        lambda: ours.convolve(x, w, dilation=3),
        lambda: ours.convolve(x, w, padding="full"),
        lambda: ours.convolve(x, w, stride=(1, 1, 1)),
        lambda: ours.convolve_transposed(x, w.transpose(0, 1), padding=4),
        lambda: ours.convolve_transposed(x, w.transpose(0, 1), stride=2, output_padding=2),
        lambda: ours.pool(x, "median", 2),
        lambda: ours.pool(x, "max", 2, 0),
        lambda: ours.batch_norm(x, None, None),
    ]:
        with pytest.raises(dnn.InvalidArgumentError):
            call()
    with pytest.raises(dnn.CaptureError), ours.backend_for(place).device.capture():
        ours.convolve(x, w)


def test_settings_reach_the_backend():
    try:
        ours.configure(scratch_limit="1MiB")
        torch.use_deterministic_algorithms(True)
        config = ours.backend_for("cpu").config
    finally:
        torch.use_deterministic_algorithms(False)
        ours.configure()
    assert (config.scratch_limit, config.deterministic) == (1 << 20, True)
    with pytest.raises(dnn.ConfigError):
        ours.configure(device=1)
