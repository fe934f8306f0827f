"""Scores the model as it is on the validation problems."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import numpy as np
import torch

from drgrpo import ranks
from drgrpo.evaluate.rows import regrade, reward_values
from drgrpo.evaluate.sampling import answer, sample
from drgrpo.train.loop import Trainer


def validate(trainer: Trainer, step: int) -> dict[str, float]:
    """The metrics after `step` steps. One that no problem has a value for is left out."""
    columns: dict[str, list[float]] = {}
    for values in ranks.gather(_scores(trainer, step)):
        for name, value in values.items():
            if value is not None:
                columns.setdefault(f"validation_{name}", []).append(value)
    return {name: fmean(column) for name, column in columns.items()}


def _scores(trainer: Trainer, step: int) -> list[dict[str, float | None]]:
    """Of each of this rank's problems: greedy, and for pass@k sampled at training's temperature."""
    config, places = trainer.config, ranks.share(list(range(len(trainer.validation))))
    if not places:
        return []
    task = trainer.engine, trainer.tokenizer, ranks.share(trainer.validation), config
    cap, grading = config.rollout.max_new_tokens, config.reward.grading
    with _random_state_kept():
        rows = answer(*task, cap, trainer.rewards, step)
    scores = [{"accuracy": row[grading]} | reward_values(row) for row in rows]
    if k := config.train.pass_at:
        sampled = sample(*task, k, cap, config.rollout.temperature, first_row=places[0] * k)
        for score, row, texts in zip(scores, rows, sampled, strict=True):
            right = (regrade(row | {"completion": text})[grading == "lenient"] for text in texts)
            score["pass_at_k"] = any(right) if row["answer"] else None
    return scores


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """A reward function that draws random numbers must get the same ones in training."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python)
    np.random.set_state(numpy)
