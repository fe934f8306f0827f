"""The algorithm: sample problems, roll out, reward, update."""

import hashlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from drgrpo.config import Config
from drgrpo.data import Problem
from drgrpo.data.prompts import encode_prompts, prompt_text
from drgrpo.errors import UserError
from drgrpo.evaluate.sampling import answer
from drgrpo.model.loading import default_device, eos_ids, load_model, load_tokenizer
from drgrpo.rewards.scoring import Rewards
from drgrpo.rollout import Engine, Rollout
from drgrpo.rollout.text import completion_texts, token_lists
from drgrpo.train import ranks
from drgrpo.train.metrics import Graded, mixed_groups, summarise
from drgrpo.train.order import Order
from drgrpo.train.update import Updater


@dataclass(frozen=True)
class Passed:
    """The functions that a caller in Python passes, beside those that the config names."""

    rewards: Sequence[Callable[..., Any]] = ()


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
        self.model = load_model(config.model, config.model_revision, device=default_device())
        vocab_size = len(self.tokenizer)
        self.engine = Engine(
            self.model,
            vocab_size=vocab_size,
            eos_ids=eos_ids(self.model, self.tokenizer),
            kernels=config.kernels,
        )
        self.updater = Updater(
            self.model, config.update, vocab_size, config.rollout.temperature, self.engine.dtype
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

        rollout = self.engine.generate(
            prompts,
            settings.group_size,
            settings.max_new_tokens,
            settings.temperature,
            _step_seed(self.config.seed, step),
            top_k=settings.top_k,
            top_p=settings.top_p,
            first_row=ranks.index() * len(mine) * settings.group_size,
        )
        rolled_out = time.perf_counter()

        graded = self._grade([self.problems[index] for index in mine], rollout, step)
        rewards = torch.tensor([row.reward for row in graded]).view(len(mine), -1)
        rewarded = time.perf_counter()

        self.updater.schedule((step - 1) / self.config.steps)
        metrics = self.updater.step(prompts, rollout, rewards)

        graded = ranks.gather(graded)
        mixed = mixed_groups(graded, settings.group_size)
        self.order.note(chosen, mixed)
        metrics |= {
            "seconds_rollout": rolled_out - started,
            "seconds_reward": rewarded - rolled_out,
        }
        return summarise(graded, mixed, time.perf_counter() - started) | metrics, graded

    def validate(self) -> float:
        """Greedy accuracy on the validation problems, graded as the reward grades."""
        config, mine = self.config, ranks.share(self.validation)
        rows: list[Any] = []
        if mine:
            rows = answer(self.engine, self.tokenizer, mine, config, config.rollout.max_new_tokens)
        return statistics.fmean(ranks.gather([row[config.reward.grading] for row in rows]))

    def _grade(self, problems: list[Problem], rollout: Rollout, step: int) -> list[Graded]:
        config = self.config
        problems = [problem for problem in problems for _ in range(config.rollout.group_size)]
        ids, finished = token_lists(rollout), rollout.finished.tolist()
        texts = completion_texts(rollout, self.tokenizer)
        asked = [prompt_text(problem, config.prompt) for problem in problems]
        scores = self.rewards(
            problems, asked, texts, ids, finished, step=step - 1, steps=config.steps
        )
        return [
            Graded(
                question=problem.question,
                answer=problem.answer,
                completion=texts[row],
                tokens=len(ids[row]),
                finished=finished[row],
                correct=scores.correct[row],
                reward=scores.total[row],
                parts={name: values[row] for name, values in scores.parts.items()},
            )
            for row, problem in enumerate(problems)
        ]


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
