"""An eager call that is repeated skips the operator, and must still do all that the first did."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import dnnbackend as dnn
from tests.frameworks import NO_TORCH

torch = pytest.importorskip("torch", reason=NO_TORCH)

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.overrides import TorchFunctionMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import dnnbackend.torch as ours  # noqa: E402
from dnnbackend.torch import bridge, replays  # noqa: E402
from tests.torch import test_networks  # noqa: E402
from tests.torch.test_functions import with_gradients  # noqa: E402
from tests.torch.test_models import both, small_network, step  # noqa: E402

nn, stock = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def slow_calls(monkeypatch):
    """The device of each call that takes the whole path."""
    calls, begin = [], bridge.Bridge.__init__

    def noting(self, first):
        calls.append(first.device)
        begin(self, first)

    torch.manual_seed(0)
    monkeypatch.setattr(bridge.Bridge, "__init__", noting)
    monkeypatch.setattr(replays, "_variants", {})
    yield calls
    ours.configure()


def image(place="cpu"):
    return torch.randn(2, 3, 8, 8, dtype=torch.float64, device=place)


@pytest.mark.parametrize("training", [True, False])
def test_a_later_step_is_replayed_on_its_own_data(place, slow_calls, training):
    expected, converted = both(small_network().to(place, torch.float64).train(training))
    for is_first in True, False, False:
        slow_calls.clear()
        x = image(place)
        torch.testing.assert_close(step(converted, x), step(expected, x))
        assert bool(slow_calls) == is_first
        for model in expected, converted:
            model[0].weight.data = model[0].weight.data.flip(0)


@pytest.mark.parametrize("name", test_networks.CASES)
def test_a_replay_gives_the_operators_values_and_gradients(slow_calls, name):
    function, inputs = test_networks.call(name), test_networks.operands(name, "cpu")
    other = [each.detach().flip(-1).requires_grad_() for each in inputs]
    with_gradients(function, other)
    slow_calls.clear()
    got = with_gradients(function, inputs)
    assert not slow_calls
    with Noting():
        expected = with_gradients(function, inputs)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


class Noting(TorchFunctionMode):
    seen = ()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.seen += (str(function),)
        return function(*arguments, **keywords or {})


def test_whatever_watches_still_sees_the_operator():
    class Subclass(torch.Tensor):
        pass

    x = image()
    ours.activate(x, "relu")
    with Noting() as mode:
        ours.activate(x, "relu")
    assert "dnnbackend.activate.default" in mode.seen
    assert "dnnbackend.activate" in make_fx(lambda x: ours.activate(x, "relu"))(x).code
    assert type(ours.activate(x.as_subclass(Subclass), "relu")) is Subclass
    with torch.profiler.profile() as profile:
        ours.activate(x, "relu")
    assert "dnnbackend::activate" in {event.name for event in profile.events()}


def test_a_tensor_that_was_given_twice_may_later_be_two():
    q, k, v = torch.randn(3, 1, 1, 4, 4).unbind()
    ours.scaled_dot_product_attention(q, q, q)
    x, w = torch.randn(2, 4, 4).unbind()
    ours.linear(x, x)
    torch.testing.assert_close(ours.linear(x, w), stock.linear(x, w))
    got = ours.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(got, stock.scaled_dot_product_attention(q, k, v))


def test_strides_alignment_and_a_lazy_sign_are_followed(place):
    data = torch.randn(40, device=place)
    negated = torch._neg_view(data[:16].view(4, 4))
    for x in data[:16].view(4, 4), data[1:17].view(4, 4), data[:16].view(4, 4).t(), negated:
        for _ in range(2):
            torch.testing.assert_close(ours.activate(x, "relu"), x.relu())


def test_settings_that_compare_equal_are_told_apart():
    x = torch.ones(1, 1, 1)
    signs = [ours.pad(x, [1, 0], value=zero)[0, 0, 0].signbit() for zero in (0.0, -0.0, 0.0)]
    assert signs == [False, True, False]


def test_a_tensor_that_stands_for_a_number_is_read_each_time():
    x, alpha = image(), torch.tensor(0.5, dtype=torch.float64)
    for value in 0.5, 2.0:
        expected = stock.local_response_norm(x, 3, value)
        torch.testing.assert_close(ours.lrn(x, 3, alpha.fill_(value)), expected)


def test_errors_are_those_of_a_first_call(place):
    x, vectors = image(place), torch.ones(4, 3, dtype=torch.float64, device=place)
    mean, variance, weight, bias = (each.clone() for each in vectors)
    ours.batch_norm(x, mean, variance, weight, bias, training=True)
    with pytest.raises(dnn.InvalidArgumentError, match="mean overlaps variance"):
        ours.batch_norm(x, mean, mean, weight, bias, training=True)
    ours.activate(x, "relu")
    with pytest.raises(dnn.CaptureError, match=r"use torch\.cuda\.graph"):  # noqa: SIM117
        with ours.backend_for(place).device.capture():
            ours.activate(x, "relu")
    x.untyped_storage().resize_(0)
    with pytest.raises(dnn.InvalidArgumentError, match="pointer"):
        ours.activate(x, "relu")


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_change_of_settings_or_a_search_plans_again(slow_calls, capfd):
    def is_replayed():
        slow_calls.clear()
        ours.activate(image(), "relu")
        return not slow_calls

    assert [is_replayed(), is_replayed()] == [False, True]
    with deterministic():
        assert [is_replayed(), is_replayed()] == [False, True]
    ours.configure(allow_tf32=True, log_commands=True)
    assert [is_replayed(), is_replayed()] == [False, True]
    assert capfd.readouterr().err.count("dnnbackend: ") == 2
    support = ours.backend_for("cpu")
    support.find(support.problem("activate", dnn.TensorSpec((2,), "float32"), "relu"))
    assert [is_replayed(), is_replayed()] == [False, True]


def test_the_replays_are_bounded(monkeypatch):
    monkeypatch.setattr(replays, "MOST_KEYS", 3)
    for size in [*range(1, 7)] * 2:
        assert ours.sum(torch.ones(size)) == size
    assert len(replays._variants) == 3


def test_a_change_to_a_saved_tensor_is_noticed():
    model, x = ours.convert(nn.Conv2d(3, 2, 1).double()), image()
    for _ in range(2):
        y = model(x)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_running_statistics_count_their_versions():
    norm = ours.convert(nn.BatchNorm2d(3).double())
    for _ in range(2):
        version = norm.running_var._version
        norm(image())
        assert norm.running_var._version > version


@pytest.mark.parametrize("way", ["hooks", "checkpoint", "reentrant"])
def test_saved_tensors_may_be_packed_or_recomputed(place, way):
    packed = []

    def gradients(model, x):
        if way == "hooks":
            pack = lambda each: packed.append(each.clone()) or packed[-1]  # noqa: E731
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda each: each):
                y = model(x)
        else:
            y = checkpoint(model, x, use_reentrant=way == "reentrant")
        y.sin().sum().backward()
        return [each.grad for each in model.parameters()], model[1].running_mean

    expected, converted = both(small_network().to(place, torch.float64))
    for _ in range(2):
        x = image(place).requires_grad_()
        packed.clear()
        got = gradients(converted, x)
        assert any(torch.equal(each, x) for each in packed) == (way == "hooks")
        torch.testing.assert_close(got, gradients(expected, x))


def test_inference_mode_leaves_nothing_behind():
    expected, converted = both(small_network().double().eval())
    x = image()
    with torch.inference_mode():
        assert converted(x).is_inference()
    torch.testing.assert_close(step(converted, x), step(expected, x))


def test_threads_share_the_replays(place):
    expected, converted = both(small_network().to(place, torch.float64).eval())
    inputs = [image(place) for _ in range(16)]
    with ThreadPoolExecutor(4) as threads:
        got = list(threads.map(converted, inputs))
    torch.testing.assert_close(got, list(map(expected, inputs)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_batch_norm_follows_its_parameters(place, dtype):
    expected = nn.BatchNorm2d(3).to(place, dtype)
    converted = ours.convert(copy.deepcopy(expected))
    for training in True, False, True, False:
        x = (image(place) + 2).to(dtype)
        with torch.no_grad():
            got = converted.train(training)(x), converted.running_mean, converted.running_var
            wide = expected.float().train(training)(x.float())
            expected.to(dtype)
            torch.testing.assert_close(
                got, (wide.to(dtype), expected.running_mean, expected.running_var)
            )
            for model in expected, converted:
                model.weight.data.mul_(2)


@torch.no_grad()
def test_a_layer_that_infers_follows_every_change(place, slow_calls):
    def hide_weight(model):
        vars(model[0])["weight"] = 2 * model[0].weight

    changes = [
        lambda model: None,
        lambda model: setattr(model[0], "padding_mode", "reflect"),
        lambda model: setattr(model[1], "eps", 0.5),
        lambda model: setattr(model[2], "stride", 1),
        lambda model: setattr(model[4], "bias", None),
        lambda model: setattr(model[1], "running_var", 2 * model[1].running_var),
        lambda model: model[1].train(),
        hide_weight,
    ]
    network = small_network().to(place, torch.float64).eval()
    for change in changes:
        models = both(copy.deepcopy(network))
        models[1](image(place))
        for model in models:
            change(model)
        for _ in range(3):
            x = image(place)
            slow_calls.clear()
            torch.testing.assert_close(*[(model(x), list(model.buffers())) for model in models])
        assert not slow_calls


@torch.no_grad()
def test_a_layer_that_infers_follows_autocast(place):
    layer, x = ours.convert(nn.Conv2d(3, 2, 1).to(place).half()), image(place).half()
    for dtype in [torch.float16, torch.bfloat16] * 2:
        with torch.autocast(place, dtype):
            assert layer(x).dtype == dtype
        assert layer(x).dtype == torch.float16


@pytest.mark.parametrize("training", [True, False])
def test_a_16_bit_batch_norm_has_the_wide_ones_gradients(place, training):
    wide = nn.BatchNorm2d(3).to(place).train(training)
    narrow = ours.convert(copy.deepcopy(wide).half())
    for _ in range(2):
        x, dy = image(place).half().requires_grad_(), image(place).half()
        got = torch.autograd.grad(narrow(x), [x, *narrow.parameters()], dy)
        expected = torch.autograd.grad(wide(x.float()), [x, *wide.parameters()], dy.float())
        torch.testing.assert_close(got, [each.half() for each in expected])
