"""How long a run will take, and the learning rate that follows from its steps or its time."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from statistics import median_low

from drgrpo.config import Config

FIRST_ESTIMATE = 3  # steps. The first compiles, and the second may still capture graphs.


def expected_seconds(
    config: Config, rows: Sequence[Mapping[str, float]], validation_seconds: float
) -> float | None:
    """What `seconds` will be at the last of all the steps, from the rows of those taken so far.

    The pace is that of the last quarter, as completions change length fastest early on.
    """
    step, every = int(rows[-1]["step"]), config.train.validate_every
    if step < FIRST_ESTIMATE:
        return None
    recent = rows[-min(max(2, step // 4), 100) :]
    pace = median_low(row["step_seconds"] for row in recent if "step_seconds" in row)
    validations = (config.steps - 1) // every - (step - 1) // every
    return rows[-1]["seconds"] + (config.steps - step) * pace + validations * validation_seconds


def learning_rate(config: Config, step: int, last: Mapping[str, float]) -> float:
    """Of `step`, counted from 1. `last` is the row of the step before."""
    update, used = config.update, (step - 1) / config.steps
    if limit := _binding_limit(config, last):
        used = max(used, last["seconds"] / limit)
    falling = 1 - used if update.schedule == "linear" else 1
    return update.learning_rate * falling * min(1, step / (update.warmup_steps + 1))


def is_milestone(config: Config, rows: Sequence[Mapping[str, float]]) -> bool:
    """Whether the last row has the first estimate, or is a fifth of the way to the end."""

    def is_past_a_fifth(row: Mapping[str, float]) -> bool:
        return row["step"] >= config.steps // 5 or row["seconds"] >= limit / 5

    *_, before, last = rows
    limit = _binding_limit(config, last) or math.inf
    return last["step"] == FIRST_ESTIMATE or is_past_a_fifth(last) > is_past_a_fifth(before)


def forecast(config: Config, row: Mapping[str, float]) -> str:
    total = row["expected_seconds"]
    text = f"All {config.steps:,} steps should take {_clock(total)}"
    if limit := _binding_limit(config, row):
        return f"{text}, so train.max_minutes will end training first, at {_clock(limit)}."
    left = _clock(total - row["seconds"])
    return f"{text}, with {left} to go. To shorten that, set train.max_minutes or lower steps."


def _binding_limit(config: Config, row: Mapping[str, float]) -> float | None:
    limit = 60 * (config.train.max_minutes or 0)
    return limit if 0 < limit < row.get("expected_seconds", 0) else None


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
