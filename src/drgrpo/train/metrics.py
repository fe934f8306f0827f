"""What a step's completions say about the run."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import torch

from drgrpo.episodes.grading import Graded
from drgrpo.evaluate.rows import verdict

SAMPLES = 8


def mixed_groups(rows: Sequence[Graded], group_size: int) -> list[bool]:
    return [
        len(set(_judged(row.reward for row in rows[start : start + group_size]))) > 1
        for start in range(0, len(rows), group_size)
    ]


def summarise(rows: Sequence[Graded], mixed: Sequence[bool], seconds: float) -> dict[str, float]:
    """Leaves out a mean over nothing, such as the length of right answers when there are none."""
    columns: dict[str, Sequence[float]] = {
        "reward": [row.reward for row in rows],
        "accuracy": [row.correct for row in rows if row.answer],
        "length_right": [row.tokens for row in rows if row.correct],
        "length_wrong": [row.tokens for row in rows if not row.correct],
        "cut_off_share": [not row.finished for row in rows],
        "mixed_share": mixed,
    }
    for name in rows[0].parts:
        columns[f"reward/{name}"] = [row.parts[name] for row in rows if name in row.parts]
    metrics = {name: fmean(found) for name, column in columns.items() if (found := _judged(column))}
    metrics["tokens_per_second"] = sum(row.tokens for row in rows) / seconds
    if torch.cuda.is_available():
        metrics["peak_memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
    return metrics


def samples(rows: Sequence[Graded], group_size: int, step: int) -> list[dict[str, Any]]:
    """The first completion of each of the first few groups: picked by place, never by merit."""
    shown = ("question", "answer", "completion", "finished")
    return [
        {"step": step}
        | {name: getattr(row, name) for name in shown}
        | {"reward": verdict(row.reward), "rewards": {k: verdict(v) for k, v in row.parts.items()}}
        | ({"messages": row.messages} if row.messages else {})
        for row in rows[::group_size][:SAMPLES]
    ]


def _judged(values: Iterable[float]) -> list[float]:
    """NaN is no verdict."""
    return [value for value in values if not math.isnan(value)]
