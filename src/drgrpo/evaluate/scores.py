"""Scores from the kept rows alone, so an audit can use them.

Completions are graded again. Rewards are taken as stored: only the user's code could repeat them.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from drgrpo.answers.grading import mentions
from drgrpo.errors import UserError
from drgrpo.evaluate.intervals import paired, pass_at, student, wilson
from drgrpo.evaluate.rows import Row, is_formatted, is_graded, regrade, reward_values

GRADINGS, MODELS = ("strict", "lenient"), ("before", "after")


def summarise(before: Sequence[Row], after: Sequence[Row]) -> dict[str, Any]:
    """Accuracies are in percent, and cover only the problems that have an answer."""
    problems = [[(row["question"], row["answer"]) for row in rows] for rows in (before, after)]
    if not before or problems[0] != problems[1]:
        raise UserError("before and after must answer the same problems: run evaluate again")
    summary: dict[str, Any] = {
        "problems": len(before),
        "before": _lengths(before),
        "after": _lengths(after),
    }
    if "rewards" in before[0]:
        summary["rewards"] = _rewards(before, after)
    before, after = ([*filter(is_graded, rows)] for rows in (before, after))
    if len(before) < summary["problems"]:
        summary["with_answers"] = len(before)
    if before:
        old, new = _grades(before), _grades(after)
        summary["before"] |= _accuracies(before, old)
        summary["after"] |= _accuracies(after, new)
        summary["gain"] = {grading: _gain(old[grading], new[grading]) for grading in GRADINGS}
        summary["breakdown"] = _breakdown(before, old["lenient"], new["lenient"])
        summary["formatting"] = _formatting(before, old["lenient"], new["lenient"])
    return summary


def headline_values(summary: dict[str, Any]) -> dict[tuple[str, str], float]:
    """What headline.csv lists, by measure and system."""
    values = {}
    if "gain" in summary:
        values = {("accuracy", model): summary[model]["lenient"]["accuracy"] for model in MODELS}
    for name, means in summary.get("rewards", {}).items():
        values |= {(name, system): mean["mean"] for system, mean in means.items()}
        if "low" in means.get("gain", {}):
            values |= {(name, f"gain_{end}"): means["gain"][end] for end in ("low", "high")}
    return values


def _rewards(before: Sequence[Row], after: Sequence[Row]) -> dict[str, Any]:
    """A mean is over the completions with a verdict, and a gain over the problems with two."""
    old, new = ([*map(reward_values, rows)] for rows in (before, after))
    rewards = {}
    for name in (name for name in old[0] if name in new[0]):
        pairs = [(was[name], now[name]) for was, now in zip(old, new, strict=True)]
        columns = {
            "before": [was for was, _ in pairs if was is not None],
            "after": [now for _, now in pairs if now is not None],
            "gain": [now - was for was, now in pairs if was is not None and now is not None],
        }
        if means := {key: _mean(values) for key, values in columns.items() if values}:
            rewards[name] = means
    return rewards


def _mean(values: Sequence[float]) -> dict[str, float]:
    mean = {"mean": fmean(values), "problems": len(values)}
    if len(values) > 1:
        mean["low"], mean["high"] = student(values)
    return mean


def _lengths(rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "finished": 100 * fmean(row["finished"] for row in rows),
        "mean_tokens": fmean(row["tokens"] for row in rows),
    }


def _grades(rows: Sequence[Row]) -> dict[str, Sequence[bool]]:
    return dict(zip(GRADINGS, zip(*map(regrade, rows), strict=True), strict=True))


def _accuracies(rows: Sequence[Row], grades: dict[str, Sequence[bool]]) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    for grading, right in grades.items():
        low, high = wilson(sum(right), len(rows))
        scores[grading] = {"accuracy": 100 * fmean(right), "low": 100 * low, "high": 100 * high}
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


def _formatting(
    before: Sequence[Row], old: Sequence[bool], new: Sequence[bool]
) -> dict[str, float]:
    """The most that stating answers better can explain: the start model had written them down."""
    gained = (row for row, was, now in zip(before, old, new, strict=True) if now and not was)
    count = sum(mentions(row["completion"], row["answer"]) for row in gained)
    return {"problems": count, "points": 100 * count / len(before)}


def _ending(row: Row) -> str:
    if not row["finished"]:
        return "cut_off"
    return "formatted" if is_formatted(row) else "unformatted"
