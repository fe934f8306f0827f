"""headline.csv: one row per figure, with the card and the commit that it was measured on."""

import csv
import io
from collections.abc import Mapping

from drgrpo.report.records import Record
from drgrpo.results import Figure

HEADLINE = "headline.csv"
COLUMNS = ("measure", "workload", "system", "value", "unit", "gpu", "commit")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def headline_figures(records: Mapping[str, Record]) -> list[tuple[Figure, Record]]:
    """Grouped by measure and workload. Of two stages that time the same thing, the first counts."""
    groups: dict[str, dict[str, dict[str, tuple[Figure, Record]]]] = {}
    for record in records.values():
        for figure in record.figures:
            systems = groups.setdefault(figure.measure, {}).setdefault(figure.workload, {})
            systems.setdefault(figure.system, (figure, record))
    return [
        pair
        for workloads in groups.values()
        for systems in workloads.values()
        for pair in systems.values()
    ]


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
