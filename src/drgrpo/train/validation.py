"""Scores the model as it is on the validation problems, greedily."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import numpy as np
import torch

from drgrpo.evaluate.rows import reward_values
from drgrpo.evaluate.sampling import answer
from drgrpo.train import ranks
from drgrpo.train.loop import Trainer


def validate(trainer: Trainer, step: int) -> dict[str, float]:
    """The metrics after `step` steps. One that no problem has a value for is left out."""
    config, mine = trainer.config, ranks.share(trainer.validation)
    rows: list[dict[str, Any]] = []
    if mine:
        with _random_state_kept():
            cap = config.rollout.max_new_tokens
            rows = answer(
                trainer.engine, trainer.tokenizer, mine, config, cap, trainer.rewards, step
            )
    columns: dict[str, list[float]] = {}
    for values in ranks.gather(
        [{"accuracy": row[config.reward.grading]} | reward_values(row) for row in rows]
    ):
        for name, value in values.items():
            if value is not None:
                columns.setdefault(f"validation_{name}", []).append(value)
    return {name: fmean(column) for name, column in columns.items()}


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """A reward function that draws random numbers must get the same ones in training."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python)
    np.random.set_state(numpy)
