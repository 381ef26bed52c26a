"""Converted models under PyTorch's tools, and on calls that only PyTorch runs."""

import io

import pytest

import dnnbackend as dnn
from tests.torch.test_models import both, nn, ours, small_network, step, torch

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)


class First(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.recurrent = recurrent

    def forward(self, x):
        return self.recurrent(x)[0]


IMAGE, STEPS = (2, 3, 8, 8), (5, 3, 4)
MODELS = {
    "network": (small_network, IMAGE),
    "same": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3, padding="same")), IMAGE),
    "transposed": (lambda: nn.Sequential(nn.ConvTranspose2d(3, 4, 3, 2)), IMAGE),
    "lstm": (lambda: First(nn.LSTM(4, 3)), STEPS),
}


def built(name, place="cpu"):
    make, shape = MODELS[name]
    torch.manual_seed(0)
    return *both(make().eval().to(place)), torch.randn(shape, device=place)


def operators_of(call):
    """The names of our operators that a call runs."""
    names = set()

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            names.add(str(function))
            return function(*arguments, **keywords or {})

    with Watching():
        call()
    return {name for name in names if name.startswith("dnnbackend")}


@pytest.mark.parametrize("name", MODELS)
def test_a_jit_trace_is_pytorchs_own(place, name):
    stock, converted, x = built(name, place)
    traced = torch.jit.trace(converted, x)
    assert "dnnbackend::" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(2 * x), stock(2 * x))
    assert operators_of(lambda: converted(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ours.pool(ours.convolve(x, w, padding="same"), "max", 2),
        lambda x, w: ours.convolve_transposed(x, w, stride=2),
    ],
)
def test_our_functions_can_be_traced(function):
    x, w = torch.randn(IMAGE), torch.randn(3, 3, 3, 3, requires_grad=True)
    torch.testing.assert_close(torch.jit.trace(function, (x, w))(2 * x, w), function(2 * x, w))


@pytest.mark.parametrize("name", MODELS)
def test_onnx_export_gives_the_stock_models_graph(name):
    onnx = pytest.importorskip("onnx")

    def nodes(model):
        torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False)
        return [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node]

    stock, converted, x = built(name)
    assert nodes(converted) == nodes(stock)


def test_the_newer_onnx_exporter_too():
    pytest.importorskip("onnxscript")
    _, converted, x = built("network")
    graph = torch.onnx.export(converted, (x,), dynamo=True, verbose=False).model_proto.graph
    assert [node.op_type for node in graph.node] == ["Conv", "MaxPool", "Relu", "Conv"]


@pytest.mark.parametrize("name", ["network", "lstm"])
@pytest.mark.parametrize("strict", [False, True])
def test_torch_export(name, strict):
    stock, converted, x = built(name)
    exported = torch.export.export(converted, (x,), strict=strict).module()
    torch.testing.assert_close(exported(x), stock(x))


@pytest.mark.parametrize("name", MODELS)
def test_an_fx_trace_keeps_the_converted_modules(name):
    stock, converted, x = built(name)
    traced = torch.fx.symbolic_trace(converted)
    torch.testing.assert_close(traced(x), stock(x))
    assert operators_of(lambda: traced(x)) == operators_of(lambda: converted(x))


def test_an_fx_trace_runs_a_hook_once():
    _, converted, x = built("same")
    converted[0].register_forward_hook(lambda module, given, y: 2 * y)
    torch.testing.assert_close(torch.fx.symbolic_trace(converted)(x), converted(x))


def gradient(model, x):
    return torch.autograd.grad(model(x.requires_grad_()).sum(), x)


@pytest.mark.parametrize("name", ["network", "lstm"])
def test_an_export_without_gradients_can_be_differentiated(name):
    stock, converted, x = built(name)
    with torch.no_grad():
        exported = torch.export.export(converted, (x,)).module()
    torch.testing.assert_close(gradient(exported, x), gradient(stock, x))


