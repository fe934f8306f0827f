"""Validation by reward, and the best model."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import drgrpo
from drgrpo.audit.findings import audit
from drgrpo.records.record import read_record
from drgrpo.rollout import Engine

TRAIN = Path("results/python/train")
BEST = {"train.keep_best": True}


@pytest.fixture
def fit(tiny_model_folder):
    def call(problems, rewards=(), validation=(), **changes):
        settings = {"model": str(tiny_model_folder), "steps": 1, "reward.cut_off": None}
        settings["rollout"] = {"prompts": 2, "group_size": 2, "max_new_tokens": 3}
        return drgrpo.fit(problems, rewards=rewards, validation=validation, **settings | changes)

    return call


def say(monkeypatch, texts):
    """Row n of every rollout reads texts[n]."""
    generate, ended = Engine.generate, []

    def noting(engine, *arguments, on_finished, **options):
        def note(rows, part):
            ended[:] = rows
            on_finished(rows, part)

        return generate(engine, *arguments, on_finished=note, **options)

    monkeypatch.setattr(Engine, "generate", noting)
    monkeypatch.setattr(
        "drgrpo.episodes.task.completion_texts", lambda *_: [texts[n % len(texts)] for n in ended]
    )


def same_weights(*folders):
    ours, theirs = (load_file(Path(folder) / "model.safetensors") for folder in folders)
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_each_function_is_averaged_over_the_problems_that_it_judges(fit):
    def level(level):
        return level

    def never(completions):
        return [None] * len(completions)

    problems = [{"question": "?", "level": level} for level in (1, None, 4)]
    trained = fit(problems[:1], [level, never], problems)
    assert trained.metrics[0] == {
        "step": 0,
        "validation_reward": 2.5,
        "validation_reward/level": 2.5,
    }
    assert read_record(TRAIN).details["validation_reward_after"] == 2.5


def test_accuracy_is_over_the_problems_that_have_an_answer(fit, monkeypatch):
    say(monkeypatch, ["7", "7", "7"])
    problems = [{"question": "?", "answer": 7}, {"question": "?", "answer": 8}, {"question": "?"}]
    row = fit(problems[:1], [], problems, **{"reward.correct": 3}).metrics[0]
    assert (row["validation_accuracy"], row["validation_reward"]) == (0.5, 1.5)


@pytest.mark.parametrize(("grading", "share"), [("lenient", 2 / 3), ("strict", 1 / 3)])
def test_pass_at_k_is_the_share_of_problems_with_a_right_sample(fit, monkeypatch, grading, share):
    samples = ["1", "#### 7", "7", "7", "1", "2", "7", "7"]
    say(monkeypatch, samples)
    problems = [*[{"question": "?", "answer": 7}] * 3, {"question": "?"}]
    changes = {"steps": 0, "train.pass_at": 2, "reward.grading": grading}
    assert fit(problems[:1], [], problems, **changes).metrics[0]["validation_pass_at_k"] == share


def test_pass_at_k_changes_no_weight(tiny_run, unbroken, outputs):
    tiny_run(**{"train.pass_at": 3})
    assert outputs(Path())["weights"] == outputs(unbroken)["weights"]


def test_a_function_gets_chats_and_the_step_as_in_training(fit):
    calls = []

    def seen(prompts, completions, completion_ids, topic, trainer_state):
        calls.append((prompts[0], completions[0][0]["role"], topic[0], trainer_state.global_step))
        return list(map(len, completion_ids))

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    problems = [{"prompt": chat, "topic": "sky"}]
    fit(problems, [seen], problems)
    assert calls == [(chat, "assistant", "sky", step) for step in (0, 0, 1)]


def test_a_function_that_needs_groups_is_told_why_it_failed(fit):
    def paired(completions):
        return [completions[index ^ 1] == text for index, text in enumerate(completions)]

    with pytest.raises(drgrpo.UserError, match=r"paired raised.*one completion each.*return None"):
        fit([{"question": "?"}], [paired], [{"question": "!"}])


@pytest.mark.parametrize("function", [lambda completions, topic: [], lambda completions: 1.0])
def test_a_function_of_the_wrong_form_is_not_told_to_return_none(fit, function):
    with pytest.raises(drgrpo.UserError, match=r"needs 'topic'|not a list") as caught:
        fit([{"question": "?"}], [function], [{"question": "!"}])
    assert "return None" not in str(caught.value)


def test_a_rewards_random_numbers_depend_on_the_seed_and_the_step_alone(fit):
    def noisy(completions):
        return [random.random() + np.random.rand() + torch.rand(()).item() for _ in completions]

    def rewards(*validation, **changes):
        rows = fit([{"question": "?"}], [noisy], validation, steps=2, **changes).metrics
        return [row["reward"] for row in rows[-2:]]

    plain = rewards()
    assert plain == rewards({"question": "!"}) != rewards(seed=1)
    assert plain[0] != plain[1]


def test_a_sample_shows_why_it_got_its_reward(fit):
    def half(completions):
        return [0.5] * len(completions)

    fit([{"question": "?"}], [half], **{"reward.cut_off": -1})
    sample = json.loads((TRAIN / "samples.jsonl").read_text().splitlines()[0])
    assert (sample["finished"], sample["reward"]) == (False, -1)
    assert sample["rewards"] == {"answer": None, "half": 0.5}


def test_no_steps_leave_the_start_model_and_its_validation(tiny_run, tiny_model_folder):
    trained = tiny_run(steps=0)
    assert [row["step"] for row in trained.metrics] == [0]
    assert same_weights(trained.model, tiny_model_folder)
    assert audit(TRAIN.parent) == []


def best_at_3(completion_ids, trainer_state):
    step = trainer_state.global_step
    if os.environ.get("FAIL_AT") == str(step):
        raise RuntimeError
    return [sum(token < 100 for token in ids) + 99 * (step == 3) for ids in completion_ids]


def test_the_best_model_is_kept_through_a_crash(tiny_run, monkeypatch, caplog):
    after_3 = tiny_run(reward=best_at_3, steps=3, run="short").model
    with monkeypatch.context() as patch, pytest.raises(drgrpo.UserError, match="step-00000007"):
        patch.setenv("FAIL_AT", "7")
        tiny_run(reward=best_at_3, **BEST)
    os.truncate(max(Path().glob("results/python/checkpoints/*/*/best.safetensors")), 9)

    trained = tiny_run(reward=best_at_3, **BEST)
    assert "damaged checkpoint" in caplog.text
    assert [row["step"] for row in trained.metrics] == list(range(9))
    assert same_weights(trained.model, after_3)
    details = read_record(TRAIN).details
    assert (details["steps"], details["best_step"]) == (8, 3)
    assert details["validation_reward_after"] == trained.metrics[3]["validation_reward"]
    assert audit(TRAIN.parent) == []


def test_without_functions_the_best_is_the_last_of_the_most_accurate(fit, monkeypatch):
    accuracies = iter([0.2, 0.6, 0.6, 0.4])
    monkeypatch.setattr(
        "drgrpo.train.run.validate",
        lambda task, problems, step: {
            "validation_accuracy": next(accuracies),
            "validation_reward": step,
        },
    )
    problems = [{"question": "?", "answer": 1}]
    fit(problems, [], problems, steps=3, **BEST, **{"train.validate_every": 1})
    assert read_record(TRAIN).details["best_step"] == 2


def test_a_run_with_the_grader_off_and_no_function_is_refused(fit):
    with pytest.raises(drgrpo.UserError, match="Nothing can be rewarded"):
        fit([{"question": "?", "answer": 1}], **{"reward.correct": 0})


def test_the_best_model_needs_validation(fit):
    with pytest.raises(drgrpo.UserError, match="keep_best has nothing to choose by"):
        fit([{"question": "?", "answer": 1}], **BEST)
