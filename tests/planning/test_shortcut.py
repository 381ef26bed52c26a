"""The usual call goes past `Plan.run`, and every other call still gets all of its care."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnbackend as dnn
from dnnbackend.planning.plan import Plan
from dnnbackend.planning.shortcut import AddressLaunch
from dnnbackend.runtime.tensor import array_at


class Subtracting(dnn.DnnSupport):
    """Its "add" is `a - b`, so that operands in the wrong order would show."""

    name = "subtracting"
    failure = None

    def elementwise_runners(self, problem):
        def enqueue(stream, addresses):
            if self.failure:
                raise self.failure
            a, b, y = map(array_at, addresses[1:], problem.operands.values(), [None] * 3)
            np.subtract(a, b, out=y)

        yield dnn.Runner("subtract", AddressLaunch(problem, enqueue), handles=problem.features)


@pytest.fixture
def backend():
    return Subtracting()


@pytest.fixture
def operands(backend):
    return [backend.device.to_device(np.full(4, value, np.float32)) for value in (5, 2)]


@pytest.fixture(params=["method", "plan"])
def subtract(request, backend, operands):
    if request.param == "plan":
        return backend.plan(backend.problem("elementwise", "add", *operands))
    return lambda *inputs, **options: backend.elementwise("add", *inputs, **options)


@pytest.fixture
def careful_runs(monkeypatch):
    runs, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda *arguments: runs.append(1) or run(*arguments))
    return runs


def test_the_usual_call_takes_it(subtract, operands, careful_runs):
    first, second = subtract(*operands), subtract(*reversed(operands))
    assert_array_equal([first.numpy(), second.numpy()], [[3] * 4, [-3] * 4])
    assert not careful_runs


def test_a_stream_is_ordered_once_and_then_takes_it(backend, subtract, operands, careful_runs):
    with backend.device.create_stream() as stream:
        results = [subtract(*operands, stream=stream) for _ in range(3)]
        assert {result.memory.writer for result in results} == {stream}
    assert len(careful_runs) == 1


def test_a_capture_records_the_call(backend, subtract, operands):
    subtract(*operands)
    with backend.device.capture() as graph:
        result = subtract(*operands)
    np.asarray(operands[0])[...] = 9
    graph.replay()
    assert_array_equal(result.numpy(), 7)


def test_bad_arguments_are_still_named(backend, subtract, operands):
    (closed := backend.device.create_stream()).close()
    subtract(*operands)
    for options, words in ({"stream": closed}, "closed"), ({"scratch": 3}, "scratch must be"):
        with pytest.raises(dnn.InvalidArgumentError, match=words):
            subtract(*operands, **options)
    with pytest.raises(dnn.InvalidArgumentError, match=r"\bb\b"):
        subtract(operands[0], operands[1][:3])


def test_a_librarys_error_names_the_problem(backend, subtract, operands):
    backend.failure = dnn.LibraryError("launch", 3)
    with pytest.raises(dnn.LibraryError) as caught:
        subtract(*operands)
    assert caught.value.problem.op.name == "elementwise"


def test_a_named_tuple_stays_one_when_only_its_first_output_exists():
    class Layers(dnn.DnnSupport):
        def linear_runners(self, problem):
            yield dnn.Runner("nothing", AddressLaunch(problem, lambda stream, addresses: None))

    backend = Layers()
    x = backend.device.to_device(np.ones((3, 3), np.float32))
    for _ in range(2):
        y, reserve = backend.linear_training(x, x)
        assert (y.shape, reserve) == ((3, 3), None)