@pytest.mark.parametrize("name", ["network", "lstm"])
def test_a_vectorized_jacobian(name):
    stock, converted, x = built(name)
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(converted, x, vectorize=True), jacobian(stock, x))


def flops(model, x):
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        y = model(x.requires_grad_())
        forward = counter.get_total_flops()
        y.sum().backward()
    return forward, counter.get_total_flops()


@pytest.mark.parametrize("name", ["network", "same", "transposed"])
def test_the_flop_counter_gives_pytorchs_count(place, name):
    stock, converted, x = built(name, place)
    assert flops(converted, x) == flops(stock, x) > (0, 0)


def test_the_flop_counter_counts_a_recurrent_networks_products():
    _, converted, x = built("lstm")
    products = 2 * 5 * 3 * (4 * 3) * (4 + 3)  # T, N, the gates' rows, and their columns
    assert flops(converted, x) == (products, 3 * products)


def test_revert_lets_tools_find_the_stock_types():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.LSTM(4, 4)).eval()
    types, parameters = list(map(type, model)), list(model.parameters())
    assert ours.revert(ours.convert(model)) is model
    assert list(map(type, model)) == types
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    quantization = torch.ao.quantization
    assert type(quantization.fuse_modules(model, [["0", "1"]])[1]) is nn.Identity
    assert "quantized" in type(quantization.quantize_dynamic(model, {nn.LSTM})[2]).__module__


def test_revert_reaches_a_module_that_was_parametrized_since():
    model, x = ours.convert(nn.Conv2d(3, 4, 3)), torch.randn(IMAGE)
    expected = nn.utils.parametrizations.weight_norm(model)(x)
    assert not operators_of(lambda: torch.testing.assert_close(ours.revert(model)(x), expected))
    nn.utils.parametrize.remove_parametrizations(model, "weight")
    assert type(model) is nn.Conv2d


ONLY_PYTORCH = {
    "momentum above 1": (lambda: nn.BatchNorm2d(3, momentum=1.5), IMAGE),
    "negative momentum": (lambda: nn.BatchNorm2d(3, momentum=-0.5), IMAGE),
    "an empty axis": (lambda: nn.BatchNorm2d(3), (2, 3, 0, 4)),
    "one stride in a tuple": (lambda: nn.ConvTranspose2d(3, 3, 3, stride=(2,)), IMAGE),
    "a negative alpha": (lambda: nn.LocalResponseNorm(3, alpha=-1e-3), IMAGE),
}


@pytest.mark.parametrize("name", ONLY_PYTORCH)
@pytest.mark.parametrize("compiled", [False, True])
def test_what_only_pytorch_runs_goes_to_it(name, compiled):
    make, shape = ONLY_PYTORCH[name]
    (stock, converted), x = both(make()), torch.randn(shape)
    run = torch.compile(converted, backend="eager", fullgraph=True) if compiled else converted
    torch.testing.assert_close([run(x), *converted.buffers()], [stock(x), *stock.buffers()])


def test_so_does_any_other_call_that_we_refuse():
    stock, converted = both(nn.CTCLoss())
    scores, rest = torch.randn(4, 1, 3).log_softmax(2), ([4], [2])
    blank_in_label = torch.tensor([[0, 1, -100]])
    assert converted(scores, blank_in_label, *rest) == stock(scores, blank_in_label, *rest)
    with pytest.raises(dnn.InvalidArgumentError, match="outside 0 to 2"):  # PyTorch would crash
        converted(scores, torch.tensor([[1, 10**9]]), *rest)


def test_what_the_backend_cannot_run_goes_to_pytorch_with_a_warning():
    stock, converted = both(nn.BatchNorm2d(3, momentum=None))
    x = torch.randn(IMAGE)
    ours.configure(denied_algorithms="*")
    try:
        with pytest.warns(RuntimeWarning, match="PyTorch runs BatchNorm2d"):
            torch.testing.assert_close(step(converted, x), step(stock, x))
    finally:
        ours.configure()
