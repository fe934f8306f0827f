"""Each function draws one chart on the axes that it is given."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from drgrpo.records.outcome import Figure
from drgrpo.report.labels import PHASES, number, system_name, system_rank
from drgrpo.report.results import Row

OURS, KERNEL, WARM, GREY, INK = "#0b6bcb", "#6fb0ea", "#d9730d", "#98a1ad", "#1c2430"
COLOURS = {"drgrpo": OURS, "generate_kernel_op": KERNEL, "generate_kernel_naive": WARM}


def ladder(axes: Axes, title: str, figures: Mapping[str, Figure], systems: Sequence[str]) -> None:
    """One dot per system on a log axis, on a stem that starts at the floor when there is one."""
    values = [figure.value for figure in figures.values()]
    low, high = min(values), max(values)
    left, right = low / 1.4, high * max(1.6, (high / low) ** 0.22)
    start = figures["floor"].value if "floor" in figures else left
    for row, system in enumerate(systems):
        if figure := figures.get(system):
            colour, spread = COLOURS.get(system, GREY), figure.samples or [figure.value]
            axes.plot([start, figure.value], [row, row], color=colour, lw=5, alpha=0.35)
            axes.plot([min(spread), max(spread)], [row, row], color=INK, lw=1)
            axes.plot(figure.value, row, "o", color=colour, ms=9)
            _note(axes, number(figure.value), max(spread), row, bold=system == "drgrpo")
    if "floor" in figures:
        axes.axvline(start, color=INK, lw=0.9, ls=(0, (3, 3)))
        _note(axes, f"floor {number(start)}", start, -0.75)
    axes.set(xscale="log", xlim=(left, right), ylim=(len(systems) - 0.4, -1.1), title=title)
    axes.set_xlabel(f"{next(iter(figures.values())).unit}, log scale")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high / low > 12 else (1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    _name_rows(axes, [system_name(system) for system in systems])
    for label in axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text() == "drgrpo" else "normal")


def systems_of(*workloads: Mapping[str, Figure]) -> list[str]:
    systems = {system for figures in workloads for system in figures} - {"floor"}
    return sorted(systems, key=lambda system: (system_rank(system), system))


def phases(axes: Axes, rows: Sequence[Row]) -> None:
    seconds = np.array([[row.get(phase) or 0 for phase in PHASES] for row in rows], dtype=float)
    shares = 100 * seconds / seconds.sum(axis=1, keepdims=True)
    starts = shares.cumsum(axis=1) - shares
    for index, colour in enumerate((OURS, GREY, KERNEL, WARM)):
        places, widths = range(len(rows)), shares[:, index]
        axes.barh(places, widths, 0.6, starts[:, index], color=colour, label=PHASES[index])
    for row, total in enumerate(seconds.sum(axis=1)):
        _note(axes, f"{number(total)} s", 100, row)
    axes.set(xlim=(0, 128), xticks=range(0, 101, 25), xlabel="share of a step, %")
    axes.invert_yaxis()
    axes.figure.legend(loc="outside upper center", ncols=4, handlelength=1, columnspacing=1)
    _name_rows(axes, [f"{system_name(row['system'])}, {row['workload']}" for row in rows])


def kernels(axes: Axes, title: str, rows: Sequence[Row]) -> None:
    times = [row["microseconds"] for row in rows]
    floors = [row.get("floor_microseconds") or np.nan for row in rows]
    axes.barh(range(len(rows)), times, 0.6, color=KERNEL)
    axes.plot(floors, range(len(rows)), "|", color=INK, ms=14, mew=1.6, label="floor")
    for row, time in enumerate(times):
        _note(axes, number(time), np.nanmax([time, floors[row]]), row)
    axes.set(xlim=(0, 1.25 * np.nanmax([*times, *floors])), xlabel="µs per step", title=title)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    _name_rows(axes, [row["kernel"] for row in rows])


def curves(
    axes: Axes, title: str, metrics: Sequence[Row], series: Mapping[str, str], scale: float = 1
) -> None:
    """A long series is drawn faintly, beneath its mean over a window centred on each step."""
    for (key, label), colour in zip(series.items(), (OURS, WARM), strict=False):
        steps = [row["step"] for row in metrics if key in row]
        values = scale * np.array([row[key] for row in metrics if key in row])
        if not steps:
            continue
        if len(steps) < 20:
            axes.plot(steps, values, "o-", color=colour, lw=1.8, ms=4, label=label)
            continue
        if key == "learning_rate":  # which has no noise to smooth away
            axes.plot(steps, values, color=colour, lw=2)
            continue
        window = np.ones(len(steps) // 20 * 2 + 1)
        mean = np.convolve(values, window, "same") / np.convolve(values * 0 + 1, window, "same")
        axes.plot(steps, values, color=colour, lw=0.8, alpha=0.25)
        axes.plot(steps, mean, color=colour, lw=2, label=label)
    axes.set(title=title, xlabel="step")
    # From zero, so that noise does not look like learning.
    axes.set_ylim(min(0, axes.dataLim.ymin * 1.05), max(0, axes.dataLim.ymax * 1.05) or scale)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=(1, 2, 5, 10)))
    axes.grid(axis="y")
    if len(series) > 1:
        axes.legend()


def before_and_after(axes: Axes, scores: Row, gradings: Mapping[str, str]) -> None:
    for offset, model, colour in ((-0.19, "before", GREY), (0.19, "after", OURS)):
        for place, grading in enumerate(gradings):
            score, x = scores[model][grading], place + offset
            axes.bar(x, score["accuracy"], 0.34, color=colour, label=None if place else model)
            axes.plot([x, x], [score["low"], score["high"]], color=INK, lw=1.2)
            axes.annotate(
                f"{score['accuracy']:.1f}",
                (x, score["high"]),
                (0, 3),
                textcoords="offset points",
                ha="center",
            )
    top = max(scores[model][key]["high"] for model in ("before", "after") for key in gradings)
    axes.set(ylim=(0, 1.35 * top), title="Test accuracy, % (95% intervals)")
    axes.set_yticks([tick for tick in axes.get_yticks() if tick <= min(100, 1.35 * top)])
    axes.set_xticks(range(len(gradings)), list(gradings.values()))
    axes.set_xlim(-0.6, len(gradings) - 0.4)
    axes.legend(loc="upper center", ncols=2, borderaxespad=0)
    axes.grid(axis="y")


def rewards(axes: Axes, means: Mapping[str, Row]) -> None:
    for offset, model, colour in ((-0.19, "before", GREY), (0.19, "after", OURS)):
        found = {
            row + offset: each[model] for row, each in enumerate(means.values()) if model in each
        }
        axes.barh(
            [*found], [score["mean"] for score in found.values()], 0.34, color=colour, label=model
        )
        for y, score in found.items():
            low, high = (score.get(end, score["mean"]) for end in ("low", "high"))
            axes.plot([low, high], [y, y], color=INK, lw=1.2)
    axes.set(title="Test reward (95% intervals)", ylim=(len(means) - 0.4, -1.1))
    axes.legend(loc="upper center", ncols=2, borderaxespad=0, handlelength=1, columnspacing=1)
    names = (name.partition("/")[2] or "total" for name in means)
    _name_rows(axes, [name if len(name) <= 24 else f"{name[:23]}…" for name in names])


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")


def _note(axes: Axes, text: str, x: float, row: float, bold: bool = False) -> None:
    weight = "bold" if bold else "normal"
    axes.annotate(text, (x, row), (8, 0), textcoords="offset points", va="center", weight=weight)
