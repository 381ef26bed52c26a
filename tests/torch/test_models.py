"""Converted models against stock PyTorch."""

import copy
import os
import pickle

import pytest

import dnnbackend as dnn
from tests.frameworks import NO_TORCH, run_python

torch = pytest.importorskip("torch", reason=NO_TORCH)
ours = pytest.importorskip("dnnbackend.torch")
nn = torch.nn
pack = nn.utils.rnn.pack_padded_sequence


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def tensors_of(value):
    if torch.is_tensor(value):
        return [value]
    return [each for part in value if part is not None for each in tensors_of(part)]


def step(model, *inputs):
    """The outputs, gradients and buffers after one pass each way."""
    model.zero_grad()
    outputs = tensors_of(model(*inputs))
    sum(each.sin().sum() for each in outputs if each.is_floating_point()).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    # The next step changes the buffers in place, but makes new gradients.
    buffers = [each.clone() for each in model.buffers()]
    return [each.detach() for each in (*outputs, *gradients, *buffers)]


def errors(got, expected):
    """The relative error of each tensor."""
    pairs = [(a.double().cpu(), b.double().cpu()) for a, b in zip(got, expected, strict=True)]
    return torch.stack([torch.dist(a, b) / b.norm().clamp(min=1e-30) for a, b in pairs])


def both(model):
    return model, ours.convert(copy.deepcopy(model))


def small_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 8, 3),
    )


def test_resnet50_matches(place):
    from benchmarks.torch_resnet50 import TorchResNet50

    stock, converted = both(TorchResNet50().to(place, torch.float64))
    assert sum(type(m).__module__ == "dnnbackend.torch.modules" for m in converted.modules()) == 106
    size = 40 if place == "cpu" else 224
    x = torch.randn(2, 3, size, size, dtype=torch.float64, device=place)
    for training in True, False:
        results = [step(model.train(training), x) for model in (converted, stock)]
        assert errors(*results).max() < 1e-8


@pytest.mark.backend("cuda")
def test_resnet50_in_float32_is_as_near_the_truth_as_stock(place):
    from benchmarks.torch_resnet50 import TorchResNet50

    model = TorchResNet50().to(place, memory_format=torch.channels_last).train()
    x = torch.randn(8, 3, 224, 224, device=place)
    truth = step(copy.deepcopy(model).double(), x.double())
    stock, converted = (errors(step(each, x), truth) for each in both(model))
    # Rounding flips a few ReLUs, which moves the early gradients of either by far more than 1e-7.
    assert converted[0] < 3 * stock[0]
    assert converted.max() < 3 * stock.max()


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 16, 2, bidirectional=True)
        self.head, self.loss = nn.Linear(32, 5), nn.CTCLoss()

    def forward(self, x, lengths, labels, label_lengths):
        y, _ = self.lstm(pack(x, lengths, enforce_sorted=False))
        scores = self.head(nn.utils.rnn.pad_packed_sequence(y)[0]).log_softmax(2)
        return scores, self.loss(scores, labels, lengths, label_lengths)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
def test_lstm_with_ctc_matches(place, dtype, limit):
    x, labels = torch.randn(12, 3, 6).to(place, dtype), torch.randint(1, 5, (3, 4), device=place)
    inputs = x, torch.tensor([9, 12, 10]), labels, torch.tensor([4, 0, 3])
    stock, converted = both(Recogniser().to(place, dtype))
    assert errors(step(converted, *inputs), step(stock, *inputs)).max() < limit


MODULES = {
    "conv1d_unbatched": (lambda: nn.Conv1d(2, 3, 3, padding="same"), (2, 6)),
    "conv3d": (lambda: nn.Conv3d(2, 4, 2, (1, 2, 1), groups=2), (2, 2, 3, 4, 3)),
    "conv_empty_batch": (lambda: nn.Conv2d(2, 3, 1), (0, 2, 3, 3)),
    "conv_reflected": (lambda: nn.Conv2d(2, 3, 3, 2, (2, 1), padding_mode="reflect"), (2, 2, 4, 5)),
    "conv_circular": (lambda: nn.Conv1d(2, 3, 4, padding="same", padding_mode="circular"), (2, 6)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 4, 3, 2, 1, 1, groups=2), (2, 2, 3, 3)),
    "transposed_far": (lambda: nn.ConvTranspose2d(2, 2, 2, 2, 0, (1, 2), dilation=3), (2, 2, 3, 3)),
    "cumulative_norm": (lambda: nn.BatchNorm1d(3, momentum=None), (5, 3)),
    "bare_norm": (lambda: nn.BatchNorm3d(2, affine=False, track_running_stats=False), (2,) * 5),
    "max_pool1d": (lambda: nn.MaxPool1d(3, 2, 1, ceil_mode=True), (2, 8)),
    "dilated_pool": (lambda: nn.MaxPool2d(3, 2, 1, (2, 1), ceil_mode=True), (2, 2, 8, 5)),
    "average_pool": (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True), (2, 2, 6, 5)),
    "lrn": (lambda: nn.LocalResponseNorm(3, 0.5), (2, 4, 3)),
    "gru_batch_first": (lambda: nn.GRU(3, 4, 2, batch_first=True), (2, 5, 3)),
    "rnn_unbatched": (lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False), (5, 3)),
    "lstm_projected": (lambda: nn.LSTM(3, 4, bidirectional=True, proj_size=2), (5, 2, 3)),
}


