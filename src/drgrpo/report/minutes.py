"""What each minute of training bought: several runs' curves against time instead of steps."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from drgrpo.errors import UserError
from drgrpo.report.curves import Metrics
from drgrpo.report.plots import STYLE
from drgrpo.report.results import function_names

PANELS = (
    ("validation_accuracy", "Validation accuracy, %", 100),
    ("validation_reward", "Validation reward", 1),
    ("validation_pass_at_k", "Validation pass@k, %", 100),
    ("validation_avg_at_k", "Validation avg@k, %", 100),
    ("entropy", "Entropy, nats per token", 1),
)


def plot_minutes(runs: dict[str, Metrics], path: Path) -> Figure:
    """Has a panel for each metric that any of the runs logged."""
    logged = {name for rows in runs.values() for row in rows for name in row}
    if not any(map(function_names, runs.values())):
        logged.discard("validation_reward")  # which would repeat the accuracy
    panels = [panel for panel in PANELS if panel[0] in logged]
    if not panels:
        raise UserError("there is nothing to plot: neither run was validated or took a step")
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.4 * len(panels), 3.8), layout="constrained")
        grid = figure.subplots(1, len(panels), squeeze=False)
        for axes, (name, title, scale) in zip(grid[0], panels, strict=True):
            for metrics in runs.values():
                rows = [row for row in metrics if name in row]
                minutes = [row.get("seconds", 0) / 60 for row in rows]  # step 0 has no time
                marker = "o" if name.startswith("validation") else ""
                axes.plot(minutes, [scale * row[name] for row in rows], marker=marker, ms=4)
            axes.set(title=title, xlabel="minutes of training")
            axes.grid(axis="y")
        figure.legend(axes.lines, runs, loc="outside lower center")
        if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise UserError(f"--plot {path}: end the name in .png, .svg or .pdf")
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=160)
    return figure
