"""The cache that carries max pooling's indices from `pool` to `pool_backward`."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from numpy.testing import assert_array_equal

import dnnbackend as dnn
from tests.helpers import Ledger, put, randn

SHAPE = (2, 2, 6, 6)
# Both give the same shape, so only the descriptor tells their results apart.
POOLINGS = dnn.PoolingDescriptor("max", 2), dnn.PoolingDescriptor("max", 3, 2, 1)
POOLING, ENTRY_BYTES = POOLINGS[0], 2 * 2 * 3 * 3 * 4

on_gpus = pytest.mark.backend("rocm", "cuda")


def step(support, x, pooling=POOLING):
    y = support.pool(x, pooling)
    support.pool_backward(x, y, y, pooling)
    return y


@pytest.fixture
def trained(support):
    """Makes a support with an empty cache that has seen one backward pass."""

    def make(**changes):
        fresh = support.with_config(**changes)
        step(fresh, put(support, randn(*SHAPE)))
        return fresh, put(support, randn(*SHAPE))

    return make


@on_gpus
def test_inference_pays_nothing_and_training_hits(support):
    support, x = support.with_config(), put(support, randn(*SHAPE))
    y = support.pool(x, POOLING)
    assert support.pooling_cache.stats == (0, 0, 0, 0, 0)
    support.pool_backward(x, y, y, POOLING)
    y = step(support, x)
    stats = support.pooling_cache.stats
    assert (stats.hits, stats.misses, stats.entries, stats.bytes) == (1, 1, 1, ENTRY_BYTES)
    del y
    assert support.pooling_cache.stats[3:] == (0, 0)


@on_gpus
@pytest.mark.parametrize("written", ["x", "y", "a view of x"])
def test_a_write_ends_an_entry(trained, written):
    support, x = trained()
    y = support.pool(x, POOLING)
    target = {"x": x, "y": y, "a view of x": x[1:]}[written]
    support.activate(target, "abs", out=target)
    support.pool_backward(x, y, y, POOLING)
    assert support.pooling_cache.stats == (0, 2, 0, 0, 0)


@on_gpus
def test_a_write_under_another_name_is_not_missed(trained):
    support, x = trained()
    y = support.pool(x, POOLING)
    alias = support.device.wrap(x.pointer, x.spec, owner=x)
    support.transform(alias, scale=-1, out=alias)
    support.pool_backward(x, y, y, POOLING)
    assert support.pooling_cache.stats.hits == 0


@on_gpus
@pytest.mark.parametrize(
    "budget", [{"pooling_cache_entries": 2}, {"pooling_cache_bytes": 3 * ENTRY_BYTES - 1}]
)
def test_the_least_recently_used_entry_is_evicted(trained, budget):
    support, x = trained(**budget)
    first, second = support.pool(x, POOLING), support.pool(x, POOLING)
    support.pool_backward(x, first, first, POOLING)
    third, hits = support.pool(x, POOLING), []
    for y in first, second, third:
        support.pool_backward(x, y, y, POOLING)
        hits.append(support.pooling_cache.stats.hits)
    assert hits == [2, 2, 3]
    assert support.pooling_cache.stats[2:] == (1, 2, 2 * ENTRY_BYTES)


@on_gpus
@pytest.mark.parametrize("setting", [{"pooling_cache": False}, {"pooling_cache_bytes": 8}])
def test_it_can_be_switched_off_or_too_small(trained, setting):
    support, x = trained(**setting)
    kept = step(support, x)
    assert kept.shape == (2, 2, 3, 3)
    assert (support.pooling_cache.stats.hits, support.pooling_cache.stats.entries) == (0, 0)


@on_gpus
def test_pool_does_not_fail_for_the_sake_of_indices(support):
    ledger, x = Ledger(support.device), put(support, randn(*SHAPE))
    support = dnn.get_backend(support.name, config=dnn.Config(), allocator=ledger)
    want = step(support, x).numpy()
    ledger.refuses = lambda nbytes, asked: bool(ledger.lent)
    assert_array_equal(support.pool(x, POOLING).numpy(), want)


def test_memory_that_others_can_write_is_never_cached(support):
    support, owner = support.with_config(), put(support, randn(*SHAPE))
    x = owner if support.device.is_host else support.device.wrap(owner.pointer, owner.spec)
    kept = [step(support, x) for _ in range(3)]
    assert len(kept) == 3
    assert support.pooling_cache.stats == (0, 0, 0, 0, 0)


def test_no_sequence_of_events_gives_a_wrong_gradient(support, reference):
    seen = []

    class Training(RuleBasedStateMachine):
        """`inputs` pairs tensors with their contents; `results` pairs each y with its x."""

        picks, streams = st.integers(0, 9), st.integers(0, 1)

        @initialize()
        def start(self):
            self.support = support.with_config(pooling_cache_entries=2)
            self.on = [support.device.create_stream() for _ in range(2)]
            self.inputs, self.results, self.seed = [], [], 0
            self.new_input(0)
            for pooling in POOLINGS:
                step(self.support, self.inputs[0][0], pooling)

        def contents(self):
            self.seed += 1
            return randn(*SHAPE, seed=self.seed)

        @rule(stream=streams)
        def new_input(self, stream):
            values = self.contents()
            self.inputs.append([support.device.to_device(values, stream=self.on[stream]), values])

        @rule(pick=picks, stream=streams)
        def free_input_and_reuse_its_address(self, pick, stream):
            self.inputs.pop(pick % len(self.inputs))
            self.new_input(stream)

        @rule(
            pick=picks, stream=streams, count=st.integers(1, 3), pooling=st.sampled_from(POOLINGS)
        )
        def forward(self, pick, stream, count, pooling):
            at = pick % len(self.inputs)
            for _ in range(count):
                y = self.support.pool(self.inputs[at][0], pooling, stream=self.on[stream])
                self.results.insert(0, (y, at, pooling))

        @rule(pick=picks, stream=streams, start=st.integers(0, 1))
        def overwrite_input(self, pick, stream, start):
            x, values = self.inputs[pick % len(self.inputs)]
            values[start:] = self.contents()[start:]
            self.support.transform(
                put(support, values[start:]), out=x[start:], stream=self.on[stream]
            )

        @precondition(lambda self: self.results)
        @rule(pick=picks)
        def free_result(self, pick):
            self.results.pop(pick % len(self.results))

        @precondition(lambda self: self.results)
        @rule(pick=picks, stream=streams, mixes_up=st.sampled_from([0, 0, 0, 1, 2]))
        def backward(self, pick, stream, mixes_up):
            """Sometimes with another x or descriptor than the forward's. It must follow those."""
            y, at, pooling = self.results[pick % len(self.results)]
            x, values = self.inputs[(at + (mixes_up == 1)) % len(self.inputs)]
            pooling = POOLINGS[POOLINGS.index(pooling) - (mixes_up == 2)]
            dy = np.rint(8 * self.contents()[:, :, :3, :3])
            dx = self.support.pool_backward(x, y, put(support, dy), pooling, stream=self.on[stream])
            assert_array_equal(dx.numpy(), reference.pool_backward(values, dy, dy, pooling).numpy())

        @invariant()
        def stays_within_its_budget(self):
            stats = self.support.pooling_cache.stats
            assert stats.entries <= 2
            assert stats.bytes == stats.entries * ENTRY_BYTES
            seen.append(stats)

    run_state_machine_as_test(Training, settings=settings(stateful_step_count=25))
    if not support.device.is_host:
        assert all(np.max(seen, axis=0) > [0, 2, 0, 1, 0]), "the test never reached some event"
