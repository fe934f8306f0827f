"""Scores from the kept rows alone, so an audit can use them.

Completions are graded again. Rewards are taken as stored: only the user's code could repeat them.
"""

from collections.abc import Mapping, Sequence
from itertools import compress
from statistics import fmean
from typing import Any

from drgrpo.answers.grading import mentions
from drgrpo.errors import UserError
from drgrpo.evaluate.intervals import paired, pass_at, student, wilson
from drgrpo.evaluate.rows import (
    Row,
    is_formatted,
    is_graded,
    regrade,
    reward_values,
    right_samples,
    verdict,
)

GRADINGS, MODELS = ("strict", "lenient"), ("before", "after")
OWN = "own"  # the grading by reward.accuracy, which takes the place of the others


def summarise(before: Sequence[Row], after: Sequence[Row]) -> dict[str, Any]:
    """Accuracies are in percent, and cover only the problems that can be judged."""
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
    judged = list(map(_is_judged, before, after))
    before, after = ([*compress(rows, judged)] for rows in (before, after))
    if len(before) < summary["problems"]:
        summary["with_answers"] = len(before)
    if before:
        old, new = _grades(before), _grades(after)
        summary["before"] |= _accuracies(old)
        summary["after"] |= _accuracies(new)
        summary["gain"] = {grading: _gain(old[grading], new[grading]) for grading in old}
        if "lenient" in old:
            summary["breakdown"] = _breakdown(before, old["lenient"], new["lenient"])
            summary["formatting"] = _formatting(before, old["lenient"], new["lenient"])
        if before[0].get("pass_at"):
            _add_sampled(summary, before, after)
    return summary


def main_grading(summary: Mapping[str, Any]) -> str | None:
    """The key of the accuracy that counts, under `before`, `after` and `gain`."""
    return next((name for name in (OWN, "lenient") if name in summary.get("gain", ())), None)


def headline_values(summary: dict[str, Any]) -> dict[tuple[str, str], float]:
    """What headline.csv lists, by measure and system."""
    values = {}
    if grading := main_grading(summary):
        values = {("accuracy", model): summary[model][grading]["accuracy"] for model in MODELS}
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


def _is_judged(before: Row, after: Row) -> bool:
    """A scorer's None beside a verdict on the same problem is down to the completion: wrong."""
    if "scorer" in before:
        return verdict(before) is not None or verdict(after) is not None
    return is_graded(before)


def _grades(rows: Sequence[Row]) -> dict[str, Sequence[bool]]:
    if "scorer" in rows[0]:
        return {OWN: [bool(verdict(row)) for row in rows]}
    return dict(zip(GRADINGS, zip(*map(regrade, rows), strict=True), strict=True))


def _accuracies(grades: dict[str, Sequence[bool]]) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    for grading, right in grades.items():
        low, high = wilson(sum(right), len(right))
        scores[grading] = {"accuracy": 100 * fmean(right), "low": 100 * low, "high": 100 * high}
    return scores


def _add_sampled(summary: dict[str, Any], before: Sequence[Row], after: Sequence[Row]) -> None:
    """pass@k, and avg@k with Student's interval for its gain, paired by problem."""
    ks, samples = before[0]["pass_at"], len(before[0]["samples"])
    old, new = ([*map(right_samples, rows)] for rows in (before, after))
    for model, counts in zip(MODELS, (old, new), strict=True):
        summary[model]["pass_at"] = {
            str(k): 100 * fmean(pass_at(k, right, samples) for right in counts) for k in ks
        }
        summary[model]["avg_at"] = {str(samples): 100 * fmean(counts) / samples}
    gain = _mean([100 * (now - was) / samples for was, now in zip(old, new, strict=True)])
    summary["avg_gain"] = {"points": gain.pop("mean")} | gain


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
