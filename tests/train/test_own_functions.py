"""A user's loss, advantage and on_step."""

import math
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from drgrpo.config.update import UpdateConfig
from drgrpo.errors import UserError
from drgrpo.objective import dr_grpo_loss
from drgrpo.update.losses import Objective

NAN = math.nan


def test_our_loss_passed_in_gives_the_defaults_weights(tiny_run, outputs, unbroken):
    rows = []
    trained = tiny_run(loss=lambda *arguments: dr_grpo_loss(*arguments), on_step=rows.append)
    assert outputs(Path()) == outputs(unbroken)
    assert rows == trained.metrics


def test_an_advantage_of_zeros_changes_no_weight(tiny_run, tiny_model_folder):
    trained = tiny_run(advantage=torch.zeros_like, **{"update.kl": 0})
    both = (load_file(each / "model.safetensors") for each in (trained.model, tiny_model_folder))
    torch.testing.assert_close(*both, atol=0, rtol=0)


def test_the_config_names_a_loss_and_an_advantage(tiny_run, outputs, unbroken, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(
        "from drgrpo.objective import dr_grpo_loss, group_advantages\n"
        "def upside_down(rewards): return -group_advantages(rewards)\n"
        "def loss(new, old, advantages, *rest): return dr_grpo_loss(new, old, -advantages, *rest)\n"
    )
    tiny_run(**{"update.loss": "mine.py:loss", "update.advantage": "mine.py:upside_down"})
    assert outputs(Path()) == outputs(unbroken)


@pytest.mark.parametrize(
    ("kind", "fault", "message"),
    [
        ("loss", lambda *_: 1 / 0, "raised ZeroDivisionError"),
        ("loss", lambda *_: sys.exit(0), "raised SystemExit"),
        ("loss", lambda logprobs, *_: logprobs, r"returned shape \[12, 6\]"),
        ("loss", lambda logprobs, *_: logprobs.sum() * NAN, "returned NaN"),
        ("loss", lambda logprobs, *_: (logprobs * 0).sqrt().sum(), "has a gradient that is NaN"),
        ("loss", lambda _, old, *rest: old.sum(), "does not depend on `logprobs`"),
        ("advantage", lambda rewards: rewards.flatten(), r"returned shape \[12\]"),
        ("advantage", lambda rewards: rewards.tolist(), "returned a list"),
        ("on_step", lambda row: row["absent"], "raised KeyError"),
    ],
)
def test_a_failing_function_is_named_and_the_last_checkpoint_stays(tiny_run, kind, fault, message):
    late, last = [], 3 if kind == "on_step" else 2

    def mine(*arguments):
        sound = {"loss": dr_grpo_loss, "advantage": torch.clone, "on_step": len}[kind]
        late.extend(Path().glob("results/python/checkpoints/*/step-*"))
        return (fault if late else sound)(*arguments)

    with pytest.raises(UserError, match=f"the {kind} function mine {message}.*step-0000000{last}$"):
        tiny_run(**{kind: mine})
    assert late[0].exists()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1.0, -1.0, 0, 0]),
        ({"advantage": "std"}, [0.7071, -0.7071, 0, 0]),
        ({"loss": "grpo"}, [0.7071, -0.7071, 0, 0]),
        ({"loss": "grpo", "advantage": "none"}, [1.0, -1.0, 0, 0]),
        ({"advantage": "mean"}, [0.5, -0.5, 0, 0]),
    ],
)
def test_a_completion_with_no_verdict_is_left_out_of_its_group(settings, expected):
    rewards = torch.tensor(
        [[3, 1, NAN, NAN], [NAN, -0.1, -0.1, -0.1], [NAN] * 4, [NAN, 5, NAN, NAN]]
    )
    found = Objective(UpdateConfig(**settings)).advantages(rewards)
    assert found[:4].tolist() == pytest.approx(expected, abs=1e-3)
    assert not found[4:].any()


def test_no_verdict_never_wins_among_negative_rewards(tiny_run):
    def picky(completions):
        return [None if row % 3 == 0 else -1.0 for row in range(len(completions))]

    given = []
    problems = [{"question": "Why?"}]
    rows = tiny_run(
        problems=problems, reward=picky, advantage=lambda r: given.append(r) or r * 0
    ).metrics
    assert all(row["reward"] == -1 and row["mixed_share"] == 0 for row in rows[1:])
    assert all((rewards == -1).all() for rewards in given)
    assert "NaN" not in Path("results/python/train/samples.jsonl").read_text()
