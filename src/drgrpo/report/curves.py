"""Learning curves of several variants, each a mean over seeds inside their range."""

import textwrap
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from drgrpo.report.plots import STYLE

Metrics = list[dict[str, Any]]  # the rows of one run's metrics.jsonl

PANELS = (
    ("accuracy", "Training accuracy (%)", 100),
    ("validation_accuracy", "Validation accuracy (%)", 100),
    ("length_wrong", "Length of wrong answers (tokens)", 1),
)
REWARD_PANELS = (("reward", "Training reward", 1), ("validation_reward", "Validation reward", 1))
MOST_POINTS = 40


@matplotlib.rc_context(STYLE)
def plot_curves(curves: dict[str, list[Metrics]], path: Path, graded: bool, rewarded: bool) -> None:
    """`graded` says that the task has answers, and `rewarded` that it has a user's functions."""
    panels = [*REWARD_PANELS * rewarded, *PANELS * graded]
    figure = Figure(figsize=(4 * len(panels), 3.6 + 0.2 * len(curves)), layout="constrained")
    for axes, (name, title, scale) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        lines = []
        for runs in curves.values():
            steps, seeds = across_seeds(runs, name)
            low, mean, high = ([scale * f(values) for values in seeds] for f in (min, fmean, max))
            lines += axes.plot(steps, mean, marker=".", markersize=4)
            axes.fill_between(steps, low, high, color=lines[-1].get_color(), alpha=0.2, lw=0)
        axes.set(title=title, xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(axis="y")
    figure.legend(
        lines,
        [textwrap.shorten(label, 140) for label in curves],
        title="Mean over seeds; the band runs from the lowest seed to the highest",
        loc="outside lower center",
    )
    figure.savefig(path, dpi=130)


def across_seeds(runs: list[Metrics], name: str) -> tuple[list[int], list[list[float]]]:
    """Steps, and each seed's value there. Long runs are averaged over stretches of steps."""
    logged = sorted({row["step"] for rows in runs for row in rows if name in row})
    width = max(1, -(-len(logged) // MOST_POINTS))
    stretches = [logged[start : start + width] for start in range(0, len(logged), width)]
    seeds = [{row["step"]: row[name] for row in rows if name in row} for rows in runs]
    return [stretch[-1] for stretch in stretches], [
        [fmean(found) for seed in seeds if (found := [seed[s] for s in stretch if s in seed])]
        for stretch in stretches
    ]
