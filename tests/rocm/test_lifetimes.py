"""What is created, and when it is freed."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import dnnbackend as dnn
from dnnbackend.binding import live_objects
from tests.hipsim import control
from tests.rocm.helpers import miopen_problems, needs_simulator, ones, spec

pytestmark = pytest.mark.backend("rocm")


@pytest.fixture
def fresh(support):
    """Opens another support, whose handle has compiled nothing."""
    gc.collect()
    return lambda: type(support)(dnn.Config())


def run_everything(support):
    for problem, algorithm in miopen_problems(support):
        support.plan(problem, algorithm=algorithm)(*ones(support, problem))


def test_close_frees_every_descriptor_plan_and_handle(fresh):
    before = +live_objects
    with fresh() as opened:
        run_everything(opened)
        assert {"miopenHandle", "miopenFusionPlan"} <= set(live_objects - before)
    assert +live_objects == before


@needs_simulator
def test_close_frees_all_device_memory_and_kernels(support, fresh):
    def live():
        support.device.allocator.trim()
        return control.counters()[:5]

    before = live()
    with fresh() as opened:
        run_everything(opened)
        assert control.counters().live_modules > before[4]
    assert live() == before


def test_a_dropped_support_finishes_its_work_before_it_is_freed(support, fresh):
    before, opened = +live_objects, fresh()
    x = support.device.to_device(numpy.ones((1, 2, 4, 4), "float32"))
    y = opened.convolve(x, x, dnn.ConvolutionDescriptor())
    del opened
    gc.collect()
    assert +live_objects == before
    assert y.numpy().item() == 32


def test_copies_and_plans_keep_the_handle(fresh):
    before, opened = +live_objects, fresh()
    copy = opened.with_config(scratch_limit=0)
    assert copy.handle is opened.handle
    opened.close()
    x = spec(1, 2, 4, 4)
    plan = copy.plan(copy.problem("convolve", x, x, dnn.ConvolutionDescriptor()))
    operands = ones(copy, plan.problem)
    copy.close()
    assert plan(*operands).numpy().item() == 32
    del plan
    assert +live_objects == before


@needs_simulator
def test_ever_new_shapes_do_not_pile_up_kernels(fresh, monkeypatch):
    monkeypatch.setattr("dnnbackend.rocm.support.LAUNCHES_PER_HANDLE", 2)
    for module in "planner", "dispatch":
        monkeypatch.setattr(f"dnnbackend.planning.{module}.PLAN_CACHE_ENTRIES", 2)
    with fresh() as opened:

        def planned(step):  # MIOpen compiles im2col for each of these
            x, w = spec(1, 2, 3, 16), spec(2, 2, 1, 2)
            conv = dnn.ConvolutionDescriptor(stride=(1, step))
            return opened.plan(opened.problem("convolve", x, w, conv), algorithm="gemm_91")

        kept, modules = planned(1), []
        for step in range(2, 11):
            planned(step)
            gc.collect()
            modules.append(control.counters().live_modules)
        assert modules[0] < max(modules[:4]) == max(modules[4:])
        assert (kept(*ones(opened, kept.problem)).numpy() == 4).all()


def test_the_handle_outlives_a_stream_that_it_last_used(support, fresh):
    x = support.device.to_device(numpy.ones((1, 2, 4, 4), "float32"))
    with fresh() as opened:
        for mode in "max", "average":  # the second is planned after the first's stream is gone
            with support.device.create_stream() as stream:
                y = opened.pool(x, dnn.PoolingDescriptor(mode, 4), stream=stream)
            assert y.numpy().ravel().tolist() == [1, 1]


@needs_simulator
def test_planning_survives_a_lack_of_memory_for_the_trial_run(fresh):
    with fresh() as opened:
        problem = opened.problem("pool", spec(1, 2, 4, 4), dnn.PoolingDescriptor("average", 4))
        opened.device.allocator.trim()
        with control.failing_allocation():
            plan = opened.plan(problem)
        assert plan.algorithm == "miopen"
        assert plan(*ones(opened, problem)).numpy().ravel().tolist() == [1, 1]


def test_threads_share_a_support_and_its_plans_each_on_its_own_stream(support):
    device, conv = support.device, dnn.ConvolutionDescriptor()

    def work(value):
        with device.create_stream() as stream:
            x, w, bias = (
                device.to_device(numpy.full(shape, value, "float32"), stream=stream)
                for shape in [(1 + value % 2, 8, 5, 5), (8, 8, 3, 3), (8,)]
            )
            results = [
                (
                    support.convolve(x, w, conv, stream=stream),
                    support.fused_convolve(x, w, conv, bias=bias, stream=stream),
                )
                for _ in range(50)
            ]
            return {(a.numpy().mean(), b.numpy().mean()) for a, b in results}

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, range(1, 5)))
    assert found == [{(72 * v * v, 72 * v * v + v)} for v in range(1, 5)]


def test_normal_use_prints_nothing(fresh, capfd):
    with fresh() as opened:
        run_everything(opened)
    assert capfd.readouterr() == ("", "")
