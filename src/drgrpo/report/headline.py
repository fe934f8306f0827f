"""headline.csv: one row per figure, with the card and the commit that it was measured on.

The measures are rollout, attention, train_step, update, peak_memory, the accuracies and the user's
rewards. For a score, the workload is the model's name and the system is `before`, `after`, or for a
reward also `gain`, `gain_low` and `gain_high`.
"""

import csv
import io
from collections.abc import Mapping

from drgrpo.records.outcome import Figure
from drgrpo.records.record import Record

HEADLINE = "headline.csv"
COLUMNS = ("measure", "workload", "system", "value", "unit", "gpu", "commit")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def headline_figures(records: Mapping[str, Record]) -> list[tuple[Figure, Record]]:
    """By measure and workload. Of a figure measured twice on one card, the first counts."""
    found: dict[tuple[str, str, str, str | None], tuple[Figure, Record]] = {}
    for record in records.values():
        for figure in record.figures:
            key = (figure.measure, figure.workload, figure.system, record.hardware.gpu)
            found.setdefault(key, (figure, record))
    measures = [key[0] for key in found]
    workloads = [key[1] for key in found]
    order = sorted(found, key=lambda key: (measures.index(key[0]), workloads.index(key[1])))
    return [found[key] for key in order]


def headline_csv(records: Mapping[str, Record]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    for figure, record in headline_figures(records):
        names = (figure.measure, figure.workload, figure.system)
        context = (figure.unit, record.hardware.gpu or "none", record.code.label)
        writer.writerow([*map(_as_text, names), f"{figure.value:.5g}", *map(_as_text, context)])
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would run a model named `=...` as a formula."""
    return f"'{cell}" if cell.startswith(FORMULA_STARTS) else cell
