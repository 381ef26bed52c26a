"""On a GPU a compiled model is one graph, on any stream, and inside the caller's own graph."""

import collections
import concurrent.futures
import ctypes
import weakref

import pytest

from tests.hipsim import control
from tests.torch.compiler.helpers import Block, assert_same, compiled, ours, torch

on_cuda = pytest.mark.backend("cuda")


def mixed(block):
    """Two programs, and PyTorch's calls between them."""
    return lambda x: block(block(x).cos().cumsum(1) / 8)


@pytest.fixture
def x(place):
    return torch.randn(2, 8, 4, 4, device=place)


@on_cuda
@pytest.mark.parametrize("freeze", [False, True])
def test_programs_and_pytorchs_calls_are_one_graph(x, freeze):
    model = compiled(function := mixed(Block(x.device)), freeze)
    account = ours.explain(model, x)
    assert len(account.programs) == 2
    assert "one GPU graph" in str(account)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = model(x)
    assert not {"aten::cos", "aten::cumsum"} & {event.name for event in profile.events()}
    assert_same(got, function(x))


@on_cuda
def test_inputs_may_stay_or_move_in_any_order(x):
    def function(total, *terms):
        return total.add_(sum(terms)).relu()

    model, own, stock = compiled(function), x.clone(), x.clone()
    terms, earlier = [x.clone() for _ in range(5)], []
    for at in 0, 1, 2, 3, 4, 0:
        for _ in range(2):
            version = own._version
            assert_same(model(own, *terms), function(stock, *terms))
            assert own._version > version
            terms[at].normal_()
        earlier.append(terms[at])  # so that the next gets another address
        terms[at] = torch.randn_like(x)


@on_cuda
def test_the_fused_encoder_layer_has_the_gpus_own_gelu(place):
    if not hasattr(torch._meta_registrations, "meta__transformer_encoder_layer_fwd"):
        pytest.skip("Dynamo cannot trace the fused layer in this PyTorch")
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    layer.to(place).eval()
    # PyTorch's own modules share one frame, which Dynamo may have given up on in another test.
    model, x = compiled(lambda x: layer(x)), torch.randn(2, 5, 16, device=place)
    account = ours.explain(model, x)
    assert account.ours == {"_transformer_encoder_layer_fwd": 1}, account
    assert_same(model(x), layer(x))


@on_cuda
def test_scalars_on_the_cpu_do_not_stand_in_the_way(x):
    def function(x, count):
        y = torch.where(x > 0, x / torch.tensor(3.0).sqrt(), torch.tensor(-1.0))
        y[:, 0] = 2.0
        return y, torch.rand([]) + count.add_(1)

    model, results = compiled(function), []
    assert "one GPU graph" in str(ours.explain(model, x, torch.zeros(())))
    for each in model, function:
        torch.manual_seed(1)
        count = torch.zeros(())
        results.append([each(x, count) for _ in range(3)])
    assert_same(*results)


@on_cuda
def test_a_call_that_waits_for_the_gpu_is_not_captured(x):
    def function(x):
        return block(x).cpu().cos().to(x.device).relu()

    block = Block(x.device)
    model = compiled(function)
    assert "no GPU graph, since aten._to_copy" in str(ours.explain(model, x))
    for scale in 2, 3:
        assert_same(model(x * scale), function(x * scale))


@on_cuda
def test_a_capture_that_fails_leaves_all_in_order(x, monkeypatch, caplog):
    def function(x):
        return torch.linalg.inv(block(x) / 100 + torch.eye(4, device=x.device)).relu()

    monkeypatch.setattr("dnnbackend.torch.compiler.replaying._WAITING", ())
    block = Block(x.device)
    model = compiled(function)
    for scale in 1, 2:
        assert_same(model(x * scale), function(x * scale))
    assert "its capture failed" in caplog.text
    assert torch.rand(4, device=x.device).max() < 1


@on_cuda
@pytest.mark.parametrize("freeze", [False, True])
def test_the_callers_graph_may_hold_it(x, freeze):
    model = compiled(function := mixed(Block(x.device)), freeze)
    model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        model(x + 1)
        assert_same(y, function(x))


@on_cuda
def test_it_follows_the_current_stream_in_any_thread(x):
    def on_a_side_stream(scale):
        with torch.cuda.stream(stream := torch.cuda.Stream()), torch.no_grad():
            late = torch.zeros_like(x)
            torch.cuda._sleep(2_000_000)
            results = [model(late.add_(x, alpha=scale)) for _ in range(3)]
        stream.synchronize()
        return results

    model = compiled(function := mixed(Block(x.device)))
    torch.cuda.synchronize()
    got = [on_a_side_stream(1)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        got += pool.map(on_a_side_stream, [2, 4, 0.5, 0.25])
    want = [[function(x * scale * count) for count in (1, 2, 3)] for scale in (1, 2, 4, 0.5, 0.25)]
    assert_same(got, want, rtol=1e-4, atol=1e-4)  # the cosine's argument reaches 50


@pytest.fixture
def pinned(support, monkeypatch):
    """Gives PyTorch's CPU tensors to the simulated device, which can reach pinned memory."""
    if not support.device.is_simulated:
        pytest.skip(control.SKIP_REASON)
    runtime, addresses, stock = control._runtime(), [], torch.empty_strided
    spare = collections.defaultdict(list)  # freed blocks come again, as from PyTorch's GPU pool

    def empty_strided(*arguments, **keywords):
        if type(like := stock(*arguments, **keywords)) is not torch.Tensor or not like.is_cpu:
            return like
        if not spare[nbytes := like.untyped_storage().nbytes()]:
            addresses.append(address := ctypes.c_void_p())
            assert not runtime.hipHostMalloc(ctypes.byref(address), ctypes.c_size_t(nbytes), 0)
            spare[nbytes].append(address.value)
        memory = (ctypes.c_char * nbytes).from_address(spare[nbytes].pop())
        weakref.finalize(memory, spare[nbytes].append, ctypes.addressof(memory))
        return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.stride())

    monkeypatch.setattr(torch, "empty_strided", empty_strided)
    monkeypatch.setattr(type(support.device), "dlpack_types", (*support.device.dlpack_types, 1))
    ours.configure(backend="rocm")
    yield lambda x: empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)
    ours.configure()
    for address in addresses:
        runtime.hipHostFree(address)


@pytest.mark.backend("rocm")
def test_a_block_is_one_graph_on_the_simulated_device(pinned):
    blocks = torch.nn.Sequential(Block(), Block())._apply(pinned)
    x, model = pinned(torch.randn(2, 8, 4, 4)), compiled(blocks)
    account = ours.explain(model, x)
    assert not account.left
    assert ours.backend_for("cpu").name == "rocm"
    assert len(account.programs[0].steps) > 1
    before = control.counters()
    got = model(x)
    assert control.counters().launches - before.launches == 1
    assert_same(got, blocks(x))
