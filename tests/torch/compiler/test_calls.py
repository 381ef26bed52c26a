"""A compiled function behaves as the function does."""

import concurrent.futures
import importlib.metadata
import tomllib

import pytest

from tests.frameworks import ROOT, run_python
from tests.torch.compiler.helpers import Block, F, assert_same, compiled, nn, ours, torch


@pytest.fixture
def x(place):
    return torch.randn(2, 8, 4, 4, device=place)


def test_a_later_call_leaves_an_earlier_result_alone(x):
    model = compiled(block := Block(x.device))
    inputs = [x * scale for scale in range(7)]
    assert_same([model(each) for each in inputs], [block(each) for each in inputs])


def test_inputs_may_be_changed_in_place(x):
    def function(a, b):
        before = a * 2
        a[:, :2].relu_()
        b += a
        return before + b, a

    model = compiled(function)
    for _ in range(3):
        own, stock = ([x.clone(), x.repeat(1, 1, 1, 2)[..., ::2]] for _ in range(2))
        got = model(*own)
        assert_same((got, own), (function(*stock), stock))
        assert got[1] is own[0]
        assert own[0]._version > 0


def test_an_input_that_is_changed_may_overlap_another(x):
    def function(a, b):
        before = b * 2
        a.add_(1)
        return before + b

    model = compiled(function)
    for is_shared in False, True, False:
        own, stock = x.clone(), x.clone()
        got = model(own[0], own[0] if is_shared else x[1])
        assert_same((got, own), (function(stock[0], stock[0] if is_shared else x[1]), stock))


def test_outputs_alias_what_they_do_in_pytorch(x):
    def function(x, weight):
        y = x.relu()
        return y, y[1].mT, y.expand(3, *y.shape), x[1:, 2], weight.detach(), y * 1

    model, weight = compiled(function), nn.Parameter(x[0].clone())
    for _ in range(3):
        with torch.enable_grad():
            got = model(x, weight)
        assert_same(got, function(x, weight))
        storages = [each.untyped_storage().data_ptr() for each in got]
        assert storages[:5] == [got[0].data_ptr()] * 3 + [x.data_ptr(), weight.data_ptr()]
        assert storages[5] != storages[0]
        assert not got[4].requires_grad


def test_inputs_may_have_any_strides_and_offsets(x):
    def function(a, b):
        return a[1:].relu() + b

    model, row = compiled(function), x.flatten()
    for start in 0, 1, 3:
        inputs = row[start : start + 24].view(4, 6)[:, ::2], row[start : start + 3].expand(3, 3)
        assert_same(model(*inputs), function(*inputs))


def test_graphs_may_break(x):
    def function(x):
        y = block(x)
        if y.sum() > 0:
            y = y.sigmoid_()
        return y * 2

    block = Block(x.device)
    account = ours.explain(model := compiled(function), x)
    assert len(account.programs) == 2
    assert "ends in a graph break" in str(account)
    assert_same(model(x), function(x))


