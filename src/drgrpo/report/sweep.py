"""The sweep and ablation stages: the mean and spread, over seeds, of runs that have finished."""

import csv
import logging
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from drgrpo.config import Config
from drgrpo.config.schema import RESULTS
from drgrpo.config.sweep import variants
from drgrpo.records.files import read_rows
from drgrpo.records.outcome import Outcome
from drgrpo.records.record import read_record
from drgrpo.report.curves import Metrics, plot_curves

log = logging.getLogger(__name__)


def sweep(config: Config, folder: Path) -> Outcome:
    return _compare(config, "sweep", folder)


def ablation(config: Config, folder: Path) -> Outcome:
    return _compare(config, "ablation", folder)


def _compare(config: Config, stage: str, folder: Path) -> Outcome:
    runs = []
    curves: dict[str, list[Metrics]] = defaultdict(list)
    values: dict[tuple[str, str], list[float]] = defaultdict(list)
    for variant in variants(config, stage):
        metrics = read_rows(RESULTS / variant.run / "train" / "metrics.jsonl")
        measures = _measures(metrics, read_record(RESULTS / variant.run / "evaluate").details)
        runs.append({"variant": variant.label, "seed": variant.seed, "run": variant.run} | measures)
        curves[variant.label].append(metrics)
        for name, value in measures.items():
            if value is not None:
                values[variant.label, name].append(value)
    summary = [
        {"variant": label, "measure": name} | _spread(seeds)
        for (label, name), seeds in values.items()
    ]
    for row in summary:
        spread = "" if row["std"] is None else f" ± {row['std']:.3g}"
        log.info("%s: %s %.4g%s", row["variant"], row["measure"], row["mean"], spread)

    _write_csv(folder / "runs.csv", runs)
    _write_csv(folder / "summary.csv", summary)
    plot_curves(curves, folder / "curves.png")
    return Outcome(details={"runs": runs, "summary": summary})


def _measures(metrics: Metrics, scores: dict[str, Any]) -> dict[str, float | None]:
    """One batch is noisy, so figures from training are means over its last fifth."""
    steps = [row for row in metrics if "reward" in row]
    late = steps[-max(1, len(steps) // 5) :]
    validated = [row["validation_accuracy"] for row in metrics if "validation_accuracy" in row]
    wrong = [row["length_wrong"] for row in late if "length_wrong" in row]
    return {
        "validation_accuracy": 100 * validated[-1] if validated else None,
        "test_lenient": scores["after"]["lenient"]["accuracy"],
        "test_strict": scores["after"]["strict"]["accuracy"],
        "test_gain_lenient": scores["gain"]["lenient"]["points"],
        "reward": statistics.fmean(row["reward"] for row in late),
        "length_wrong": statistics.fmean(wrong) if wrong else None,
        "train_seconds": steps[-1]["seconds"],
    }


def _spread(values: list[float]) -> dict[str, Any]:
    return {
        "mean": statistics.fmean(values),
        "std": statistics.stdev(values) if len(values) > 1 else None,
        "min": min(values),
        "max": max(values),
        "seeds": len(values),
    }


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