@pytest.mark.parametrize("name", MODULES)
def test_each_module_matches(place, name):
    build, shape = MODULES[name]
    stock, converted = both(build().to(place, torch.float64))
    assert type(converted) is not type(stock)
    for training in True, True, isinstance(stock, nn.RNNBase):  # cuDNN's needs training mode
        x = torch.randn(shape, dtype=torch.float64, device=place)
        inputs = [x.clone().requires_grad_() for _ in range(2)]
        got, expected = (
            [*step(model.train(training), x), x.grad]
            for model, x in zip((converted, stock), inputs, strict=True)
        )
        torch.testing.assert_close(got, expected)


def test_initial_states_follow_a_packed_batchs_order(place):
    stock, converted = both(nn.LSTM(2, 3).to(place, torch.float64))
    x, h, c = (torch.randn(n, 3, m).to(place, torch.float64) for n, m in [(4, 2), (1, 3), (1, 3)])
    inputs = pack(x, [2, 4, 3], enforce_sorted=False), (h, c)
    torch.testing.assert_close(step(converted, *inputs), step(stock, *inputs))


def test_what_cannot_be_expressed_is_left_alone():
    hooked, patched = nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1)
    hooked.register_forward_hook(lambda *_: None)
    patched.forward = torch.relu
    model = nn.Sequential(
        *(hooked, patched, nn.Linear(1, 1), nn.LayerNorm(1), nn.GELU()),
        *(nn.AdaptiveAvgPool2d(1), nn.MaxPool2d(2, return_indices=True), nn.LazyConv2d(1, 1)),
        *(nn.AvgPool2d(2, divisor_override=3), nn.LocalResponseNorm(2), nn.SyncBatchNorm(1)),
    )
    before = list(map(type, model.modules()))
    assert list(map(type, ours.convert(model).modules())) == before
    stock, converted = both(nn.Conv1d(1, 1, 2, dtype=torch.complex64))
    x = torch.randn(1, 1, 4, dtype=torch.complex64)
    assert torch.equal(converted(x), stock(x))
    with pytest.raises(ValueError, match="more than 1 value"):
        ours.convert(nn.BatchNorm1d(2))(torch.ones(1, 2))


def test_attributes_changed_after_conversion_are_followed():
    x, results = torch.randn(1, 1, 5, 5), []
    for model in both(nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.MaxPool2d(2))):
        model[0].padding_mode, model[1].dilation = "circular", 2
        results.append(model(x))
    torch.testing.assert_close(*results)


# PyTorch's forward mode loads its rules with TorchScript.
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_function_transforms_give_pytorchs_derivatives():
    x, tangent = torch.randn(2, 2, 3, 8, 8)
    expected, got = (
        (
            torch.func.jvp(model, (x,), (tangent,)),
            torch.func.vjp(model, x)[1](torch.ones(2, 8, 2, 2)),
        )
        for model in both(small_network().eval())
    )
    torch.testing.assert_close(got, expected)


def test_a_training_call_leaves_an_earlier_frozen_calls_gradient_alone(place):
    stock, converted = both(nn.BatchNorm1d(2).to(place, torch.float64).eval())
    x = torch.randn(3, 2, dtype=torch.float64, device=place, requires_grad=True)
    y = converted(x)
    converted.train()(5 * x)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, stock(x))))


@pytest.mark.parametrize("training", [True, False])
def test_a_step_adds_no_fills_or_copies(training):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)
    model = ours.convert(nn.Sequential(*layers)).train(training)
    x, dy = torch.randn(2, 2, 6, 6), torch.randn(2, 4, 2, 2)
    version = model[1].running_mean._version
    with torch.profiler.profile() as profile, torch.set_grad_enabled(training):
        y = model(x)
        if training:
            torch.autograd.grad(y, list(model.parameters()), dy)
    called = {event.name.partition("::")[2] for event in profile.events()}
    assert "pool" in called
    assert not called & {"zero_", "fill_", "copy_", "cat", "sum"}
    assert (model[1].running_mean._version > version) == training


def test_a_16_bit_batch_norm_infers_like_pytorchs(place):
    stock = nn.BatchNorm2d(6).eval()
    for each in stock.weight, stock.bias, stock.running_mean, stock.running_var:
        nn.init.uniform_(each, 0.5, 2)
    stock, x = stock.to(place, torch.float16), torch.randn(2, 6, 3, 3).to(place, torch.float16)
    with torch.no_grad():
        torch.testing.assert_close(ours.convert(copy.deepcopy(stock))(x), stock(x))


