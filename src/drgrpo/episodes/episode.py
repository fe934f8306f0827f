"""One attempt at one problem, with its scores."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from drgrpo.data import Problem

FAILURES = ("malformed", "unknown", "raised", "overlong", "timeout")
COUNTS = ("turns", "calls", "failures", *(f"failures_{kind}" for kind in FAILURES))


class Episode(NamedTuple):
    problem: Problem
    completion: str  # the model's last turn. Its first has the prefill.
    tokens: int  # that were sampled
    finished: bool  # rather than cut off at the cap
    right: bool | None  # by reward.accuracy or .grading, even if it was cut off. None is no grade.
    reward: float  # NaN is no verdict, here and in the parts
    parts: dict[str, float]  # unweighted, by function
    logged: dict[str, float]  # the means of what the functions logged about its batch
    # With tools or an environment: each turn's `role` and its text as `content`, and COUNTS.
    turns: Sequence[dict[str, str]] = ()
    counts: Mapping[str, int] = {}

    def transcript(self) -> dict[str, Any]:
        """What was asked and said, as JSON."""
        problem = self.problem
        said = {
            "question": problem.question,
            "answer": problem.answer,
            "completion": self.completion,
            "finished": self.finished,
        } | ({"messages": problem.messages} if problem.messages else {})
        return said | ({"transcript": self.turns, "counts": self.counts} if self.turns else {})

    def rewards(self) -> dict[str, Any]:
        """As JSON, which has no NaN."""
        parts = {name: _verdict(value) for name, value in self.parts.items()}
        return {"reward": _verdict(self.reward), "rewards": parts}


def means(rows: Iterable[Mapping[str, float | None]]) -> dict[str, float]:
    """Of each name, over the rows that have a verdict on it. With none, it is left out."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            if value is not None and not math.isnan(value):
                columns.setdefault(name, []).append(value)
    return {name: fmean(column) for name, column in columns.items()}


def _verdict(reward: float) -> float | None:
    return reward if math.isfinite(reward) else None
