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
from drgrpo.episodes.grading import Graded, Grading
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
        revisits = int(config.rollout.revisit * config.rollout.prompts)
        self.order = Order(len(problems), config.seed, revisits)

    def step(self, step: int) -> tuple[dict[str, float], list[Graded]]:
        """One step, counted from 1. Returns its metrics and every rank's graded completions."""
        settings = self.config.rollout
        started = time.perf_counter()

        chosen = self.order.take(settings.prompts)
        mine = ranks.share(chosen)
        prompts = [self.prompts[index] for index in mine]
        grading = Grading(
            [self.problems[i] for i in mine], self.rewards, self.tokenizer, self.config
        )

        rollout = self.engine.generate(
            prompts,
            settings.group_size,
            settings.max_new_tokens,
            settings.temperature,
            _step_seed(self.config.seed, step),
            top_k=settings.top_k,
            top_p=settings.top_p,
            first_row=ranks.index() * len(mine) * settings.group_size,
            on_finished=grading.read,
        )
        rolled_out = time.perf_counter()

        graded = grading.finish(step)
        rewards = torch.tensor([row.reward for row in graded]).view(len(mine), -1)
        rewarded = time.perf_counter()

        rollout, rewards = keep_extremes(rollout, rewards, self.config.update.extremes)
        with memory_explained(self.config, self.updater.micro_batch_tokens):
            metrics = self.updater.step(prompts, rollout, rewards)

        graded = ranks.gather(graded)
        mixed = mixed_groups(graded, settings.group_size)
        self.order.note(chosen, mixed)
        metrics |= {
            "seconds_rollout": rolled_out - started,
            "seconds_reward": rewarded - rolled_out,
        }
        return summarise(graded, mixed, time.perf_counter() - started) | metrics, graded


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
