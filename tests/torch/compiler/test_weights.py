"""Weights are read at each call unless they are frozen, and no module gets another's."""

import copy
import gc
import weakref

import pytest

from tests.torch.compiler.helpers import Block, assert_same, compiled, nn, ours, torch


@pytest.fixture
def x(place):
    return torch.randn(2, 8, 4, 4, device=place)


def step_a_fused_optimiser(block, x):
    optimiser = torch.optim.Adam(block.parameters(), 0.1, fused=True)
    with torch.enable_grad():
        block(x).sum().backward()
    optimiser.step()


def update_running_statistics(block, x):
    block.train()(x)
    block.eval()


def write_through_data(block, x):
    block.conv.weight.data.mul_(2)


def give_other_data(block, x):
    block.conv.weight.data = torch.randn_like(block.conv.weight) / 8


def replace_a_parameter(block, x):
    block.norm.bias = nn.Parameter(torch.randn_like(block.norm.bias))


def load_a_state(block, x):
    block.load_state_dict(Block().state_dict())


def assign_a_state(block, x):
    block.load_state_dict(Block(x.device).state_dict(), assign=True)


def test_live_weights_are_never_stale(x):
    model = compiled(block := Block(x.device))
    changes = step_a_fused_optimiser, update_running_statistics, write_through_data
    for change in *changes, give_other_data, replace_a_parameter, load_a_state, assign_a_state:
        model(x)
        before = model(x)
        change(block, x)
        assert not torch.allclose(before, block(x)), change.__name__
        assert_same(model(x), block(x))
    assert not ours.explain(model, x).left


@pytest.mark.parametrize("freeze", [False, True])
def test_a_weight_that_keeps_moving_stops_making_programs(x, freeze):
    model, programs = compiled(block := Block(x.device), freeze), []
    for _ in range(7):
        replace_a_parameter(block, x)
        programs += ours.explain(model, x).programs
        assert_same(model(x), block(x))
    assert programs[-1] is programs[-2] is programs[-3]


@pytest.mark.parametrize("freeze", [False, True])
def test_modules_of_one_class_keep_their_own_weights_and_programs(x, freeze):
    blocks = Block(x.device), Block(x.device)
    models = [compiled(block, freeze) for block in blocks]
    first_programs = [ours.explain(model, x).programs for model in models]
    for block, model in zip(blocks, models, strict=True):
        assert_same(model(x), block(x))
    assert [ours.explain(model, x).programs for model in models] == first_programs


@pytest.mark.parametrize("freeze", [False, True])
def test_a_module_takes_its_programs_with_it(x, freeze):
    block = Block(x.device)
    [program] = map(weakref.ref, ours.explain(block, x, options={"freeze": freeze}).programs)
    storage = weakref.ref(block.conv.weight.untyped_storage())
    del block
    gc.collect()
    assert (program(), storage()) == (None, None)


def test_modules_that_served_for_long_do_not_thaw_the_next(x, monkeypatch):
    monkeypatch.setattr("dnnbackend.torch.compiler.caching._MOST_LOST_SETS", 1)
    for _ in range(2):
        model = compiled(Block(x.device), freeze=True)
        for _ in range(20):
            model(x)
        assert len(ours.explain(model, x).programs[0].arguments) == 1
        del model
        gc.collect()


def test_other_modules_do_not_free_what_a_callers_graph_launches(x, monkeypatch):
    monkeypatch.setattr("dnnbackend.torch.compiler.caching._MOST_LOST_SETS", 1)
    model = compiled(Block(x.device), freeze=True)
    [program] = map(weakref.ref, ours.explain(model, x).programs)
    monkeypatch.setattr("dnnbackend.torch.compiler.caching._Entry.is_pinned", True)  # captured
    for _ in range(2):
        arguments = ours.explain(Block(x.device), x, options={"freeze": True}).programs[0].arguments
        gc.collect()
    assert len(arguments) > 1  # the weights have become inputs
    assert program()


def test_a_frozen_module_may_change_its_type(x):
    model = compiled(block := Block(x.device), freeze=True)
    model(x)
    block.double()
    assert_same(model(x.double()), block(x.double()))


def test_frozen_weights_are_constants(x):
    model = compiled(block := Block(x.device), freeze=True)
    want = block(x)
    [program] = ours.explain(model, x).programs
    write_through_data(block, x)
    assert_same(model(x), want)
    assert not any("batch_norm" in step.problem.op.name for step in program.steps)


def test_pytorchs_calls_on_frozen_weights_run_once(place):
    class Rotation(nn.Linear):
        def forward(self, x):
            return x @ self.weight.cos() + x @ (self.weight * 2).sin() + (self.bias * 2).sin()

    model = compiled(layer := Rotation(4, 4, device=place), freeze=True)
    x = torch.randn(3, 4, device=place)
    assert not ours.explain(model, x).left
    assert_same(model(x), layer(x))


def test_new_shapes_share_the_frozen_constants_until_a_reset(x):
    """Dynamo makes a graph for the first shape, and another for all the rest."""
    model = compiled(block := Block(x.device), freeze=True)
    original = copy.deepcopy(block)
    model(x)
    write_through_data(block, x)  # which would show, if the weights were folded again
    for batch in 3, 4:
        larger = torch.randn(batch, 8, 4, 4, device=x.device)
        assert_same(model(larger), original(larger))
    torch.compiler.reset()
    assert_same(model(x), block(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_graph_may_update_its_own_buffers(x, freeze):
    stock = copy.deepcopy(block := Block(x.device).train())
    model = compiled(block, freeze)
    for scale in 1, 2, 3:
        assert_same(model(x * scale), stock(x * scale))
    assert_same(block.state_dict(), stock.state_dict())


def test_a_buffer_that_one_graph_updates_is_frozen_in_no_other(x):
    class Counting(nn.Module):
        def forward(self, x):
            x = x * self.count.sqrt()
            torch._dynamo.graph_break()
            self.count += 1
            torch._dynamo.graph_break()
            return x + self.count.sqrt()

    (layer := Counting()).register_buffer("count", x.new_ones(()))
    stock, model = copy.deepcopy(layer), compiled(layer, freeze=True)
    for _ in range(3):
        assert_same(model(x), stock(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_may_start_at_any_byte_as_in_a_mapped_file(freeze):
    def misplaced(tensor):
        flat = torch.frombuffer(bytearray(tensor.nbytes + 2), dtype=tensor.dtype, offset=2)
        return flat.view(tensor.shape).copy_(tensor)

    block, x = Block(), torch.randn(2, 8, 4, 4)
    model = compiled(copy.deepcopy(block)._apply(misplaced), freeze)
    assert not ours.explain(model, misplaced(x)).left
    assert_same(model(x), block(x))


def test_weights_that_dynamo_puts_in_the_graph_are_live_too(x):
    with torch._dynamo.config.patch(prepare_freezing=True):
        model = compiled(block := Block(x.device))
        assert not ours.explain(model, x).left
        write_through_data(block, x)
        assert_same(model(x), block(x))
