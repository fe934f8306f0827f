"""Rows of a CSV or TSV file. The table starts at the line that names its columns."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drgrpo.config.data import DatasetConfig
from drgrpo.data.columns import USUAL_NAMES, Row, candidates, find_column
from drgrpo.errors import UserError

DELIMITERS = "\t;,|"  # in a tie the first wins, as prose has commas
HEADER_WITHIN = 50  # lines
EMPTY = re.compile(r"(```\w*)?\s*\Z")  # or only the fence of a table that was pasted from a chat

# How a spreadsheet writes a number under each decimal mark.
NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{grouping}'\u2019 \xa0\u202f]\d{{3}})+|\d+)"
        rf"(?:[{mark}]\d+)?(?:[eE][-+]\d\d?)?"
    )
    for mark, grouping in (".,", ",.")
}
ACCOUNTING = re.compile(r"\((.+)\)|(\d[\d.,]*)-")  # (7) or 7-
TOTALS = re.compile(r"(?i)(?:grand )?(?:totals?|sum):?\n[-\d.]+")  # as a question and its answer
SPREADSHEET_ERROR = re.compile(r"#(?:N/A|(?:DIV/0|VALUE|REF|NUM|NULL)!|NAME\?|#{2,})")


def delimited_rows(text: str, path: Path, config: DatasetConfig) -> list[Row]:
    lines = [f"{line}\n" for line in text.split("\n")]
    start, delimiter = _table_start(lines, config)
    if delimiter not in lines[start]:  # one column
        delimiter = "\t" if ".tsv" in path.suffixes else ","
    # Otherwise a space that opens a cell is the question's own indent.
    spaced = f"{delimiter} " in lines[start] or re.search(rf'[{delimiter}] +"(?!")', text)
    dialect = {"delimiter": delimiter, "skipinitialspace": bool(spaced)}
    try:
        table = list(_records(lines, start, path, **dialect))
    except UserError:
        if delimiter != "\t":
            raise
        # Plain TSV has no quoting, so a cell may open with a quotation mark.
        table = list(_records(lines, start, path, **dialect, quoting=csv.QUOTE_NONE))
    where, header = table.pop(0) if config.header else ("", list(USUAL_NAMES))
    header = [name.strip() for name in header]
    question = find_column(header, "question", config, where, True)
    answer = find_column(header, "answer", config, where, False)

    rows = []
    for where, written in table:
        cells = [cell.strip() for cell in written]
        pairs = list(itertools.zip_longest(header, cells, fillvalue=""))
        # An unnamed first column is the row index that pandas and R write.
        if any(cell and not name for name, cell in pairs[1:]):
            raise UserError(
                f"{where}: a value stands in a column with no header; name the column, or quote "
                f"a cell that holds {delimiter!r}"
            )
        if not EMPTY.match("".join(cells)) and cells != header:
            row = {name: cell for name, cell in pairs if name}
            row |= {question: written[header.index(question)]} if row[question] else {}
            rows.append((where, row))
    if answer and rows:
        _rewrite_numbers(rows, answer, delimiter, config.decimal_mark)
        where, last = rows[-1]
        if TOTALS.fullmatch(f"{last[question].strip()}\n{last[answer]}"):
            raise UserError(f"{where}: this is a row of totals, not a problem; remove it")
    return rows


def _table_start(lines: list[str], config: DatasetConfig) -> tuple[int, str]:
    """The first line, and the delimiter, under which the question and the answer are named."""

    def likeness(choice: tuple[int, str]) -> tuple[int, bool, bool]:
        names = next(csv.reader([lines[choice[0]][:4096]], delimiter=choice[1]))
        roles = sum(bool(candidates(names, role, config)) for role in USUAL_NAMES)
        return roles * config.header, sum(map(bool, names)) > 1, len(names) > 1

    starts = [number for number, line in enumerate(lines[:HEADER_WITHIN]) if not EMPTY.match(line)]
    starts = starts if config.header else starts[:1]
    return max(itertools.product(starts or [0], DELIMITERS), key=likeness)


def _records(
    lines: list[str], start: int, path: Path, **dialect: Any
) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines[start:], strict=True, **dialect)
    where = f"{path}, line {start + 1}"
    try:
        for cells in reader:
            yield where, cells
            where = f"{path}, line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(
            f"{where}: {error}; close each quoted cell, and double the quotes inside it"
        ) from None


def _rewrite_numbers(rows: list[Row], column: str, delimiter: str, chosen: str | None) -> None:
    """Writes the column's numbers with a decimal point and no grouping."""
    mark = chosen or _infer_decimal_mark(rows, column, delimiter)
    possible = chosen or (".," if delimiter == ";" else ".")  # where else (3,4) is a pair
    for where, cells in rows:
        value = cells[column]
        if SPREADSHEET_ERROR.fullmatch(value):
            raise UserError(f"{where}: the answer is the spreadsheet error {value}; mend the cell")
        inner = ACCOUNTING.fullmatch(value)
        if inner and any(NUMBERS[m].fullmatch(inner[2] or inner[1].lstrip("$")) for m in possible):
            raise UserError(
                f"{where}: the answer {value} may or may not be negative; write a plain number, "
                "or a pair with a space after its comma"
            )
        if NUMBERS[mark].fullmatch(bare := _bare(value)):
            plain = re.sub(rf"[^-+\deE{mark}]", "", bare).replace(mark, ".")
            cells[column] = value.replace(bare, plain) if "%" in value else plain


def _bare(value: str) -> str:
    return value.strip("$€£¥% \xa0\u202f").replace("−", "-").replace("–", "-")


def _infer_decimal_mark(rows: list[Row], column: str, delimiter: str) -> str:
    """A point, except that semicolons are how decimal-comma locales save CSV."""
    first: dict[str, Row] = {}  # by the marks under which its answer is a number
    for row in rows:
        if re.search("[.,]", value := _bare(row[1][column])):
            first.setdefault("".join(m for m in NUMBERS if NUMBERS[m].fullmatch(value)), row)
    may_be_comma = delimiter == ";" and "." not in first
    doubtful = first.get(",") or (first.get(".,") if may_be_comma else None)
    if not doubtful or (may_be_comma and "," in first):
        return "," if doubtful else "."
    raise UserError(
        f"{doubtful[0]}: the answer {doubtful[1][column]} reads differently with a decimal point "
        "and a decimal comma; set dataset.decimal_mark to '.' or ','"
    )
