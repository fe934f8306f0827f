"""Scores from the kept completions alone, never from stored grades, so an audit can use them."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from drgrpo.errors import UserError
from drgrpo.evaluate.intervals import paired, pass_at, wilson
from drgrpo.evaluate.rows import Row, is_formatted, regrade

GRADINGS = ("strict", "lenient")


def summarise(before: Sequence[Row], after: Sequence[Row]) -> dict[str, Any]:
    """Accuracies, gains and intervals, in percent."""
    problems = [[(row["question"], row["answer"]) for row in rows] for rows in (before, after)]
    if not before or problems[0] != problems[1]:
        raise UserError("before and after must answer the same problems: run evaluate again")
    old, new = _grades(before), _grades(after)
    return {
        "problems": len(before),
        "before": _scores(before, old),
        "after": _scores(after, new),
        "gain": {grading: _gain(old[grading], new[grading]) for grading in GRADINGS},
        "breakdown": _breakdown(before, old["lenient"], new["lenient"]),
    }


def _grades(rows: Sequence[Row]) -> dict[str, Sequence[bool]]:
    return dict(zip(GRADINGS, zip(*map(regrade, rows), strict=True), strict=True))


def _scores(rows: Sequence[Row], grades: dict[str, Sequence[bool]]) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    for grading, right in grades.items():
        low, high = wilson(sum(right), len(rows))
        scores[grading] = {"accuracy": 100 * fmean(right), "low": 100 * low, "high": 100 * high}
    scores["finished"] = 100 * fmean(row["finished"] for row in rows)
    scores["mean_tokens"] = fmean(row["tokens"] for row in rows)
    if ks := rows[0].get("pass_at"):
        counts = [
            (sum(regrade({**row, "completion": s})[1] for s in row["samples"]), len(row["samples"]))
            for row in rows
        ]
        scores["pass_at"] = {
            str(k): 100 * fmean(pass_at(k, *count) for count in counts) for k in ks
        }
    return scores


def _gain(old: Sequence[bool], new: Sequence[bool]) -> dict[str, float]:
    changes = [b - a for a, b in zip(old, new, strict=True)]
    low, high = paired(changes.count(1), changes.count(-1), len(changes))
    return {"points": 100 * fmean(changes), "low": 100 * low, "high": 100 * high}


def _breakdown(
    before: Sequence[Row], old: Sequence[bool], new: Sequence[bool]
) -> dict[str, dict[str, float]]:
    """The lenient gain, split by how the untrained model's completion ended."""
    changes: dict[str, list[int]] = {"cut_off": [], "unformatted": [], "formatted": []}
    for row, was, now in zip(before, old, new, strict=True):
        changes[_ending(row)].append(now - was)
    return {
        ending: {"problems": len(group), "points": 100 * sum(group) / len(before)}
        for ending, group in changes.items()
    }


def _ending(row: Row) -> str:
    if not row["finished"]:
        return "cut_off"
    return "formatted" if is_formatted(row) else "unformatted"
