"""report.html: one page that needs no other file and no network."""

import base64
import hashlib
import re
from itertools import groupby, islice
from statistics import fmean
from typing import NamedTuple

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from drgrpo.evaluate.rows import verdict
from drgrpo.report import labels, plots
from drgrpo.report.article import findings
from drgrpo.report.labels import PHASES, number, system_name
from drgrpo.report.ranking import rankings
from drgrpo.report.results import Results, Row

MOST_COMPLETIONS = 2000
WHEN = ("before", "after")
HEADING = re.compile(r'<h2 id="(\w+)">([^<]*)</h2>')
RIVALS = {"rollout": ("stock_graph", "vllm"), "train_step": ("trl", "trl_vllm")}
CHANGES = {
    (False, True): "now right",
    (True, False): "now wrong",
    (True, True): "still right",
    (False, False): "still wrong",
}


class Card(NamedTuple):
    title: str
    value: str
    unit: str
    context: str


def render(run: Results, most_completions: int = MOST_COMPLETIONS) -> str:
    templates = Environment(
        loader=PackageLoader("drgrpo.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": number, "system": system_name, "yaml": yaml.safe_dump}
    script = hashlib.sha256(templates.get_template("browse.js").render().encode()).digest()
    return templates.get_template("report.html").render(
        run=run,
        verdict=verdict,
        heading=HEADING.findall,
        labels=labels,
        plots=plots,
        script_hash=base64.b64encode(script).decode(),
        learned=_learned(run),
        speeds=_speeds(run),
        rankings=rankings(run.records),
        findings=findings(run),
        headline=_headline(run),
        phases=_phases(run),
        ladders=_by_workload(run.gathered("rungs")),
        profiles=_by_workload(run.gathered("step_profile")),
        pairs=_pairs(run, most_completions),
        samples=_spread(run.rows("train", "samples.jsonl"), most_completions // 4),
    )


def _learned(run: Results) -> list[Card]:
    """The scores, and what they cost."""
    cards = []
    for name, values, note in run.scores_in_words:
        unit = "%" * values[0].endswith("%")
        cards.append(Card(f"Test {name}", " → ".join(values).replace("%", ""), unit, note))
    training = run.details("train")
    if not run.scores and "validation_after" in training:
        change = " → ".join(f"{100 * training[f'validation_{when}']:.1f}" for when in WHEN)
        cards.append(Card("Validation accuracy", change, "%", "at step 0, and of the model kept"))
    if "reward_first_fifth" in training:
        change = "{reward_first_fifth:.2f} → {reward_last_fifth:.2f}".format_map(training)
        cards.append(Card("Training reward", change, "", "first and last fifth of the steps"))
    if run.metrics and (seconds := run.metrics[-1].get("seconds")):
        machine = run.records["train"].hardware
        count = run.metrics[-1]["step"]
        steps = f"{count:,} step{'s' * (count > 1)} on {machine.gpu or 'the CPU'}"
        time = (f"{seconds / 60:.1f}", "minutes") if seconds >= 60 else (f"{seconds:.1f}", "s")
        cards.append(Card("Training time", *time, steps))
        if peak := max(row.get("peak_memory_gib", 0) for row in run.metrics):
            card = f"of the card's {number(total)} GiB" if (total := machine.gpu_memory_gib) else ""
            cards.append(Card("Peak memory", number(peak), "GiB", card))
    return cards


def _speeds(run: Results) -> list[Card]:
    cards = []
    for measure, rivals in RIVALS.items():
        for workload, figures in run.figures(measure).items():
            if (ours := figures.get("drgrpo")) and workload != "article":
                context = labels.WORKLOADS.get(workload, "")
                if timed := [system for system in rivals if system in figures]:
                    rival = min(timed, key=lambda system: figures[system].value)
                    speed = figures[rival].value / ours.value
                    context = f"{number(speed)}× the speed of {system_name(rival)}"
                title = f"{labels.MEASURES[measure]}, {workload}"
                cards.append(Card(title, number(ours.value), ours.unit, context))
    return cards


def _headline(run: Results) -> list[list[Row]]:
    """A table for each measure and workload. A ratio is given only between figures of one card."""
    tables = []
    for _, group in groupby(run.headline, lambda pair: (pair[0].measure, pair[0].workload)):
        pairs = sorted(group, key=lambda pair: labels.system_rank(pair[0].system))
        ours = {record.hardware.gpu: f.value for f, record in pairs if f.system == "drgrpo"}
        tables.append(
            [
                {
                    "figure": figure,
                    "card": (gpu := record.hardware.gpu),
                    "ratio": figure.value / ours[gpu] if ours.get(gpu) else None,
                }
                for figure, record in pairs
            ]
        )
    return tables


def _phases(run: Results) -> list[Row]:
    """The timing stages' steps, then the mean step of this run's own training."""
    rows = run.gathered("phases")
    if steps := [row for row in run.metrics if "seconds_rollout" in row]:
        means = {phase: fmean(row.get(f"seconds_{phase}", 0) for row in steps) for phase in PHASES}
        rows.append({"system": "drgrpo", "workload": "this training", **means})
    return rows


def _by_workload(rows: list[Row]) -> dict[str, list[Row]]:
    workloads = dict.fromkeys(row["workload"] for row in rows)
    return {name: [row for row in rows if row["workload"] == name] for name in workloads}


def _pairs(run: Results, most: int) -> list[Row]:
    """The first problems of the test split, so that none is chosen for how it turned out."""
    befores, afters = (run.rows("evaluate", f"{model}.jsonl") for model in ("before", "after"))
    return [
        {"before": before, "after": after, "change": _change(before, after)}
        for before, after in islice(zip(befores, afters, strict=True), most)
    ]


def _change(before: Row, after: Row) -> str:
    if (verdicts := (verdict(before), verdict(after))) != (None, None):
        return CHANGES[bool(verdicts[0]), bool(verdicts[1])]
    old, new = before["reward"], after["reward"]
    if old is None or new is None:
        return "no verdict"
    return "same reward" if old == new else "higher reward" if new > old else "lower reward"


def _spread(rows: list[Row], most: int) -> list[Row]:
    return rows[:: len(rows) // most + 1] if most else []
