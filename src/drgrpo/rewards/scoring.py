"""Scores completions: the built-in answer reward plus the user's weighted functions."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from drgrpo.answers import find_number
from drgrpo.config.reward import RewardConfig
from drgrpo.config.task_files import reward_files
from drgrpo.data import Problem
from drgrpo.rewards.checkers import is_right, require_checker
from drgrpo.rewards.functions import Batch, UserReward, source_of

BUILT_IN = "answer"


@dataclass(frozen=True)
class Scores:
    """One entry per completion. `parts` are unweighted, and keyed by the name to log them under."""

    total: list[float]
    parts: dict[str, list[float]]
    correct: list[bool]


class Rewards:
    def __init__(self, config: RewardConfig, functions: Sequence[Callable[..., Any]] = ()) -> None:
        """`functions` join those that the config names, with weight 1."""
        require_checker(config.checker)
        self.config = config
        self.marker = config.marker if config.grading == "strict" else None
        self.functions: dict[str, UserReward] = {}
        given = [*map(UserReward.load, config.functions), *map(UserReward.wrap, functions)]
        for position, function in enumerate(given, 1):
            taken = function.name in (BUILT_IN, *self.functions)
            self.functions[f"{function.name}_{position}" if taken else function.name] = function

        sources = [file.read_bytes() for file in reward_files(config)]
        sources += [source_of(function).encode() for function in functions]
        self.fingerprint = hashlib.sha256(b"\0".join(sources)).hexdigest()

    def __call__(
        self,
        problems: Sequence[Problem],
        prompts: Sequence[str],
        completions: Sequence[str],
        completion_ids: Sequence[Sequence[int]],
        finished: Sequence[bool],
        *,
        step: int = 0,
        steps: int = 0,
    ) -> Scores:
        """Every argument has one entry per completion. `step` counts the updates made so far."""
        cut_off = self.config.cut_off
        counted = [bool(ended) or cut_off is None for ended in finished]
        graded = [
            self._grade(completion, problem.answer) if counts else (False, 0.0)
            for problem, completion, counts in zip(problems, completions, counted, strict=True)
        ]
        total = [reward for _, reward in graded]
        parts = {BUILT_IN: total}

        batch = Batch(problems, prompts, completions, completion_ids, step, steps)
        for name, function in self.functions.items():
            parts[name] = function(batch)
            total = [a + function.weight * b for a, b in zip(total, parts[name], strict=True)]
        parts = {name: [value] * len(total) for name, value in batch.metrics.items()} | parts

        if cut_off is not None:
            total = [r if counts else cut_off for r, counts in zip(total, counted, strict=True)]
        return Scores(total, parts, [correct for correct, _ in graded])

    def _grade(self, completion: str, answer: str) -> tuple[bool, float]:
        if is_right(completion, answer, self.config.checker, self.marker):
            return True, self.config.correct
        if self.config.wrong_number and find_number(completion, self.marker) is not None:
            return False, self.config.wrong_number
        return False, 0.0
