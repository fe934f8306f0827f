"""The lines that a good run ends with."""

from pathlib import Path

from drgrpo.records.record import current_records
from drgrpo.report.article import findings
from drgrpo.report.ranking import rankings
from drgrpo.report.results import Results

PLACES = {
    "train": ("Model", "model"),
    "sweep": ("Sweep", "summary.csv"),
    "ablation": ("Ablation", "summary.csv"),
    "report": ("Report", "report.html"),
}


def summary(run_folder: Path) -> str:
    records = current_records(run_folder)
    results = Results(run_folder, records)
    lines = [f"The results are in {run_folder}/"]
    if rows := findings(results):
        heading = {"finding": "Finding", "here": results.card("rollout"), "article": "The article"}
        lines += ["{finding:40}{here!s:24}{article}".format(**row) for row in (heading, *rows)]
    elif skipped := "time_baseline" in records and records["time_baseline"].skipped:
        lines.append(f"The article's findings were not timed: {skipped}.")
    lines += [f"Test {score}" for score in results.scores_in_words]
    if (best := results.details("train").get("best_step")) is not None:
        lines.append(f"The model is that of step {best}, the best by validation.")
    lines += map(str, rankings(records).values())
    for stage, (title, name) in PLACES.items():
        if stage in records:
            lines.append(f"{title}: {run_folder / stage / name}")
    return "\n".join(lines)
