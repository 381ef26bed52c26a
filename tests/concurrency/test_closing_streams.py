"""A tensor remembers its stream, so its users meet that stream while its owner closes it."""

import threading

import numpy as np
import pytest

from tests.concurrency.lines import at_visit, visits
from tests.helpers import get, put

USES = {
    "read": lambda support, held: support.activate(held[0], "relu"),
    "write": lambda support, held: support.activate(held[1], "relu", out=held[0]),
    "download": lambda support, held: held[0].numpy(),
    "free": lambda support, held: (support.activate(held[0], "relu"), held.pop(0)),
}
TAKES_A_STREAM = {"raw_event_record": 1, "raw_stream_wait": 0, "raw_stream_synchronize": 0}
TAKES_A_STREAM |= {"raw_download": 3, "raw_stream_is_capturing": 0}


@pytest.fixture
def misuses(support, monkeypatch):
    """The calls that were given a destroyed stream. They do not reach the device."""
    device, destroyed, found = support.device, set(), []
    create, destroy = device.raw_stream_create, device.raw_stream_destroy

    def created():
        destroyed.discard(handle := create())
        return handle

    def checked(name, at):
        function = getattr(device, name)
        return lambda *given: found.append(name) if given[at] in destroyed else function(*given)

    monkeypatch.setattr(device, "raw_stream_create", created)
    monkeypatch.setattr(device, "raw_stream_destroy", lambda h: (destroyed.add(h), destroy(h)))
    for name, at in TAKES_A_STREAM.items():
        monkeypatch.setattr(device, name, checked(name, at))
    return found


@pytest.mark.parametrize("use", USES)
def test_another_thread_may_close_the_stream_at_any_line(support, misuses, use):
    x = put(support, np.arange(8))

    def attempt(run):
        stream = support.device.create_stream()
        held = [support.activate(x, "relu", stream=stream), x]
        closer = threading.Thread(target=stream.close)

        def close():
            closer.start()
            closer.join(0.005)  # it may have to wait for this thread

        outcome = run(lambda: USES[use](support, held), close)
        if closer.ident:
            closer.join()
        stream.close()
        assert get(held[0]).tolist() == list(range(8))
        return outcome

    attempt(lambda call, close: call())
    every = attempt(lambda call, close: visits(call, last_too=True))
    chosen = [visit for visit in every if "runtime" in visit[0][0]]
    for visit in chosen:
        attempt(lambda call, close, visit=visit: at_visit(visit, call, close))
        assert misuses == [], visit
    assert len(chosen) > 20


def test_a_free_waits_for_readers_wherever_its_stream_closes(reference, monkeypatch):
    device, x, waited_for = reference.device, put(reference, np.arange(8)), []
    monkeypatch.setattr(device, "raw_event_record", lambda event, on: waited_for.append(on))

    def attempt(run):
        with device.create_stream() as home, device.create_stream() as reader:
            held = [reference.activate(x, "relu", stream=home)]
            reference.activate(held[0], "relu", stream=reader, out=np.empty(8, x.dtype))
            closer = threading.Thread(target=home.close)
            waited_for.clear()
            outcome = run(held.clear, lambda: (closer.start(), closer.join(0.005)))
            if closer.ident:
                closer.join()
            assert reader.handle in waited_for
        return outcome

    for visit in attempt(lambda call, close: visits(call, last_too=True)):
        attempt(lambda call, close, visit=visit: at_visit(visit, call, close))
