"""The algorithm: sample problems, roll out, reward, update."""

import gc
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from drgrpo import ranks
from drgrpo.config import Config
from drgrpo.data import Problem
from drgrpo.data.prompts import encode_prompts
from drgrpo.episodes.environments import Environments
from drgrpo.episodes.episode import Episode
from drgrpo.episodes.task import Draw, Task, chat_of
from drgrpo.errors import UserError
from drgrpo.model.loading import default_device, eos_ids, load_architecture, load_tokenizer
from drgrpo.records.migrate import Started
from drgrpo.rewards.scoring import Rewards
from drgrpo.train.faults import memory_explained
from drgrpo.train.feeds import Problems, check_problems, feed_of
from drgrpo.train.metrics import mixed_groups, summarise
from drgrpo.train.state import Row
from drgrpo.train.stopping import Stops
from drgrpo.update.extremes import keep_extremes
from drgrpo.update.losses import Objective
from drgrpo.update.plan import Demand, plan_memory
from drgrpo.update.start import engine_and_updater, start_weights


@dataclass(frozen=True)
class Passed:
    """What a caller in Python passes, beside the functions that the config names."""

    rewards: Sequence[Callable[..., Any]] = ()
    loss: Callable[..., Any] | None = None
    advantage: Callable[..., Any] | None = None
    on_step: Callable[[dict[str, float]], object] | None = None
    resume: bool | None = None
    environments: Environments | None = None  # with those that the config names


class Trainer:
    def __init__(
        self, config: Config, problems: Problems, validation: list[Problem], passed: Passed
    ) -> None:
        _require_even_shares(config)
        self.config, self.passed = config, passed
        environments = passed.environments or Environments(config.environment)
        functions = [*passed.rewards, *environments.rewards]
        self.rewards, self.environments = (
            Rewards(config.reward, functions, config.prompt),
            environments,
        )
        if not (self.rewards.functions or config.reward.grades):
            raise UserError("Nothing can be rewarded: set reward.correct, or add a function.")
        self.validation, self._listed = validation, isinstance(problems, list)
        self.tokenizer = load_tokenizer(config.model, config.model_revision)
        chat = chat_of(config, self.tokenizer, environments)
        self.feed = feed_of(problems, config, self.tokenizer, self._check)
        self.order = self.feed.order
        objective = Objective(config.update, passed.loss, passed.advantage)
        held_out = encode_prompts(validation, self.tokenizer, config.prompt) if validation else []
        longest = max([self.feed.longest, *map(len, held_out)]) + (chat.room if chat else 0)
        demand = Demand.of_training(config, longest, len(validation))
        architecture = load_architecture(config.model, config.model_revision)
        plan = plan_memory(architecture, demand, default_device())
        self.weights = start_weights(config, default_device())
        self.model = self.weights.model
        self.engine, self.updater = engine_and_updater(
            self.weights,
            objective,
            plan,
            min(len(self.tokenizer), self.weights.policy.shape.vocab_rows),
            config.rollout.temperature,
            eos_ids=eos_ids(self.model, self.tokenizer),
            kernels=config.kernels,
        )
        self.task = Task(config, self.engine, self.tokenizer, self.rewards, chat)
        self.stops = Stops()

    def step(self, step: int, so_far: Sequence[Row] = ()) -> tuple[dict[str, float], list[Episode]]:
        """One step, counted from 1. Returns its metrics and every rank's episodes.

        `so_far` is the metrics of the earlier steps, for a source of problems.
        """
        config, started = self.config, time.perf_counter()

        with self.stops.at_once():
            mine = ranks.share(self.feed.take(step, so_far))
            problems, prompts = [each.problem for each in mine], [each.prompt for each in mine]
            played = self.task.play(problems, prompts, self._draw(step), step - 1)
        rewards = torch.tensor([each.reward for each in played.episodes]).view(len(mine), -1)
        episodes = ranks.gather(played.episodes)  # and no rank updates if another has stopped

        kept = keep_extremes(played.prompts, played.rollout, rewards, config.update.extremes)
        with self.stops.on_insisting(), memory_explained(config, self.updater.micro_batch_tokens):
            learned = self.updater.step(*kept)

        mixed = mixed_groups(episodes, config.rollout.group_size)
        self.feed.note(mixed)
        metrics = summarise(episodes, mixed, time.perf_counter() - started, config.reward)
        return metrics | learned | played.seconds, episodes

    def started(self) -> Started:
        """What training starts from. Ask before any weight is loaded or trained."""
        weights = dict(self.model.named_parameters()) | self.weights.trained
        objective = [*filter(None, (self.passed.loss, self.passed.advantage))]
        data = self.feed.problems, self.validation, self.feed.prompts
        return Started(self.config, *data, weights, self.passed.rewards, objective)

    def _check(self, problems: list[Problem]) -> None:
        """All of a list, or the first that a stream or a source gives."""
        if self.environments.used or not self._listed:  # any other list was, before any work
            check_problems(problems, self.config, bool(self.rewards.functions))
        self.rewards.check([*problems, *self.validation])
        self.environments.check([*problems, *self.validation])

    def _draw(self, step: int) -> Draw:
        settings = self.config.rollout
        return Draw(
            **settings.model_dump(include={*Draw._fields}),
            seed=_step_seed(self.config.seed, step),
            first_row=ranks.index() * settings.prompts // ranks.count() * settings.group_size,
        )


@contextmanager
def short_collections() -> Iterator[None]:
    """Hides what exists now from the garbage collector, whose walks over it leave the GPU idle."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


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
