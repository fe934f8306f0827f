"""Has a model answer held-out problems, with no training around it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from drgrpo.config import Config
from drgrpo.data import Problem
from drgrpo.data.prompts import encode_prompts
from drgrpo.episodes.environments import Environments
from drgrpo.episodes.task import Draw, Task, chat_of
from drgrpo.evaluate.rows import as_row
from drgrpo.model.loading import (
    default_device,
    eos_ids,
    load_architecture,
    load_model,
    load_tokenizer,
)
from drgrpo.rewards.scoring import Rewards
from drgrpo.update.plan import Demand, plan_memory
from drgrpo.update.start import engine_alone


class Answerer:
    """Starts with `config.model`, and has room for `problems`.

    One engine serves every model, and keeps its graphs. The GPU holds only the packed weights.
    """

    def __init__(
        self,
        config: Config,
        rewards: Rewards,
        problems: Sequence[Problem],
        revision: str | None,
        environments: Environments,
    ) -> None:
        tokenizer, device = load_tokenizer(config.model, revision), default_device()
        samples, cap = max(config.evaluation.pass_at, default=1), config.evaluation.max_new_tokens
        longest = max(map(len, encode_prompts(problems, tokenizer, config.prompt)))
        environments.check(problems)
        chat = chat_of(config, tokenizer, environments)
        longest += chat.room if chat else 0
        demand = Demand(len(problems), len(problems) * samples, longest, cap, None, config.kernels)
        plan = plan_memory(load_architecture(config.model, revision), demand, device)
        model = load_model(config.model, revision, device="cpu")
        tokens = {"vocab_size": len(tokenizer), "eos_ids": eos_ids(model, tokenizer)}
        engine, self._decoder = engine_alone(model, plan, device, kernels=config.kernels, **tokens)
        self.task = Task(config, engine, tokenizer, rewards, chat)

    def load(self, trained: Path) -> None:
        self._decoder.load(load_model(str(trained), device="cpu"))

    def rows(self, problems: Sequence[Problem]) -> list[dict[str, Any]]:
        task, config, settings = self.task, self.task.config, self.task.config.evaluation
        # Every model is judged as at the last step, or a reward's schedule would pass for a gain.
        episodes = task.answer(problems, settings.max_new_tokens, config.steps)
        rows = [as_row(index, episode, task.rewards) for index, episode in enumerate(episodes)]
        judged = task.rewards.scorer or any(each.right is not None for each in episodes)
        if (ks := list(settings.pass_at)) and judged:
            draw = Draw(max(ks), settings.max_new_tokens, settings.pass_at_temperature, config.seed)
            for row, group in zip(rows, task.sample(problems, draw, config.steps), strict=True):
                row |= {"pass_at": ks, "samples": [episode.completion for episode in group]}
                if task.rewards.scorer:
                    row["samples_right"] = [episode.right for episode in group]
        return rows
