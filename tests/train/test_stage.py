import json
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from drgrpo.config.load import load_config
from drgrpo.errors import UserError
from drgrpo.rewards.checkers import GRADER
from drgrpo.stages.changes import inputs_of
from drgrpo.stages.running import run_stage
from drgrpo.train.stage import train


class Recorder:
    def __init__(self):
        self.rows, self.tables = [], {}

    def metrics(self, step, values):
        self.rows.append({"step": step, **values})

    def table(self, name, step, rows):
        self.tables[name, step] = rows


@pytest.mark.parametrize("preset", ["gpu", "cpu", "article"])
def test_each_preset_trains_and_tells_the_tracker_what_it_writes(tiny_model_folder, preset):
    config = load_config(
        {
            "preset": preset,
            "model": str(tiny_model_folder),
            "data": "generated",
            "steps": 3,
            "dataset": {"generated_train_size": 16, "validation_size": 4, "test_size": 4},
            "rollout": {"prompts": 4, "group_size": 2, "max_new_tokens": 4},
            "train": {"validate_every": 2},
        }
    )
    run_stage(config, "prepare_data")
    tracker = Recorder()
    outcome = train(config, config.folder("train"), tracker, inputs_of(config, "train"))

    lines = (config.folder("train") / "metrics.jsonl").read_text().splitlines()
    assert tracker.rows == [json.loads(line) for line in lines]
    assert [row["step"] for row in tracker.rows] == [0, 1, 2, 3]
    assert [row["step"] for row in tracker.rows if "validation_accuracy" in row] == [0, 2, 3]
    assert list(tracker.tables) == [("samples", 1), ("samples", 2), ("samples", 3)]
    assert (outcome.details["steps"], outcome.details["grader"]) == (3, GRADER)


def test_the_reward_rises(tiny_run):
    rows = tiny_run(steps=20, **{"update.learning_rate": 5e-3}).metrics
    rewards = [row["reward"] for row in rows[1:]]
    assert statistics.fmean(rewards[-4:]) > statistics.fmean(rewards[:4]) + 1


def test_every_step_has_its_metrics(unbroken, outputs):
    expected = {"reward", "reward/answer", "reward/low_ids", "accuracy", "length_wrong", "kl"}
    expected |= {"cut_off_share", "mixed_share", "entropy", "clip_share", "gradient_norm"}
    for row in outputs(unbroken)["metrics"][1:]:
        assert expected <= row.keys()
        assert row["logprob_gap"] < 0.05  # the checkpoint's own sampling defaults would show here
        assert row["reward"] == pytest.approx(row["reward/answer"] + row["reward/low_ids"])


def test_the_result_is_a_normal_fp32_checkpoint(unbroken, tiny_model_folder):
    folders = unbroken / "results/python/train/model", tiny_model_folder
    after, report = AutoModelForCausalLM.from_pretrained(folders[0], output_loading_info=True)
    before = AutoModelForCausalLM.from_pretrained(tiny_model_folder)
    assert not any(report.values())
    assert after.dtype == torch.float32
    assert sorted(after.generation_config.eos_token_id) == [0, 2]
    assert not any(map(torch.equal, after.parameters(), before.parameters()))
    assert len({AutoTokenizer.from_pretrained(folder).chat_template for folder in folders}) == 1
    assert not list(unbroken.glob("results/python/checkpoints/*"))


def test_cut_offs_and_ties_are_warned_of_once_with_their_settings(tiny_run, caplog):
    tiny_run(**{"reward.cut_off": 0, "rollout.max_new_tokens": 2})
    assert caplog.text.count("cut off at 2 tokens: raise rollout.max_new_tokens") == 1
    assert caplog.text.count("groups tie, and a tied group teaches nothing: raise rollout.") == 1
    caplog.clear()
    tiny_run()
    assert "groups tie" not in caplog.text


def test_another_seed_gives_another_run(tiny_run, outputs, unbroken, tmp_path):
    tiny_run(seed=1)
    assert outputs(tmp_path)["samples"] != outputs(unbroken)["samples"]


def test_a_time_limit_ends_the_run_with_a_validated_model(tiny_run):
    trained = tiny_run(**{"train.max_minutes": 1e-9})
    assert trained.metrics[-1]["step"] == 1
    assert "validation_accuracy" in trained.metrics[-1]
    assert (trained.model / "model.safetensors").exists()


def test_minibatches_must_divide_the_prompts(tiny_run):
    with pytest.raises(UserError, match=r"rollout\.prompts is 4, but must be a multiple of 3"):
        tiny_run(**{"update.minibatches": 3})


@pytest.mark.parametrize(
    ("schedule", "warmup", "factors"),
    [
        ("linear", 0, [1, 3 / 4, 2 / 4, 1 / 4]),
        ("constant", 2, [1 / 3, 2 / 3, 1, 1]),
        ("linear", 1, [1 / 2, 3 / 4, 2 / 4, 1 / 4]),
    ],
)
def test_the_rate_warms_up_and_follows_its_schedule(
    tiny_run, monkeypatch, schedule, warmup, factors
):
    rates = []
    monkeypatch.setattr(
        "torch.optim.AdamW.step", lambda optimizer: rates.append(optimizer.param_groups[0]["lr"])
    )
    tiny_run(steps=4, update={"learning_rate": 2, "schedule": schedule, "warmup_steps": warmup})
    assert rates == pytest.approx([2 * factor for factor in factors])
