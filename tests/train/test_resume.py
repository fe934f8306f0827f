import json
import logging
import math
import os
import resource
import signal
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest
import torch
import warm

from drgrpo.errors import UserError
from drgrpo.records.record import read_record
from drgrpo.train.loop import Trainer


@contextmanager
def before_step(number, action):
    """Calls action(trainer) as that step begins, and yields the steps that were begun."""
    step, begun = Trainer.step, []

    def disturbed(trainer, current, so_far):
        begun.append(current)
        if current == number:
            action(trainer)
        return step(trainer, current, so_far)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", disturbed)
        yield begun


def saved():
    return sorted(Path().glob("results/python/checkpoints/*/*"))


@pytest.fixture
def stop_at(tiny_run):
    def stop(step, number=signal.SIGTERM, **changes):
        with (
            before_step(step + 1, lambda _: signal.raise_signal(number)),
            pytest.raises(UserError, match=f"Stopped after step {step}"),
        ):
            tiny_run(**changes)

    return stop


@pytest.fixture
def resumes_exactly(tiny_run, outputs, unbroken):
    def check(after_step, **changes):
        with before_step(None, None) as begun:
            tiny_run(**changes)
        assert begun[0] == after_step + 1
        assert outputs(Path()) == outputs(unbroken)

    return check


def test_ten_kills_change_nothing(tiny_run_script, tiny_model_folder, outputs, unbroken):
    alike = warm.environment(torch.get_num_threads())
    command = [sys.executable, tiny_run_script, tiny_model_folder, "--killed"]
    done = subprocess.run(command, env=alike, stdout=subprocess.PIPE, check=True)
    tries = [line.split() for line in done.stdout.decode().splitlines()]

    assert [status for status, *_ in tries] == [str(-signal.SIGKILL)] * 10
    assert any("partial" in folders for folders in tries)
    assert any("step-00000002" in folders for folders in tries)
    assert outputs(Path()) == outputs(unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_and_stops(stop_at, resumes_exactly, number, request):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    handler = signal.getsignal(number)
    stop_at(5, number)
    assert [path.name for path in saved()] == ["step-00000004", "step-00000005"]
    assert signal.getsignal(number) == handler
    resumes_exactly(5, **{"train.checkpoint_every": 7})


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(stop_at, resumes_exactly, caplog, name):
    stop_at(3)
    file = saved()[-1] / name
    os.truncate(file, file.stat().st_size - 1)
    resumes_exactly(2)
    assert "damaged checkpoint" in caplog.text


def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint(tiny_run, resumes_exactly):
    # A limit on file size makes real writes fail part-way, as a full disk does.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with (
            before_step(3, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))),
            pytest.raises(UserError, match=r"free some disk space.*step-00000002$"),
        ):
            tiny_run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in saved()] == ["step-00000002"]
    resumes_exactly(2)


def poison_the_gradient(trainer):
    trainer.weights.policy.final_norm.register_hook(lambda grad: grad * math.nan)


def run_out_of_memory(trainer):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def run_out_in_the_update(trainer):
    trainer.updater.step = lambda *_: run_out_of_memory(trainer)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (poison_the_gradient, "norm is nan"),
        (run_out_of_memory, "out of memory: free what other programs"),
        (run_out_in_the_update, r"out of memory: lower update.micro_batch_tokens from \d+"),
    ],
)
def test_a_fault_is_explained_and_loses_nothing(tiny_run, resumes_exactly, fault, message):
    with before_step(4, fault), pytest.raises(UserError, match=f"{message}.*step-00000003$"):
        tiny_run()
    resumes_exactly(3, **{"update.micro_batch_tokens": 1000})


@pytest.mark.gpu
def test_a_gpu_that_really_runs_out_of_memory_loses_nothing(tiny_run):
    def take_the_memory_away(trainer):
        stretch = trainer.engine._stretch
        stretch.take().untyped_storage().resize_(0)
        stretch.size = 2**40  # which the next rollout asks for

    message = "ran out of memory.*step-00000003$"
    with before_step(4, take_the_memory_away), pytest.raises(UserError, match=message):
        tiny_run(device="cuda")
    with before_step(None, None) as begun:
        tiny_run(device="cuda")
    assert begun == [4, 5, 6, 7, 8]


def test_a_linear_schedule_carries_on_where_it_stopped(tiny_run, stop_at):
    linear = {"update.schedule": "linear", "update.learning_rate": 8e-4}
    stop_at(3, **linear)
    assert tiny_run(**linear).metrics[4]["learning_rate"] == pytest.approx(5e-4)


def other_reward(completions, **_):
    return [len(text) for text in completions]


@pytest.mark.parametrize(
    "what",
    ["seed", "update.kl", "the problems", "the rewards' code", "the start weights", "the code"],
)
def test_another_runs_checkpoint_is_named_and_left_alone(
    tiny_run, stop_at, caplog, monkeypatch, what
):
    stop_at(1)
    (theirs,) = saved()
    changes = {
        "seed": {"seed": 1},
        "update.kl": {"update.kl": 0},
        "the problems": {"problems": [{"question": "Why?"}]},
        "the rewards' code": {"reward": other_reward},
        "the start weights": {"model": str(theirs)},  # a checkpoint is also a model to start from
        "the code": {},
    }[what]
    if what == "the code":
        monkeypatch.setattr("drgrpo.records.fingerprint.of_code", lambda *entries: "edited")

    with caplog.at_level(logging.WARNING), before_step(None, None) as begun:
        tiny_run(**changes, **{"train.max_minutes": 1e-9}, resume=True)
    assert begun == [1]
    assert what in caplog.text.partition("which differs in: ")[2]
    assert saved() == [theirs]


def test_a_checkpoint_resumes_across_an_upgrade(stop_at, resumes_exactly):
    stop_at(3)
    file = saved()[-1] / "state.json"
    state = json.loads(file.read_text())
    state["inputs"] |= {"version": "0.2.9", "code": "older"}
    file.write_text(json.dumps(state))
    resumes_exactly(3)
    assert read_record(Path("results/python/train")).details["earlier_code"] == ["0.2.9"]
    assert saved() == []


def test_a_newer_format_is_refused_and_kept(tiny_run, stop_at):
    stop_at(1)
    file = saved()[0] / "state.json"
    file.write_text(json.dumps({"format": 3}))
    with pytest.raises(UserError, match="newer drgrpo"):
        tiny_run()
    assert file.exists()


@pytest.mark.gpu
def test_a_gpu_run_resumes_bit_for_bit(tiny_run, stop_at, outputs, tmp_path_factory):
    with chdir(unbroken := tmp_path_factory.mktemp("on_a_gpu")):
        tiny_run(device="cuda")
    stop_at(3, device="cuda")
    with before_step(None, None) as begun:
        rows = tiny_run(device="cuda").metrics
    assert begun[0] == 4
    assert outputs(Path()) == outputs(unbroken)
    assert all(row["logprob_gap"] < 0.05 for row in rows[1:])


def test_muon_resumes_to_the_weights_of_an_unbroken_run(tiny_run, stop_at):
    def weights(run, **update):
        return (tiny_run(run=run, update=update).model / "model.safetensors").read_bytes()

    stop_at(2, run="broken", update={"optimizer": "muon"})
    resumed = weights("broken", optimizer="muon")
    assert resumed == weights("whole", optimizer="muon") != weights("adamw")
