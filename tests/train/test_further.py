"""Training a finished run further."""

import signal
from pathlib import Path

import pytest
import torch
from project import contents, unpack_stored
from safetensors.torch import load_file

import drgrpo
from drgrpo.audit.findings import audit
from drgrpo.records.files import read_rows
from drgrpo.records.record import read_record
from drgrpo.stages.changes import changes
from drgrpo.stages.running import run_stage
from drgrpo.stages.settings import resolve
from drgrpo.train.loop import Trainer

RUN = Path("results/python")
FURTHER = {"train.further": True}


@pytest.fixture
def before_steps(monkeypatch):
    """Calls what is appended to it with the trainer and the step, as each step begins."""
    actions, step = [], Trainer.step

    def watched(trainer, number, so_far):
        for action in actions:
            action(trainer, number)
        return step(trainer, number, so_far)

    monkeypatch.setattr(Trainer, "step", watched)
    return actions


def test_only_adams_moments_tell_it_from_an_unbroken_run(tiny_run, outputs, before_steps):
    tiny_run(steps=3)
    shorter = contents(RUN)
    before_steps.append(lambda _, step: step == 6 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(drgrpo.UserError, match="Stopped after step 5"):
        tiny_run(**FURTHER)
    assert contents(RUN) == shorter

    begun = []
    before_steps[:] = [lambda _, step: begun.append(step)]
    tiny_run(**FURTHER)
    further = outputs(Path())
    assert begun == [6, 7, 8]
    assert contents(RUN / "replaced/1") == shorter
    assert read_record(RUN / "train").details["further_from"] == [3]
    assert audit(RUN) == []

    before_steps[:] = [lambda t, step: step == 4 and t.updater.optimizer.state.clear()]
    tiny_run(resume=False)
    assert outputs(Path()) == further


def test_more_steps_alone_start_again_and_so_does_a_run_with_none_left(
    tiny_run, before_steps, caplog
):
    begun = []
    before_steps.append(lambda _, step: begun.append(step))
    tiny_run(steps=1)
    tiny_run(steps=2)
    tiny_run(steps=2, resume=False, **FURTHER)
    assert begun == [1, 1, 2, 1, 2]
    assert "holds no model of under 2 steps: training from the start" in caplog.text


def test_other_settings_or_problems_are_refused(tiny_run):
    tiny_run(steps=1)
    shorter = contents(RUN)
    with pytest.raises(drgrpo.UserError, match=r"differs in seed, the problems: .* run=NAME"):
        tiny_run(problems=[{"question": "Why?"}], seed=1, **FURTHER)
    with pytest.raises(drgrpo.UserError, match=r"used up train\.max_minutes"):
        tiny_run(**FURTHER, **{"train.max_minutes": 1e-9})
    assert contents(RUN) == shorter


def test_a_run_that_kept_its_best_model_carries_on_from_that_step(tiny_run, before_steps):
    def falling(completion_ids, trainer_state):
        return [ids[0] % 2 - 9 * abs(trainer_state.global_step - 3) for ids in completion_ids]

    tiny_run(reward=falling, steps=4, **{"train.keep_best": True})
    best, begun = contents(RUN)["train/model/model.safetensors"], []
    before_steps.append(lambda _, step: begun.append(step))
    rows = tiny_run(reward=falling, steps=5, **{"train.keep_best": True}, **FURTHER).metrics
    assert begun == [4, 5]
    assert [row["step"] for row in rows] == list(range(6))
    assert contents(RUN)["train/model/model.safetensors"] == best


def test_the_first_releases_runs_carry_on(before_steps, monkeypatch):
    monkeypatch.setattr("drgrpo.train.loop.default_device", lambda: torch.device("cpu"))
    unpack_stored()
    folder, starts = Path("results/finished/train"), []
    rows = read_rows(folder / "metrics.jsonl")
    weights = load_file(folder / "model/model.safetensors")

    def note(trainer, step):
        same = all(torch.equal(w, weights[name]) for name, w in trainer.model.named_parameters())
        starts.append((step, trainer.order.dealt, same))

    def config(**changes):
        given = {"run": "finished", "steps": 5, "gpu": None} | FURTHER | changes
        return resolve(given).config

    before_steps.append(note)
    with pytest.raises(drgrpo.UserError, match="differs in seed"):
        run_stage(config(seed=1), "train")
    run_stage(config(), "train")
    assert starts == [(5, 8, True)]
    assert read_rows(folder / "metrics.jsonl")[:5] == rows
    assert changes(resolve({"run": "finished", "gpu": None}).config, "train") == []

    before_steps.clear()
    first = read_rows(RUN / "train/metrics.jsonl")  # its `fit` left no record
    settings = {"model": "model", "steps": 2, "rollout": {"max_new_tokens": 2}} | FURTHER
    assert drgrpo.fit([{"question": "1 + 1?", "answer": 2}], **settings).metrics[:-1] == first
