"""Learning curves of several variants, each a mean over seeds inside their range."""

import textwrap
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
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


def across_seeds(runs: list[Metrics], name: str) -> tuple[list[float], list[list[float]]]:
    """Steps, and each seed's value there.

    A time limit ends seeds at different steps, so each is averaged over as many stretches.
    """
    logged = [[(row["step"], row[name]) for row in rows if name in row] for rows in runs]
    if not (seeds := [np.array(seed, float) for seed in logged if seed]):
        return [], []
    points = min(MOST_POINTS, *map(len, seeds))
    means = [[part.mean(axis=0) for part in np.array_split(seed, points)] for seed in seeds]
    steps, values = np.transpose(means)
    return steps.mean(axis=1).tolist(), values.tolist()
