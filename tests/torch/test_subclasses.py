"""Which subclasses and parametrized layers `convert` serves, and what it logs."""

import copy
import logging
import pickle

import pytest

from tests.frameworks import NO_TORCH

torch = pytest.importorskip("torch", reason=NO_TORCH)

import dnnbackend.torch as ours  # noqa: E402
from dnnbackend.torch import timm_layers  # noqa: E402
from tests.torch.test_models import both, step  # noqa: E402
from tests.torch.test_tools import operators_of  # noqa: E402

nn, utils = torch.nn, torch.nn.utils
TIMM_LAYERS = {
    "BatchNormAct2d": lambda layers: layers.BatchNormAct2d(4, act_layer=nn.SiLU),
    "Conv2dSame": lambda layers: layers.Conv2dSame(4, 2, (3, 2), 2, dilation=(1, 3)),
    "LayerNorm2d": lambda layers: layers.LayerNorm2d(4),
}


class Initialised(nn.Conv2d):
    def reset_parameters(self):
        nn.init.normal_(self.weight)
        nn.init.ones_(self.bias)


class Causal(nn.Conv2d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (2, 0))).tanh()


class Doubling:
    def forward(self, x):
        return 2 * super().forward(x)


class DoubledCausal(Doubling, Causal):
    pass


class Activated(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.PReLU()

    def forward(self, x):
        return self.act(super().forward(x))


SERVED = {
    "same forward": lambda: Initialised(4, 2, 3),
    "adds to it": lambda: Causal(4, 2, 3),
    "with a mixin": lambda: DoubledCausal(4, 2, 3),
    "with a submodule": lambda: Activated(4),
    "weight norm": lambda: utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 3)),
    "spectral norm": lambda: utils.parametrizations.spectral_norm(Causal(4, 2, 3)),
    "spectral hook": lambda: utils.spectral_norm(nn.ConvTranspose2d(4, 2, 3)),
}


def assert_is_served(layer, place):
    torch.manual_seed(0)
    stock, converted = both(nn.Sequential(layer).to(place, torch.float64))
    x = torch.randn(2, 4, 6, 7, dtype=torch.float64, device=place)
    for training in True, True, False:
        results = (step(model.train(training), x) for model in (converted, stock))
        torch.testing.assert_close(*results)
    for other in x, -x:
        with torch.no_grad():
            torch.testing.assert_close(converted(other), stock(other))
    assert isinstance(converted[0], utils.parametrize.type_before_parametrizations(layer))
    assert str(converted) == str(stock)
    converted.zero_grad()
    twins = []
    if not layer._forward_pre_hooks:  # PyTorch cannot copy the weight that such a hook leaves
        twins.append(copy.deepcopy(converted))
    if not utils.parametrize.is_parametrized(layer):  # nor pickle this
        twins.append(pickle.loads(pickle.dumps(converted)))
    for model in converted, *twins:
        assert operators_of(lambda model=model: torch.testing.assert_close(model(x), stock(x)))
        ours.revert(model)
        assert not operators_of(lambda model=model: torch.testing.assert_close(model(x), stock(x)))


@pytest.mark.parametrize("name", SERVED)
def test_a_layer_that_adds_to_the_stock_one_is_served(place, name):
    assert_is_served(SERVED[name](), place)


@pytest.mark.parametrize("name", TIMM_LAYERS)
def test_timms_layers_are_served(place, name):
    layers = pytest.importorskip("timm.layers", reason="needs timm")
    assert_is_served(TIMM_LAYERS[name](layers), place)


@pytest.mark.parametrize("name", TIMM_LAYERS)
def test_timms_layers_keep_their_type_under_autocast(place, name):
    layers = pytest.importorskip("timm.layers", reason="needs timm")
    x = torch.randn(2, 4, 6, 7, device=place).to(torch.bfloat16, memory_format=torch.channels_last)
    with torch.autocast(place, torch.bfloat16):
        expected, got = (model(x) for model in both(TIMM_LAYERS[name](layers).to(place)))
    assert (got.dtype, got.stride()) == (expected.dtype, expected.stride())


def test_pooling_layers_that_list_constants_of_their_own_keep_their_windows():
    class Scripted(nn.MaxPool2d):
        __constants__ = ("ceil_mode",)

    x = torch.randn(2, 4, 5, 5)
    with torch.no_grad():
        for size in 2, 3:
            stock, converted = both(Scripted(size, 1))
            torch.testing.assert_close(converted(x), stock(x))


def test_a_version_of_timms_layer_that_does_more_is_left_alone():
    def forward(self, x):
        return self.gain * x

    members = {"__module__": "timm.layers.norm_act", "forward": forward}
    changed = type("BatchNormAct2d", (nn.BatchNorm2d,), members)
    assert timm_layers.layer_for(changed) is None
    assert type(ours.convert(changed(2))) is changed


def test_a_parametrization_can_still_be_removed():
    model, x = ours.convert(SERVED["weight norm"]()), torch.randn(1, 4, 3, 3)
    expected = model(x)
    utils.parametrize.remove_parametrizations(model, "weight")
    assert operators_of(lambda: torch.testing.assert_close(model(x), expected))
    assert type(ours.revert(model)) is nn.Conv2d


def test_a_served_subclass_compiles_and_traces():
    stock, converted = both(nn.Sequential(Causal(4, 4, 3), Activated(4)).eval())
    x = torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(
        torch.compile(converted, fullgraph=True, backend="eager")(x), stock(x)
    )
    torch.testing.assert_close(torch.fx.symbolic_trace(converted[:1])(x), stock[0](x))


class Standardised(nn.Conv2d):
    def forward(self, x):
        return nn.functional.conv2d(x, self.weight - self.weight.mean())


class Masked(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight.tril(), bias)


class ByOwnType(nn.Conv2d):
    def forward(self, x):
        return super(type(self), self).forward(x)


class Clashing(nn.Conv2d):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self._compute = nn.Identity()


class Registering(nn.Conv2d):
    def __init_subclass__(cls):
        raise AssertionError("it was subclassed")


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Standardised, "its forward does not call super().forward"),
        (Masked, "it overrides _conv_forward"),
        (ByOwnType, "its forward depends on its exact class"),
        (Clashing, "it has an attribute _compute of its own"),
        (Registering, "its class keeps track of its subclasses"),
        (nn.LazyConv2d, "PyTorch finds it by its exact class"),
    ],
)
def test_any_other_subclass_is_left_with_a_reason(caplog, kind, reason):
    with caplog.at_level(logging.INFO, "dnnbackend"):
        assert type(ours.convert(kind(1, 1, 1))) is kind
    assert f"left 1 {kind.__name__} (the model): {reason}" in caplog.text


def test_the_log_accounts_for_every_layer(caplog):
    hooked = nn.Conv2d(1, 1, 1)
    hooked.register_forward_hook(lambda *_: None)
    blocks = [nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU()) for _ in range(4)]
    with caplog.at_level(logging.INFO, "dnnbackend"):
        ours.convert(nn.Sequential(hooked, *blocks, nn.MaxPool2d(2, return_indices=True)))
    assert caplog.messages[0].splitlines() == [
        "converted 4 layers, and left 6",
        "  converted 4 Conv2d (1.0, 2.0, 3.0, ...)",
        "  left 1 Conv2d (0): it has hooks",
        "  left 4 ReLU (1.1, 2.1, 3.1, ...): dnnbackend has no such layer",
        "  left 1 MaxPool2d (5): dnnbackend lacks one of its settings",
    ]
