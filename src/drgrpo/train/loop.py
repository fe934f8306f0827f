"""The algorithm: sample problems, roll out, reward, update."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from drgrpo import ranks
from drgrpo.config import Config
from drgrpo.data import Problem
from drgrpo.data.prompts import encode_prompts
from drgrpo.episodes.episode import Episode
from drgrpo.episodes.task import Draw, Task
from drgrpo.errors import UserError
from drgrpo.model.loading import default_device, eos_ids, load_tokenizer
from drgrpo.rewards.scoring import Rewards
from drgrpo.train.faults import memory_explained
from drgrpo.train.metrics import mixed_groups, summarise
from drgrpo.train.order import Order
from drgrpo.train.setup import engine_and_updater, start_weights
from drgrpo.update.extremes import keep_extremes
from drgrpo.update.losses import Objective


@dataclass(frozen=True)
class Passed:
    """The functions that a caller in Python passes, beside those that the config names."""

    rewards: Sequence[Callable[..., Any]] = ()
    loss: Callable[..., Any] | None = None
    advantage: Callable[..., Any] | None = None
    on_step: Callable[[dict[str, float]], object] | None = None


class Trainer:
    def __init__(
        self, config: Config, problems: list[Problem], validation: list[Problem], passed: Passed
    ) -> None:
        _require_even_shares(config)
        self.config, self.passed = config, passed
        self.rewards = Rewards(config.reward, passed.rewards)
        self.rewards.check([*problems, *validation])
        self.problems, self.validation = problems, validation
        self.tokenizer = load_tokenizer(config.model, config.model_revision)
        self.prompts = encode_prompts(problems, self.tokenizer, config.prompt)
        objective = Objective(config.update, passed.loss, passed.advantage)
        self.weights = start_weights(config, default_device())
        self.model = self.weights.model
        self.engine, self.updater = engine_and_updater(
            self.weights,
            objective,
            min(len(self.tokenizer), self.weights.policy.shape.vocab_rows),
            config.rollout.temperature,
            eos_ids=eos_ids(self.model, self.tokenizer),
            kernels=config.kernels,
        )
        self.task = Task(config, self.engine, self.tokenizer, self.rewards)
        revisits = int(config.rollout.revisit * config.rollout.prompts)
        self.order = Order(len(problems), config.seed, revisits)

    def step(self, step: int) -> tuple[dict[str, float], list[Episode]]:
        """One step, counted from 1. Returns its metrics and every rank's episodes."""
        config, started = self.config, time.perf_counter()

        chosen = self.order.take(config.rollout.prompts)
        mine = ranks.share(chosen)
        problems, prompts = [self.problems[i] for i in mine], [self.prompts[i] for i in mine]

        episodes, rollout, seconds = self.task.play(problems, prompts, self._draw(step), step - 1)
        rewards = torch.tensor([episode.reward for episode in episodes]).view(len(mine), -1)

        rollout, rewards = keep_extremes(rollout, rewards, config.update.extremes)
        with memory_explained(config, self.updater.micro_batch_tokens):
            learned = self.updater.step(prompts, rollout, rewards)

        episodes = ranks.gather(episodes)
        mixed = mixed_groups(episodes, config.rollout.group_size)
        self.order.note(chosen, mixed)
        metrics = summarise(episodes, mixed, time.perf_counter() - started, config.reward)
        return metrics | learned | seconds, episodes

    def _draw(self, step: int) -> Draw:
        settings = self.config.rollout
        return Draw(
            **settings.model_dump(include={*Draw._fields}),
            seed=_step_seed(self.config.seed, step),
            first_row=ranks.index() * settings.prompts // ranks.count() * settings.group_size,
        )


def _step_seed(seed: int, step: int) -> int:
    """The sampler's only random state, so a resumed run draws what an unbroken one would."""
    return int.from_bytes(hashlib.sha256(f"{seed} {step}".encode()).digest()[:8]) >> 1


def _require_even_shares(config: Config) -> None:
    parts = config.update.minibatches * ranks.count()
    if config.rollout.prompts % parts:
        raise UserError(
            f"rollout.prompts is {config.rollout.prompts}, but must be a multiple of {parts}: "
            f"update.minibatches ({config.update.minibatches}) times the ranks ({ranks.count()})."
        )
