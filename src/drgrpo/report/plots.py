"""Lays charts out: one to an image for the page, several to a PNG for a README."""

import base64
import io
from collections.abc import Callable, Sequence, Sized
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from drgrpo.report import panels
from drgrpo.report.labels import MEASURES, workload_name
from drgrpo.report.results import Results

STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": panels.GREY,
    "axes.labelcolor": "#4b5563",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "font.size": 9.5,
    "grid.color": "#e7eaee",
    "legend.frameon": False,
    "lines.solid_capstyle": "butt",
    "svg.fonttype": "none",  # outlines of letters would double the page
    "svg.hashsalt": "drgrpo",  # the same run gives the same bytes
    "text.color": panels.INK,
    "text.parse_math": False,  # a model's name or a prompt may hold dollar signs
    "xtick.color": "#4b5563",
    "ytick.labelcolor": panels.INK,
    "ytick.major.size": 0,
}
Curve = tuple[str, dict[str, str], float]  # title, metrics with their labels, scale
CURVES: tuple[Curve, ...] = (
    ("Training reward", {"reward": ""}, 1),
    ("Validation accuracy, %", {"validation_accuracy": ""}, 100),
    ("Completion length, tokens", {"length_right": "right", "length_wrong": "wrong"}, 1),
    ("Shares, %", {"mixed_share": "mixed groups", "cut_off_share": "cut off"}, 100),
    (
        "Validation samples, %",
        {"validation_pass_at_k": "pass@k", "validation_avg_at_k": "avg@k"},
        100,
    ),
    ("Entropy, nats per token", {"entropy": ""}, 1),
    ("Gradient norm, before clipping", {"gradient_norm": ""}, 1),
    ("Learning rate", {"learning_rate": ""}, 1),
    ("Sampler–trainer log-prob gap", {"logprob_gap": ""}, 1),
)
REWARD_CURVE: Curve = ("Reward", {"reward": "training", "validation_reward": "validation"}, 1)
LADDER_NOTE = (
    "Medians, with prefill and sampling. small and wide: random weights in Qwen2.5-0.5B's shape. "
    "The floor is the least time at the card's measured limits."
)
LEARNING_NOTE = "Validation and test answers are greedy."
GRADING_NOTE = " Strict accepts only a marked answer; lenient also takes the last number."


class Chart(NamedTuple):
    title: str
    draw: Callable[[Axes], None]
    height: float = 2.9  # inches

    def as_uri(self) -> str:
        with matplotlib.rc_context(STYLE):
            canvas, image = Canvas((4.6, self.height), layout="constrained"), io.BytesIO()
            self.draw(canvas.subplots())
            canvas.savefig(image, format="svg", metadata={"Date": None})
        return data_uri("image/svg+xml", image.getvalue())


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def ladders(run: Results, measure: str, aligned: bool = False) -> list[Chart]:
    """A chart for each workload. Aligned ones all have a row for every system."""
    workloads, charts = run.figures(measure), []
    for workload, figures in workloads.items():
        systems = panels.systems_of(*(workloads.values() if aligned else [figures]))
        draw = partial(
            panels.ladder, title=workload_name(workload), figures=figures, systems=systems
        )
        charts.append(Chart(f"{MEASURES[measure]}, {workload}", draw, _height(systems)))
    return charts


def learning(run: Results, in_brief: bool = False) -> list[Chart]:
    curves = [REWARD_CURVE if run.functions else CURVES[0], CURVES[1]]
    if not in_brief:
        for name in run.functions:
            series = {f"reward/{name}": "training", f"validation_reward/{name}": "validation"}
            curves.append((f"reward/{name}", series, 1))
        logged, lengths = {key for row in run.metrics for key in row}, CURVES[2]
        if "accuracy" not in logged:  # with no grades, no completion is right
            lengths = lengths[0], {"length": ""}, 1
        curves += [lengths, *CURVES[3:]]
    return [
        Chart(
            title,
            partial(panels.curves, title=title, metrics=run.metrics, series=series, scale=scale),
        )
        for title, series, scale in curves
        if run.config["steps"] and any(key in row for row in run.metrics for key in series)
    ]


def scores(run: Results) -> Chart:
    draw = partial(panels.before_and_after, scores=run.scores, gradings=run.gradings)
    return Chart("Test accuracy before and after training", draw)


def rewards(run: Results) -> Chart:
    means = run.scores["rewards"]
    draw = partial(panels.rewards, means=means)
    return Chart("Test reward before and after training", draw, max(2.9, _height(means)))


def phases(rows: list[dict[str, Any]]) -> Chart:
    return Chart("Phases of a training step", partial(panels.phases, rows=rows), _height(rows))


def kernels(workload: str, rows: list[dict[str, Any]]) -> Chart:
    draw = partial(panels.kernels, title=workload_name(workload), rows=rows)
    return Chart(f"The decode step's kernels, {workload}", draw, _height(rows))


def save_pngs(run: Results, folder: Path) -> None:
    """Writes each plot that the run has data for."""
    ladder = ladders(run, "rollout", aligned=True)
    graded, curves = "gain" in run.scores, learning(run, in_brief=True)
    curves += [scores(run)] if graded else []
    curves += [rewards(run)] if "rewards" in run.scores else []
    title = f"Rollout time per decode step on {run.card('rollout')}: further left is faster"
    _save_row(folder / "ladder.png", title, LADDER_NOTE, ladder, shared_rows=True)
    model, data = (Path(run.config[key]).name for key in ("model", "data"))
    title = f"{'Training' if run.config['steps'] else 'Untrained'} {model} on {data}"
    if seconds := run.metrics and run.metrics[-1].get("seconds"):
        card = run.records["train"].hardware.gpu or "the CPU"
        title += f": {run.metrics[-1]['step']} steps in {seconds / 60:.1f} minutes on {card}"
    note = LEARNING_NOTE + GRADING_NOTE * ("strict" in run.gradings)
    _save_row(folder / "learning.png", title, note, curves, shared_rows=False)


def _save_row(
    path: Path, title: str, note: str, charts: Sequence[Chart], shared_rows: bool
) -> None:
    if charts:
        width = 10.5 if shared_rows else max(10.5, 3.3 * len(charts))
        with matplotlib.rc_context(STYLE):
            canvas = Canvas((width, charts[0].height + 0.85), layout="constrained")
            grid = canvas.subplots(1, len(charts), sharey=shared_rows, squeeze=False)
            for chart, axes in zip(charts, grid[0], strict=True):
                chart.draw(axes)
            canvas.suptitle(title, x=0.008, ha="left", size=12, weight="bold", wrap=True)
            canvas.supxlabel(note, x=0.008, ha="left", size=8.5, color=STYLE["axes.labelcolor"])
            canvas.get_layout_engine().set(h_pad=0.09, w_pad=0.09)  # type: ignore[union-attr, call-arg]
            canvas.savefig(path, dpi=160)


def _height(rows: Sized) -> float:
    return 1.15 + 0.29 * len(rows)
