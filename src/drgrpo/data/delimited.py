"""Rows of a CSV or TSV file. The header gives away the delimiter and where the table starts."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drgrpo.config.data import DatasetConfig
from drgrpo.data.columns import USUAL_NAMES, Row, candidates
from drgrpo.errors import UserError

DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # lines

# How a spreadsheet writes a number under each decimal mark.
NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{grouping}'\u2019 \xa0\u202f]\d{{3}})+|\d+)"
        rf"(?:[{mark}]\d+)?(?:[eE][-+]\d\d?)?"
    )
    for mark, grouping in (".,", ",.")
}
ACCOUNTING = re.compile(r"\(\$?\d+(?:[.,]\d+)?\)|\d[\d.,]*-")  # (7) or 7-
SPREADSHEET_ERROR = re.compile(r"#(?:N/A|(?:DIV/0|VALUE|REF|NUM|NULL)!|NAME\?|#{2,})")


def delimited_rows(text: str, path: Path, config: DatasetConfig) -> list[Row]:
    lines = [f"{line}\n" for line in text.split("\n")]
    start, delimiter, header = _find_header(lines, path, config)
    if len(set(filter(None, header))) < len([*filter(None, header)]):
        for role in USUAL_NAMES:
            if len(found := candidates(header, role, config)) > 1:
                raise UserError(f"{path}, line {start + 1}: {found}; set dataset.{role}_column")
    try:
        table = list(_records(lines, start + 1, path, delimiter=delimiter))
    except UserError:
        if delimiter != "\t":
            raise
        # Plain TSV has no quoting, so a cell may open with a quotation mark.
        table = list(_records(lines, start + 1, path, delimiter="\t", quoting=csv.QUOTE_NONE))

    rows = []
    for where, cells in table:
        if not any(cells) or cells == header:
            continue
        pairs = list(itertools.zip_longest(header, cells, fillvalue=""))
        # An unnamed first column is the row index that pandas and R write.
        if any(cell and not name for name, cell in pairs[1:]):
            raise UserError(
                f"{where}: a value stands in a column with no header; name the column, or quote "
                f"a cell that holds {delimiter!r}"
            )
        rows.append((where, {name: cell for name, cell in pairs if name}))
    for answer in candidates(header, "answer", config):
        _rewrite_numbers(rows, answer, delimiter, config.decimal_mark)
    return rows


def _find_header(lines: list[str], path: Path, config: DatasetConfig) -> tuple[int, str, list[str]]:
    splits = [
        (start, delimiter, _cells(line, delimiter))
        for start, line in enumerate(lines[:HEADER_WITHIN])
        for delimiter in DELIMITERS
    ]

    def likeness(split: tuple[int, str, list[str]]) -> tuple[int, bool]:
        names = split[2]
        return sum(bool(candidates(names, role, config)) for role in USUAL_NAMES), len(names) > 1

    best = max(splits, key=likeness)  # the earliest of equals
    if not any(best[2]):
        raise UserError(f"{path} has no header in its first {HEADER_WITHIN} lines")
    return best


def _cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader(
        [line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
    )
    return [cell.strip() for cell in next(reader)]


def _records(
    lines: list[str], start: int, path: Path, **dialect: Any
) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines[start:], skipinitialspace=True, strict=True, **dialect)
    while True:
        where = f"{path}, line {start + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise UserError(
                f"{where}: {error}; close each quoted cell, and double the quotes inside it"
            ) from None
        yield where, [cell.strip() for cell in cells]


def _rewrite_numbers(rows: list[Row], column: str, delimiter: str, mark: str | None) -> None:
    """Writes the column's numbers with a decimal point and no grouping."""
    mark = mark or _infer_decimal_mark(rows, column, delimiter)
    for where, cells in rows:
        value = cells[column]
        if SPREADSHEET_ERROR.fullmatch(value):
            raise UserError(f"{where}: the answer is the spreadsheet error {value}; mend the cell")
        if ACCOUNTING.fullmatch(value):
            raise UserError(
                f"{where}: the answer {value} may or may not be negative; write a plain number"
            )
        if NUMBERS[mark].fullmatch(value := _bare(value)):
            cells[column] = re.sub(rf"[^-+\deE{mark}]", "", value).replace(mark, ".")


def _bare(value: str) -> str:
    return value.strip("$€£¥% \xa0\u202f").replace("−", "-").replace("–", "-")


def _infer_decimal_mark(rows: list[Row], column: str, delimiter: str) -> str:
    """A point, except that semicolons are how decimal-comma locales save CSV."""
    first: dict[str, Row] = {}  # by the marks under which its answer is a number
    for row in rows:
        value = _bare(row[1][column])
        if "," in value or "." in value:
            first.setdefault("".join(m for m in NUMBERS if NUMBERS[m].fullmatch(value)), row)
    if "," in first:
        if delimiter == ";" and "." not in first:
            return ","
        where, cells = first[","]
    elif ".," in first and delimiter == ";" and "." not in first:
        where, cells = first[".,"]
    else:
        return "."
    raise UserError(
        f"{where}: the answer {cells[column]} reads differently with a decimal point and a decimal "
        "comma; set dataset.decimal_mark to '.' or ','"
    )
