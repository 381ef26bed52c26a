"""Which backend the adapter takes for a tensor."""

import copy

import pytest

import dnnbackend as dnn
from dnnbackend.reference import ReferenceSupport
from dnnbackend.reference.formulas import evaluate
from dnnbackend.runtime.dtypes import store
from dnnbackend.runtime.tensor import array_at
from dnnbackend.support import catalogue
from tests.conformance.queued_device import QueuedDevice, QueuedSupport
from tests.frameworks import NO_TORCH

torch = pytest.importorskip("torch", reason=NO_TORCH)

import dnnbackend.torch as ours  # noqa: E402
from dnnbackend.torch import bridge  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Vendors(ReferenceSupport):
    name = "vendors"
    priority = 5
    kinds = ()

    def convolution_runners(self, problem):
        self.kinds += (problem.kind,)
        return super().convolution_runners(problem)


class SharedMemory(QueuedDevice):
    dlpack_types = (1,)


class Deferring(dnn.DnnSupport):
    """An accelerator that can use the CPU's memory, and works only when it is waited for."""

    name = "deferring"
    DEVICE = SharedMemory()

    @classmethod
    def open_device(cls, ordinal):
        return cls.DEVICE

    def convolution_runners(self, problem):
        def launch(call):
            tensors = {name: getattr(call, name) for name in problem.operands}
            arrays = {name: array_at(t.pointer, t.spec, None) for name, t in tensors.items()}
            results = evaluate(problem, arrays)
            [(name, values)] = results.items()
            self.DEVICE.queues[call.stream.handle].append(lambda: store(arrays[name], values))

        yield dnn.Runner("later", launch, handles=problem.features)


@pytest.fixture(autouse=True)
def _a_new_process(monkeypatch):
    monkeypatch.setattr(catalogue, "registered", {})
    monkeypatch.setattr(bridge, "_open", bridge.functools.cache(bridge._open.__wrapped__))
    monkeypatch.setattr(bridge, "_settings", {})
    monkeypatch.delenv("DNNBACKEND_BACKEND", raising=False)


def assert_trains_as_pytorch_does(place="cpu"):
    torch.manual_seed(0)
    stock = torch.nn.Conv2d(2, 3, 3, bias=False, device=place)
    results = []
    for model in stock, ours.convert(copy.deepcopy(stock)):
        x = torch.linspace(-1, 1, 50, device=place).reshape(1, 2, 5, 5).requires_grad_()
        (y := model(x)).square().sum().backward()
        results.append((y, x.grad, model.weight.grad))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("source", ["variable", "configure", "priority"])
def test_a_plug_in_on_the_host_runs_a_model(monkeypatch, source):
    if source == "variable":
        monkeypatch.setenv("DNNBACKEND_BACKEND", f"cuda,rocm,{__name__}:Vendors")
    elif source == "configure":
        ours.configure(backend=f"{__name__}:Vendors")
    else:
        dnn.register_backend(Vendors)
    assert_trains_as_pytorch_does()
    assert set(ours.backend_for("cpu").kinds) == {"forward", "backward_data", "backward_filter"}


def test_an_accelerator_that_shares_the_cpus_memory_is_waited_for():
    ours.configure(backend=dnn.register_backend(Deferring).name)
    assert_trains_as_pytorch_does()
    assert ours.backend_for("cpu").name == "deferring"


@pytest.mark.parametrize("name", ["cuda", "rocm", "queued", "reference"])
def test_otherwise_the_tensors_place_decides(support, place, name):
    dnn.register_backend(QueuedSupport)
    ours.configure(backend=name)
    assert ours.backend_for(place).name == ("reference" if place == "cpu" else support.name)


def test_a_plug_in_that_is_missing_is_warned_of():
    with pytest.warns(RuntimeWarning, match="as absent:Backend is unusable"):
        ours.configure(backend="absent:Backend")
    assert ours.backend_for("cpu").name == "reference"


def test_a_misspelt_name_is_refused_at_once():
    ours.configure(backend="reference")
    with pytest.raises(dnn.ConfigError, match="did you mean 'reference'"):
        ours.configure(backend="refrence")
    assert ours.backend_for("cpu").name == "reference"


def test_rules_apply(support, place):
    ours.configure(rules=[{"operation": "convolve*", "run_on": f"{__name__}:Vendors"}])
    assert_trains_as_pytorch_does(place)
    served, spec = ours.backend_for(place), dnn.TensorSpec((1, 1, 3, 3), "float32")
    problem = served.problem("convolve", spec, spec, dnn.ConvolutionDescriptor())
    assert served.plan(problem).algorithm == "host_fallback"
