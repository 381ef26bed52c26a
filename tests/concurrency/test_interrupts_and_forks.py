import os
import threading

import pytest

from dnnbackend.interrupts import always, ensuring
from dnnbackend.locks import new_lock
from tests.helpers import in_child


@pytest.mark.parametrize("scenario", ["on_streams", "capturing"])
def test_calls_are_right_after_an_interrupt_at_any_line(support, scenario, tmp_path):
    assert int(in_child("concurrency.interrupted", support.name, scenario, tmp_path)) > 200


@pytest.mark.backend("rocm", "cuda")  # on the reference, tuning includes it
def test_calls_are_right_after_an_interrupt_in_planning(support, tmp_path):
    assert int(in_child("concurrency.interrupted", support.name, "planning", tmp_path)) > 200


@pytest.mark.parametrize("scenario", ["in_threads", pytest.param("tuning", marks=pytest.mark.slow)])
def test_an_interrupt_at_any_line_leaves_no_thread_or_setting_behind(scenario, tmp_path):
    assert int(in_child("concurrency.interrupted", "reference", scenario, tmp_path)) > 200


@pytest.mark.parametrize("raised", [KeyboardInterrupt, TimeoutError])
def test_clean_up_outlasts_repeated_interrupts(raised):
    attempts = []

    def clean_up():
        attempts.append(None)
        if len(attempts) < 4:
            raise raised

    with pytest.raises(raised):
        always(lambda: None, clean_up)
    assert len(attempts) == 4


def test_the_first_signal_is_the_one_raised():
    signals = [KeyboardInterrupt]

    def clean_up():
        if signals:
            raise signals.pop()

    with pytest.raises(SystemExit), ensuring(clean_up):
        raise SystemExit


def test_a_clean_up_that_always_fails_raises_its_error():
    with pytest.raises(FileNotFoundError):
        always(lambda: 1 / 0, lambda: os.stat(""))


def test_a_child_works_wherever_another_thread_stood_at_the_fork(tmp_path):
    assert int(in_child("concurrency.forked", tmp_path)) > 8


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_forking_thread_keeps_its_own_locks():
    with (lock := new_lock()):
        if not (process := os.fork()):
            taken = []
            thread = threading.Thread(target=lambda: taken.append(lock.acquire(blocking=False)))
            thread.start()
            thread.join()
            os._exit(int(taken != [False]))
    assert os.waitpid(process, 0)[1] == 0
