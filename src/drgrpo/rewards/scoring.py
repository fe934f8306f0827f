"""Scores completions: the built-in answer reward plus the user's weighted functions."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from drgrpo.answers import find_number
from drgrpo.config.reward import RewardConfig
from drgrpo.data import Problem
from drgrpo.errors import UserError
from drgrpo.rewards.checkers import check_references, is_right, require_checker
from drgrpo.rewards.functions import Batch, Prompt, UserReward

log = logging.getLogger(__name__)

BUILT_IN = "answer"


@dataclass(frozen=True)
class Scores:
    """One entry per completion. `parts` are unweighted, and keyed by the name to log them under.

    NaN is no verdict: in a part, from that function, and in `total`, from any.
    """

    total: list[float]
    parts: dict[str, list[float]]
    logged: dict[str, float]  # the means of what the functions gave to log_metric


class Rewards:
    def __init__(self, config: RewardConfig, functions: Sequence[Callable[..., Any]] = ()) -> None:
        """`functions` join those that the config names, with weight 1."""
        require_functions(functions)
        require_checker(config.checker)
        self.config = config
        self._warned: set[str] = set()
        self.marker = config.marker if config.grading == "strict" else None
        self.functions: dict[str, UserReward] = {}
        given = [*map(UserReward.load, config.functions), *map(UserReward.wrap, functions)]
        for position, function in enumerate(given, 1):
            taken = function.name in (BUILT_IN, *self.functions)
            self.functions[f"{function.name}_{position}" if taken else function.name] = function

    def __call__(
        self,
        problems: Sequence[Problem],
        prompts: Sequence[Prompt],
        completions: Sequence[str],
        completion_ids: Sequence[Sequence[int]],
        finished: Sequence[bool],
        *,
        step: int | None = 0,
        steps: int = 0,
        right: Sequence[bool | None] | None = None,
    ) -> Scores:
        """Every list has one entry per completion. `step` counts the updates made so far.

        With None for it, the user's functions are left out. `right` is what `grade` gives, for a
        caller who has it already.
        """
        cut_off = self.config.cut_off
        counted = [bool(ended) or cut_off is None for ended in finished]
        right = right or list(map(self.grade, completions, (each.answer for each in problems)))
        parts = {BUILT_IN: list(map(self._built_in, completions, right, counted))}
        weights = [1.0]

        self._warn_of_typed_answers(problems)
        batch = Batch(problems, prompts, completions, completion_ids, step or 0, steps)
        for name, function in self.functions.items() if step is not None else ():
            parts[name] = function(batch)
            weights.append(function.weight)
        total = [_weighted_sum(row, weights) for row in zip(*parts.values(), strict=True)]
        logged = {f"{k}_logged" if k in parts else k: fmean(v) for k, v in batch.metrics.items()}

        if cut_off is not None and not all(counted):
            total = [r if counts else cut_off for r, counts in zip(total, counted, strict=True)]
            if self.functions and any(reward < cut_off for reward in total):
                self._warn_once(
                    "A cut-off completion gets %g, which is more than some finished ones get, so "
                    "rambling pays: lower reward.cut_off, or set it to null",
                    cut_off,
                )
        return Scores(total, parts, logged)

    def grade(self, completion: str, answer: str) -> bool | None:
        """Whether a completion is right, by reward.grading. None is no grade."""
        return is_right(completion, answer, self.config.checker, self.marker) if answer else None

    def _built_in(self, completion: str, right: bool | None, counted: bool) -> float:
        config = self.config
        if right is None or not (config.correct or config.wrong_number):
            return math.nan
        if right:
            return config.correct * counted
        gave_one = config.wrong_number and find_number(completion, self.marker) is not None
        return config.wrong_number if gave_one and counted else 0.0

    def check(self, problems: Sequence[Problem]) -> None:
        """Warns, before any training, of problems that cannot be rewarded as the user expects."""
        check_references(problems, self.config)
        self._warn_of_typed_answers(problems)

    def _warn_of_typed_answers(self, problems: Sequence[Problem]) -> None:
        typed = next((p for p in problems if p.original_answer is not None), None)
        readers = [name for name, f in self.functions.items() if typed and f.reads_answer_as_text]
        if typed and readers:
            self._warn_once(
                "The data has the answer %.40r, but %s gets it as the text %.40r, unlike in TRL: "
                "take the argument `original_answer` to get it as the data has it",
                typed.original_answer,
                " and ".join(readers),
                typed.answer,
            )

    def _warn_once(self, message: str, *values: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *values)


def require_functions(functions: Any) -> None:
    if not (isinstance(functions, list | tuple) and all(map(callable, functions))):
        raise UserError(f"`rewards` is {functions!r:.80}: pass a list of functions")


def _weighted_sum(rewards: Sequence[float], weights: Sequence[float]) -> float:
    """A function of weight 0 is only logged, so its value is no verdict."""
    terms = [w * r for w, r in zip(weights, rewards, strict=True) if w and not math.isnan(r)]
    return sum(terms) if terms else math.nan