def test_a_recurrent_result_may_be_overwritten_on_the_cpu():
    x = torch.randn(3, 2, 2, dtype=torch.float64, requires_grad=True)
    results = [model(x)[0].relu_() for model in both(nn.GRU(2, 3).double())]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


def test_an_lstm_needs_both_states():
    with pytest.raises(dnn.InvalidArgumentError, match="h0, c0"):
        ours.convert(nn.LSTM(2, 2))(torch.ones(3, 1, 2), (torch.ones(1, 1, 2),))


def test_parameters_keys_copies_and_pickles_survive():
    model = nn.ModuleDict({"images": small_network(), "sequences": Recogniser()})
    parameters, keys, text = list(map(id, model.parameters())), list(model.state_dict()), str(model)
    assert ours.convert(model) is model
    assert (list(map(id, model.parameters())), str(model)) == (parameters, text)
    x = torch.randn(2, 3, 8, 8)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert list(twin.state_dict()) == keys
        assert list(map(type, twin.modules())) == list(map(type, model.modules()))
        assert torch.equal(twin["images"](x), model["images"](x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(place, dtype):
    x = torch.randn(4, 3, 8, 8, device=place).to(memory_format=torch.channels_last)
    stock, converted = both(small_network().to(place))
    truth = step(copy.deepcopy(stock), x)
    with torch.autocast(place, dtype):
        got, expected = step(converted, x), step(stock, x)
        lstm = ours.convert(nn.LSTM(8, 4).to(place))
        y = lstm(x[0])[0]
        loss = ours.ctc_loss(y, torch.ones(8, 1, dtype=torch.int32), [3] * 8, [1] * 8)
    assert [each.dtype for each in got] == [each.dtype for each in expected]
    assert got[0].stride() == expected[0].stride()
    assert errors(got, truth).max() < 3 * errors(expected, truth).max()
    loss.backward()
    assert (y.dtype, loss.dtype, lstm.weight_hh_l0.grad.dtype) == (dtype, *[torch.float32] * 2)


def test_a_converted_model_compiles_whole_for_any_size(place):
    stock, converted = both(small_network().to(place, torch.float64))
    # On the CPU, Inductor needs a C++ compiler and many seconds.
    backend = "aot_eager" if place == "cpu" else "inductor"
    compiled = torch.compile(converted, fullgraph=True, dynamic=True, backend=backend)
    for size in 8, 11:
        x = torch.randn(2, 3, size, size, dtype=torch.float64, device=place)
        torch.testing.assert_close(step(compiled, x), step(stock, x))


def test_a_model_with_a_recurrent_module_compiles(place):
    stock, converted = both(nn.Sequential(nn.Linear(2, 3), nn.GRU(3, 2)).to(place, torch.float64))
    x = torch.randn(4, 2, 2, dtype=torch.float64, device=place)
    compiled = torch.compile(converted, backend="aot_eager")
    torch.testing.assert_close(step(compiled, x), step(stock, x))


@pytest.mark.backend("cuda")
def test_training_works_on_a_side_stream_and_in_pytorchs_graph(place):
    stock, converted = both(small_network().to(place, torch.float64))
    x, side = torch.randn(2, 3, 8, 8, dtype=torch.float64, device=place), torch.cuda.Stream()
    step(copy.deepcopy(converted), x)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        got = step(converted, x.normal_())
    side.synchronize()
    torch.testing.assert_close(got, step(stock, x))
    graph, other = torch.cuda.CUDAGraph(), x[:1].clone()
    with torch.cuda.graph(graph, stream=side):
        with pytest.raises(dnn.CaptureError, match="planning"):
            converted(other)
        got = step(converted, x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(got, step(stock, x))


@pytest.mark.backend("cuda")
def test_scratch_comes_from_pytorch(place):
    lstm, x = ours.convert(nn.LSTM(64, 64).to(place)), torch.randn(20, 8, 64, device=place)
    step(lstm, x)
    allocator = ours.backend_for(place).device.allocator
    allocator.reset_peak()
    before = allocator.current_bytes
    step(lstm, x)
    assert allocator.peak_bytes == before


def test_two_ranks_train_like_the_stock_model_and_share_their_tuning(tmp_path):
    settings = {"DNNBACKEND_TUNING_DIR": str(tmp_path), "DNNBACKEND_ALGORITHM_MODE": "find"}
    # The ranks fork from a launcher that has done their imports, which take most of the time.
    launcher = "import torch._dynamo, dnnbackend.torch, torch.distributed.run as run; run.main()"
    torchrun = ["-c", launcher, "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    environment = os.environ | settings | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    program = "--start-method", "fork", "--run-path", "tests/torch/train_ddp.py"
    output = run_python(*torchrun, *rendezvous, *program, env=environment, timeout=180).stdout
    assert output.count("matches the stock model") == 2
    assert any(path.is_file() for path in tmp_path.rglob("*"))
