"""The best model so far by validation. Its weights wait in the host's memory."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from drgrpo.errors import UserError
from drgrpo.train.loop import Trainer


class Best:
    """Holds nothing unless train.keep_best is set."""

    def __init__(self, trainer: Trainer) -> None:
        self._trained, self.wanted = trainer.weights.trained, trainer.config.train.keep_best
        by_reward = bool(trainer.rewards.functions)
        self.metric = "validation_reward" if by_reward else "validation_accuracy"
        if self.wanted and not any(by_reward or each.answer for each in trainer.validation):
            raise UserError(
                "train.keep_best has nothing to choose by: give validation problems, with answers "
                "or a reward function."
            )
        self.state: dict[str, Any] = {}  # its score, and the run's place when it was validated
        self.weights: dict[str, Tensor] = {}

    def offer(self, metrics: Mapping[str, float], place: dict[str, Any]) -> None:
        """Of two models with one score the later wins, so a flat curve keeps what was learned."""
        score = metrics.get(self.metric)
        if self.wanted and score is not None and score >= self.state.get("score", -math.inf):
            self.state = {"score": score, "place": place}
            for name, weight in self._trained.items():
                if name in self.weights:
                    self.weights[name].copy_(weight.detach())
                else:
                    self.weights[name] = weight.detach().to("cpu", copy=True)
