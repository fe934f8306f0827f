"""Scores completions: the built-in answer reward plus the user's weighted functions."""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from drgrpo.answers import find_number
from drgrpo.config.reward import RewardConfig
from drgrpo.config.task_files import reward_files
from drgrpo.data import Problem
from drgrpo.errors import UserError
from drgrpo.rewards.checkers import is_right, require_checker, warn_of_unmatchable
from drgrpo.rewards.functions import Batch, Prompt, UserReward
from drgrpo.rewards.loading import source_of

log = logging.getLogger(__name__)

BUILT_IN = "answer"


@dataclass(frozen=True)
class Scores:
    """One entry per completion. `parts` are unweighted, and keyed by the name to log them under.

    NaN is no verdict: in a part, from that function, and in `total`, from any.
    """

    total: list[float]
    parts: dict[str, list[float]]
    correct: list[bool]


class Rewards:
    def __init__(self, config: RewardConfig, functions: Sequence[Callable[..., Any]] = ()) -> None:
        """`functions` join those that the config names, with weight 1."""
        if callable(functions) or isinstance(functions, str):
            raise UserError("`rewards` is a list of functions: write rewards=[function]")
        require_checker(config.checker)
        self.config = config
        self._warned: set[str] = set()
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
        prompts: Sequence[Prompt],
        completions: Sequence[str],
        completion_ids: Sequence[Sequence[int]],
        finished: Sequence[bool],
        *,
        step: int = 0,
        steps: int = 0,
        graded: Sequence[tuple[bool, float]] | None = None,
    ) -> Scores:
        """Every list has one entry per completion. `step` counts the updates made so far.

        `graded` is what `built_in` gives, for a caller who has it already.
        """
        cut_off = self.config.cut_off
        counted = [bool(ended) or cut_off is None for ended in finished]
        answers = (problem.answer for problem in problems)
        graded = graded or list(map(self.built_in, completions, answers, finished))
        parts = {BUILT_IN: [reward for _, reward in graded]}
        weights = [1.0]

        self._warn_of_typed_answers(problems)
        batch = Batch(problems, prompts, completions, completion_ids, step, steps)
        for name, function in self.functions.items():
            parts[name] = function(batch)
            weights.append(function.weight)
        total = [_weighted_sum(row, weights) for row in zip(*parts.values(), strict=True)]
        for name, values in batch.metrics.items():
            parts[f"{name}_logged" if name in parts else name] = [fmean(values)] * len(total)

        if cut_off is not None and not all(counted):
            total = [r if counts else cut_off for r, counts in zip(total, counted, strict=True)]
            if self.functions and any(reward < cut_off for reward in total):
                self._warn_once(
                    "A cut-off completion gets %g, which is more than some finished ones get, so "
                    "rambling pays: lower reward.cut_off, or set it to null",
                    cut_off,
                )
        return Scores(total, parts, [correct for correct, _ in graded])

    def built_in(self, completion: str, answer: str, finished: bool = True) -> tuple[bool, float]:
        """Whether a completion is right, and its built-in reward: NaN where that does not apply."""
        config = self.config
        completion = completion if finished or config.cut_off is None else ""
        if not answer:
            return False, math.nan
        right = is_right(completion, answer, config.checker, self.marker)
        if not (config.correct or config.wrong_number):
            return right, math.nan
        if right:
            return True, config.correct
        if config.wrong_number and find_number(completion, self.marker) is not None:
            return False, config.wrong_number
        return False, 0.0

    def check(self, problems: Sequence[Problem]) -> None:
        """Warns, before any training, of problems that cannot be rewarded as the user expects."""
        warn_of_unmatchable(problems, self.config)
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


def _weighted_sum(rewards: Sequence[float], weights: Sequence[float]) -> float:
    """A function of weight 0 is only logged, so its value is no verdict."""
    terms = [w * r for w, r in zip(weights, rewards, strict=True) if w and not math.isnan(r)]
    return sum(terms) if terms else math.nan
