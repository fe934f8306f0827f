"""Whatever ends training, the last finished step is saved, and the run then carries on exactly."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from drgrpo.errors import UserError
from drgrpo.rewards.functions import UserReward
from drgrpo.update.updater import Updater

RARELY = {"train.checkpoint_every": 99}


def saved():
    return [int(path.name[5:]) for path in Path().glob("results/python/checkpoints/*/step-*")]


def on_call(monkeypatch, owner, name, number, action):
    function, calls = getattr(owner, name), iter(range(1, 999))

    def disturbed(*arguments):
        if next(calls) == number:
            action()
        return function(*arguments)

    monkeypatch.setattr(owner, name, disturbed)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def hang():
    threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGTERM]).start()
    time.sleep(60)


def swallow():
    with suppress(BaseException):
        hang()


def hang_until_it_is_saved():
    def wait():
        for _ in range(600):
            if saved():
                return
            time.sleep(0.1)
        os._exit(1)

    with ThreadPoolExecutor() as pool:  # whose exit waits for its thread
        pool.submit(wait)
        hang()


# The reward is called for step 0's validation, steps 1 to 3, step 3's validation, and step 4.
@pytest.mark.parametrize(
    ("call", "action", "step", "message"),
    [
        (4, lambda: 1 / 0, 2, "low_ids raised ZeroDivisionError"),
        (5, lambda: 1 / 0, 3, "low_ids raised ZeroDivisionError"),
        (5, hang, 3, "Stopped after step 3"),
        (6, swallow, 3, "Stopped after step 3"),
        (3, hang_until_it_is_saved, 1, "Stopped after step 1"),
    ],
)
def test_a_reward_that_fails_or_hangs_costs_no_finished_step(
    tiny_run, outputs, unbroken, monkeypatch, call, action, step, message
):
    on_call(monkeypatch, UserReward, "_call", call, action)
    with pytest.raises(UserError, match=message):
        tiny_run(**RARELY)
    assert saved() == [step]
    tiny_run(**RARELY)
    assert outputs(Path()) == outputs(unbroken)


def test_an_update_finishes_first_and_its_step_is_told_once(
    tiny_run, outputs, unbroken, monkeypatch
):
    on_call(monkeypatch, Updater, "_descend", 2, terminate)
    rows = []
    with pytest.raises(UserError, match="Stopped after step 2"):
        tiny_run(on_step=rows.append, **RARELY)
    assert saved() == [2]
    assert tiny_run(on_step=rows.append).metrics == rows
    assert outputs(Path()) == outputs(unbroken)


def test_weights_from_the_middle_of_an_update_are_never_saved(tiny_run, monkeypatch):
    def insist():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    on_call(monkeypatch, Updater, "_descend", 8, insist)
    with pytest.raises(UserError, match=r"step-00000002$"):
        tiny_run(**{"update.epochs": 2})
    assert saved() == [2]


def test_a_forked_worker_still_dies_of_sigterm_and_nohup_still_holds(tiny_run, monkeypatch):
    def fork():
        signal.raise_signal(signal.SIGHUP)
        worker = multiprocessing.get_context("fork").Process(target=terminate)
        worker.start()
        worker.join()
        assert (worker.exitcode, saved()) == (-signal.SIGTERM, [])

    on_call(monkeypatch, UserReward, "_call", 3, fork)
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert tiny_run(steps=2).metrics[-1]["step"] == 2
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_pipe_whose_reader_has_gone_ends_nothing():
    """As after Ctrl-C under `| tee`."""
    reading, writing = os.pipe()
    os.close(reading)
    code = "from drgrpo.progress import console; console.out('Stopping'); print('went on')"
    done = subprocess.run([sys.executable, "-c", code], stderr=writing, stdout=subprocess.PIPE)
    os.close(writing)
    assert done.stdout == b"went on\n"
