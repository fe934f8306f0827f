"""Scores completions: the built-in answer reward plus the user's weighted functions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from drgrpo.answers import Marker, find_number
from drgrpo.config.data import PromptConfig
from drgrpo.config.reward import RewardConfig
from drgrpo.data import Problem
from drgrpo.data.prompts import asked_marker
from drgrpo.errors import UserError
from drgrpo.rewards.checkers import check_references, is_right, require_checker
from drgrpo.rewards.functions import Batch, Prompt, UserReward

BUILT_IN = "answer"


@dataclass(frozen=True)
class Scores:
    """One entry per completion. `parts` are unweighted, and keyed by the name to log them under.

    NaN is no verdict: in a part, from that function, and in `total`, from any.
    """

    total: list[float]
    parts: dict[str, list[float]]
    logged: dict[str, float]  # the means of what the functions gave to log_metric
    right: Sequence[bool | None]  # by the scorer, or else by the built-in grader


class Rewards:
    def __init__(
        self,
        config: RewardConfig,
        functions: Sequence[Callable[..., Any]] = (),
        prompt: PromptConfig | None = None,
    ) -> None:
        """`functions` join those that the config names, with weight 1."""
        require_functions(functions)
        require_checker(config.checker)
        self.config, self.prompt = config, prompt or PromptConfig()
        self.functions: dict[str, UserReward] = {}
        given = [
            UserReward.load(
                entry, "reward.functions" if entry in config.functions else "reward.accuracy"
            )
            for entry in config.all_functions
        ]
        given += map(UserReward.wrap, functions)
        for position, function in enumerate(given, 1):
            taken = function.name in (BUILT_IN, *self.functions)
            self.functions[f"{function.name}_{position}" if taken else function.name] = function
        self.scorer = self._scorer()  # its key in `functions`

    def _scorer(self) -> str | None:
        if (name := self.config.accuracy) is None:
            return None
        sources = (entry.function for entry in self.config.all_functions)
        by_source = dict(zip(sources, self.functions, strict=False))
        named = [key for key, function in self.functions.items() if name in (key, function.name)]
        if name in by_source or len(named) == 1:
            return by_source.get(name) or named[0]
        known = ", ".join(function.name for function in self.functions.values()) or "none given"
        raise UserError(
            f"reward.accuracy is {name!r}, which names {len(named) or 'none'} of the reward "
            f"functions ({known}): name one of them, or write it as file.py:name"
        )

    def __call__(
        self,
        problems: Sequence[Problem],
        prompts: Sequence[Prompt],
        completions: Sequence[str],
        completion_ids: Sequence[Sequence[int]],
        finished: Sequence[bool],
        *,
        step: int = 0,
        steps: int = 0,
        group_size: int | None = None,
        right: Sequence[bool | None] | None = None,
        verdicts_only: bool = False,
        turns: Sequence[Prompt] = (),
        environments: Sequence[Any] = (),
    ) -> Scores:
        """Every list has one entry per completion. `step` counts the updates made so far.

        `right` is what `grade` gives, for a caller who has it already. With no `group_size`, the
        completions are one group. `verdicts_only` calls none of the functions but the scorer.
        """
        counted = [bool(ended) or self.config.cut_off is None for ended in finished]
        right = right or list(map(self.grade, completions, problems))
        parts = {BUILT_IN: list(map(self._built_in, completions, problems, right, counted))}
        weights = [1.0]

        batch = Batch(
            problems, prompts, completions, completion_ids, step, steps, {}, turns, environments
        )
        for name, function in self.functions.items():
            if name == self.scorer or not verdicts_only:
                parts[name] = function(batch)
                weights.append(function.weight)
        if self.scorer:
            right = list(map(says_right, parts[self.scorer]))
        total = [_weighted_sum(row, weights) for row in zip(*parts.values(), strict=True)]
        logged = {f"{k}_logged" if k in parts else k: fmean(v) for k, v in batch.metrics.items()}

        size = group_size or len(total)
        for group in (slice(start, start + size) for start in range(0, len(total), size)):
            total[group] = self._with_cut_offs(total[group], counted[group])
        return Scores(total, parts, logged, right)

    def marker(self, problem: Problem) -> Marker:
        """The strict format."""
        return self.config.marker or asked_marker(problem, self.prompt)

    def grade(self, completion: str, problem: Problem) -> bool | None:
        """Whether a completion is right, by reward.grading. None is no grade."""
        if not (problem.answer and self.config.grades):
            return None
        return is_right(completion, problem.answer, self.config.checker, self._required(problem))

    def _required(self, problem: Problem) -> Marker | None:
        return self.marker(problem) if self.config.grading == "strict" else None

    def _built_in(
        self, completion: str, problem: Problem, right: bool | None, counted: bool
    ) -> float:
        config = self.config
        if right is None:
            return math.nan
        if right:
            return config.correct * counted
        if config.wrong_number and find_number(completion, self._required(problem)) is not None:
            return config.wrong_number * counted
        return 0.0

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuses, before any training, problems that cannot be rewarded as the user expects."""
        check_references(problems, self.config)

    def _with_cut_offs(self, group: list[float], counted: list[bool]) -> list[float]:
        lowest = min([0.0, *(reward for reward in group if not math.isnan(reward))])
        given = self.config.cut_off
        cut_off = lowest if given in ("auto", None) else float(given)
        return [
            reward if counts else cut_off for reward, counts in zip(group, counted, strict=True)
        ]


def says_right(score: float | None) -> bool | None:
    """A scorer's partial credit is a reward, but no right answer."""
    return None if score is None or math.isnan(score) else score >= 1


def require_functions(functions: Any) -> None:
    if not (isinstance(functions, list | tuple) and all(map(callable, functions))):
        raise UserError(f"`rewards` is {functions!r:.80}: pass a list of functions")


def _weighted_sum(rewards: Sequence[float], weights: Sequence[float]) -> float:
    """A function of weight 0 is only logged, so its value is no verdict."""
    terms = [w * r for w, r in zip(weights, rewards, strict=True) if w and not math.isnan(r)]
    return sum(terms) if terms else math.nan
