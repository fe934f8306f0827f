"""A summary's main scores in words, the same in the log, the terminal and the page."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from drgrpo.evaluate.scores import main_grading


class Score(NamedTuple):
    name: str  # accuracy, avg@K, pass@K, reward or reward/NAME
    values: list[str]  # before and after, or only one where nothing was trained
    note: str

    def __str__(self) -> str:
        return f"{self.name}: {' to '.join(self.values)}, {self.note}"


def in_words(summary: Mapping[str, Any], trained: bool = True) -> list[Score]:
    models, scores = ("before", "after") if trained else ("before",), []
    if grading := main_grading(summary):
        gain, start = summary["gain"][grading], summary["before"][grading]
        values = [f"{summary[model][grading]['accuracy']:.1f}%" for model in models]
        change = f"{gain['points']:+.1f} points{_interval(gain, '+.1f')}"
        note = change if trained else f"untrained{_interval(start, '.1f')}"
        scores.append(Score("accuracy", values, note))
    for kind in ("avg", "pass"):
        for k in summary["before"].get(f"{kind}_at", ()):
            shares = [summary[model][f"{kind}_at"][k] for model in models]
            interval = _interval(summary["avg_gain"], "+.1f") if kind == "avg" else ""
            note = f"{shares[-1] - shares[0]:+.1f} points{interval}" if trained else "untrained"
            scores.append(Score(f"{kind}@{k}", [f"{share:.1f}%" for share in shares], note))
    for name, means in summary.get("rewards", {}).items():
        values = [f"{means[model]['mean']:.3f}" if model in means else "none" for model in models]
        if not trained:
            note = f"untrained{_interval(means['before'], '.3f')}"
        elif gain := means.get("gain"):
            note = f"{gain['mean']:+.3f}{_interval(gain, '+.3f')}"
            if gain["problems"] < summary["problems"]:
                note += f" on the {gain['problems']:,} problems with both values"
        else:
            note = "no problem has both values"
        scores.append(Score(name, values, note))
    return scores


def _interval(score: Mapping[str, float], form: str) -> str:
    return f" (95%: {score['low']:{form}} to {score['high']:{form}})" if "low" in score else ""
