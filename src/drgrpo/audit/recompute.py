"""Works figures out again from raw records. Each check returns its faults."""

import json
import lzma
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from drgrpo.evaluate.rows import Row, is_graded, regrade
from drgrpo.evaluate.scores import headline_values, summarise
from drgrpo.records import migrate
from drgrpo.records.files import read_rows
from drgrpo.records.outcome import Figure
from drgrpo.records.record import Record
from drgrpo.records.scores import SCORES
from drgrpo.report.headline import headline_csv


def check_stage(folder: Path, record: Record, records: Mapping[str, Record]) -> list[str]:
    faults = [*_medians(record)]
    try:
        faults += _timings(folder, record)
        if record.stage == "train":
            faults += _steps(folder, record)
        if record.stage.partition("/")[0] in ("evaluate", SCORES):
            rows = {model: read_rows(folder / f"{model}.jsonl") for model in ("before", "after")}
            faults += _grades(rows, record)
            if "prepare_data" in record.upstream and "prepare_data" in records:
                faults += _problems(rows["after"], folder.parent, records["prepare_data"])
    except (ValueError, LookupError, TypeError, AttributeError, OSError, lzma.LZMAError) as error:
        faults.append(f"its raw records cannot be read ({type(error).__name__}: {error})")
    return [f"{record.stage}: {fault}" for fault in faults]


def check_headline(run_folder: Path, name: str, records: Mapping[str, Record]) -> list[str]:
    if not (run_folder / name).exists():
        return []
    lines = (run_folder / name).read_text(encoding="utf-8", errors="replace").splitlines()
    expected = headline_csv(records).splitlines()
    for number, (found, wanted) in enumerate(zip_longest(lines, expected), 1):
        if found != wanted:
            return [f"{name} line {number} is {found!r}; the records give {wanted!r}"]
    return []


def _medians(record: Record) -> Iterator[str]:
    for figure in record.figures:
        if figure.samples and not _same(figure.value, median := statistics.median(figure.samples)):
            yield f"{_name(figure)} is {figure.value:g}, but its samples' median is {median:g}"


def _timings(folder: Path, record: Record) -> Iterator[str]:
    """A system's own process wrote its timings to a file, before the stage gathered them."""
    for path in sorted(folder.glob("*.json")):
        if record.figures and path.name in record.outputs:
            raw = json.loads(path.read_bytes())
            for stored in raw.get("figures", []) if isinstance(raw, dict) else []:
                if (figure := Figure.model_validate(stored)) not in record.figures:
                    yield f"{_name(figure)} is not what {path.name} measured"


def _steps(folder: Path, record: Record) -> Iterator[str]:
    steps = [row["step"] for row in read_rows(folder / "metrics.jsonl") if row["step"] > 0]
    if steps != list(range(1, record.details["steps"] + 1)):
        yield f"metrics.jsonl does not hold steps 1 to {record.details['steps']} once each"


def _problems(rows: Sequence[Row], run_folder: Path, data: Record) -> Iterator[str]:
    """An export has no splits, only their sizes."""
    size = data.details.get("counts", {}).get("test")
    if size is None:
        return
    answers = [row["answer"] for row in read_rows(run_folder / "prepare_data" / "test.jsonl")]
    if [row["index"] for row in rows] != list(range(size)):
        yield f"its rows are not the {size} test problems, once each"
    elif answers and answers != [row["answer"] for row in rows]:
        yield "its rows have other reference answers than the test split"


def _grades(rows: Mapping[str, Sequence[Row]], record: Record) -> Iterator[str]:
    for model, graded in rows.items():
        wrong = [
            row["index"]
            for row in graded
            if (row["strict"], row["lenient"]) != (regrade(row) if is_graded(row) else (None, None))
        ]
        if wrong:
            yield f"{len(wrong)} rows of {model}.jsonl regrade otherwise, from index {wrong[0]}"
    scores = summarise(rows["before"], rows["after"])
    migrate.keep_stored_intervals(record, scores)
    yield from _differences(record.details, scores)
    values = headline_values(scores)
    for figure in record.figures:
        value = values[figure.measure.removeprefix("gsm8k_"), figure.system]
        if not _same(figure.value, value):
            yield f"{_name(figure)} is {figure.value:g}, but regrading gives {value:g}"


def _differences(
    stored: Mapping[str, Any], fresh: Mapping[str, Any], at: str = ""
) -> Iterator[str]:
    """Goes by the stored keys, so that an old record passes after a new score has been added."""
    for key, value in stored.items():
        if isinstance(value, dict):
            yield from _differences(value, fresh[key], f"{at}{key}.")
        elif not _same(value, fresh[key]):
            yield f"{at}{key} is {value:g}, but regrading gives {fresh[key]:g}"


def _same(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-9)


def _name(figure: Figure) -> str:
    return f"{figure.measure}/{figure.workload}/{figure.system}"