def test_a_graph_that_needs_gradients_runs_in_pytorch(x):
    model = compiled(block := Block(x.device))
    with torch.enable_grad():
        [(name, reason)] = ours.explain(model, x).left
        got, want = (torch.autograd.grad(f(x).sum(), block.conv.weight) for f in (model, block))
    assert (name, reason.split(";")[0]) == ("graph", "it needs gradients")
    assert_same(got, want)
    with torch.inference_mode():
        assert not ours.explain(model, x.clone()).left
        assert_same(model(x.clone()), block(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_autocast_gives_pytorchs_types(x, freeze):
    def function(x):
        y = block(x)
        with torch.autocast(x.device.type, enabled=False):
            wide = x @ x
        return y, wide, F.layer_norm(y, (4,)).softmax(1), (y @ y).cos()

    block = Block(x.device)
    with torch.autocast(x.device.type, torch.float16):
        account = ours.explain(model := compiled(function, freeze), x)
        assert_same(model(x), function(x), rtol=2e-2, atol=2e-2)  # a fusion rounds less often
    assert [name for name, _ in account.left] == ["cos"]


def test_random_numbers_follow_the_seed(x):
    def function(x):
        first = F.dropout(x.relu(), 0.5)
        torch.rand_like(x)  # unused, but it advances the generator
        return first * 2 + torch.randn(4, device=x.device)

    results = []
    for each in compiled(function), function:
        torch.manual_seed(1)
        results.append([each(x) for _ in range(3)])
    assert_same(*results)


def test_shapes_and_numbers_may_vary(place):
    def function(x, count, scale):
        return (x[:count] * scale).view(-1).relu(), x.shape[0] + count

    model = compiled(function, dynamic=True)
    for size, count, scale in (4, 2, 0.5), (5, 3, 0.5), (5, 2, 0.5), (5, 2, -2.5), (4, 2, 0.5):
        x = torch.randn(size, 3, device=place)
        assert not ours.explain(model, x, count, scale).left
        assert_same(model(x, count, scale), function(x, count, scale))


def test_the_cache_of_shapes_is_bounded(place, monkeypatch):
    monkeypatch.setattr("dnnbackend.torch.compiler.caching.MOST_VARIANTS", 2)
    monkeypatch.setattr("dnnbackend.torch.compiler.caching.MISSES_TO_REPLACE", 2)
    model = compiled(lambda x: x.relu(), dynamic=True)

    def programs(size):
        return ours.explain(model, torch.ones(size, device=place)).programs

    two, three = programs(2), programs(3)
    for _ in range(3):  # shapes that take turns leave the cache as it is
        assert [programs(2), programs(3), programs(4)] == [two, three, ()]
    assert programs(2) == two
    assert programs(4)
    assert programs(2) == two
    assert not programs(3)
    assert programs(3) not in ((), three)


def test_threads_may_share_a_model(x):
    model = compiled(block := Block(x.device), dynamic=True)
    model(x)
    inputs = [torch.randn(2 + at % 2, 8, 4, 4, device=x.device) for at in range(24)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        got = list(pool.map(torch.no_grad()(model), inputs))
    assert_same(got, [block(each) for each in inputs])


def test_a_converted_model_gets_the_programs_of_a_stock_one(x):
    block = Block(x.device)
    want, stock = block(x), ours.explain(block, x)
    model = compiled(ours.convert(block), fullgraph=True)
    account = ours.explain(model, x)
    assert (account.ours, account.left) == (stock.ours, {})
    assert_same(model(x), want)
    graphs = []
    torch.compile(block, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert "dnnbackend.convolve" in graphs[0].code  # other compilers still get our operators


def test_the_adapters_functions_run_between_programs(x):
    def function(x):
        return ours.pool(x.relu(), "max", 2) * 2

    account = ours.explain(model := compiled(function), x)
    assert account.left == {("pool", "it is a custom operator"): 1}
    assert_same(model(x), function(x))


def test_explain_says_why_there_may_be_no_graph(x):
    account = ours.explain(torch.compile(Block(x.device), backend="eager"), x)
    assert not account.programs
    assert "with another backend" in str(account)


def needs_its_data(x):
    return x[x > 0].relu()


def maps(x):
    return torch.vmap(torch.relu)(x)


@pytest.mark.parametrize("function", [needs_its_data, maps])
def test_a_graph_that_cannot_be_recorded_runs_in_pytorch(x, function):
    account = ours.explain(model := compiled(function, fullgraph=True), x)
    assert [name for name, _ in account.left] == ["graph"]
    assert_same(model(x), function(x))


def test_configure_applies_to_a_compiled_model():
    model, x = compiled(Block()), torch.randn(2, 8, 4, 4)
    before = ours.explain(model, x).programs
    try:
        ours.configure(deterministic=True)
        assert ours.explain(model, x).programs != before
    finally:
        ours.configure()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
        ({"options": {"freezing": True}}, "no option 'freezing'"),
        ({"options": {"freeze": "yes"}}, "must be True or False"),
    ],
)
def test_a_setting_that_is_unknown_is_an_error(settings, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend="dnnbackend", **settings)(torch.ones(1))


def test_the_package_declares_its_entry_point():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["dnnbackend"]
    loaded = importlib.metadata.EntryPoint("dnnbackend", target, "").load()
    assert loaded is torch._dynamo.lookup_backend("dnnbackend")


@pytest.mark.slow
def test_the_one_line_needs_no_import_and_no_compiler():
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="dnnbackend"):
        pytest.skip("the package is not installed")
    script = """
import sys, torch
sys.modules["triton"] = None
print(torch.compile(lambda x: x.relu() + 1, backend="dnnbackend")(torch.tensor([-1.0, 2.0])))
print(any("inductor.codegen.cpp" in name for name in sys.modules))
"""
    assert run_python("-c", script, env={"PATH": ""}).stdout == "tensor([1., 3.])\nFalse\n"
