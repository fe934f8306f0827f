"""Reads one file of problems, in any supported format."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drgrpo.config.data import DatasetConfig
from drgrpo.config.task_files import data_suffix
from drgrpo.data.arrow import decoders
from drgrpo.data.columns import Row, candidates, to_problems
from drgrpo.data.delimited import delimited_rows
from drgrpo.data.limits import check_size
from drgrpo.data.messages import is_chat
from drgrpo.data.problem import Problem
from drgrpo.data.text import read_text
from drgrpo.errors import UserError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
BETWEEN_VALUES = re.compile(r"(?:[\s,]|(?:#|//|```).*)*+")  # commas, comments and fences too
# With one backslash, JSON reads these as a control character and the rest of a word.
COMMANDS = (
    r"[bf][a-z]+|r(?:m|ho|angle|ceil|floor|vert)(?![a-z])|right(?:arrow|(?=[)\]|\\]))"
    r"|t(?:imes|heta|frac|ilde|riangle|herefore|ext[a-z]*(?=\{))"
    r"|n(?:abla|otin|[lg]?eq)(?![a-z_]| ?=)|(?<=\w \\)t(?:an|au|o)\b"
)
# These may also open a real line or cell, so they count only inside $...$, and after no operator.
SHORT = r"(?<![-+,=\\]\\)(?:t(?:anh?|au|op?)|n(?:eg?|ot|u|i))(?![a-z])"
LATEX = re.compile(
    rf"\\(?<!\\\\)(?:\\\\)*+({COMMANDS})"
    rf"""|\$(?<![\w$\\}})]\$)(?![\d $])[^$"]{{0,60}}?\\({SHORT})[^$"]{{0,60}}(?<![ (])\$(?!\d)"""
)
DOUBLE = "write each backslash twice, as in \\\\frac"


def read_problems(
    path: str | os.PathLike[str], config: DatasetConfig | None = None
) -> list[Problem]:
    """Every problem of a JSON Lines, JSON, CSV, TSV or Parquet file, in order."""
    return read_file(Path(path).expanduser(), config or DatasetConfig(), need_answers=True)


def read_file(file: Path, config: DatasetConfig, need_answers: bool) -> list[Problem]:
    try:
        check_size(file, size=file.stat().st_size)
        if data_suffix(file) == ".parquet":
            return _read_parquet(file, config, need_answers)
        text = read_text(file, config.encoding)
        is_json = data_suffix(file) in JSON_SUFFIXES or re.match(r'\s*(\Z|(\[\s*)?\{\s*")', text)
        rows = _json_rows(text, file, config) if is_json else delimited_rows(text, file, config)
        return to_problems(rows, file, config, need_answers, {})
    except (OSError, EOFError, zlib.error) as error:  # the last two from a damaged gzip file
        raise UserError(f"cannot read {file}: {getattr(error, 'strerror', 0) or error}") from None


def _read_parquet(path: Path, config: DatasetConfig, need_answers: bool) -> list[Problem]:
    import pyarrow.parquet  # slow to import, and most runs do without it

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            about = file.metadata
            unpacked = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
            check_size(path, size=unpacked, problems=about.num_rows)
            cells = (row for batch in file.iter_batches(4096) for row in batch.to_pylist())
            rows = ((f"{path}, row {number}", row) for number, row in enumerate(cells, 1))
            return to_problems(rows, path, config, need_answers, decoders(file.schema_arrow))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def _json_rows(text: str, path: Path, config: DatasetConfig) -> Iterator[Row]:
    for line, value in _json_values(text, path):
        where = f"{path}, line {line}"
        if isinstance(value, dict):
            value = _unwrap(value, where, config)
        items = enumerate(value, 1) if isinstance(value, list) else [(0, value)]
        for number, item in items:
            place = f"{where}, item {number}" if number else where
            if not isinstance(item, dict):
                raise UserError(f"{place}: expected an object with a question and an answer")
            yield place, item


def _json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value and its line. JSON Lines, an array and joined objects all are this."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
    line, start, end = 1, 0, 0
    while (gap := BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A broken line of JSON Lines is only noticed on a later one.
            broken = line if re.match(r'\{ *"', text[start : start + 8]) else error.lineno
            hint = f"; {DOUBLE}" if "escape" in error.msg else ""
            raise UserError(f"{path}, line {broken}: not valid JSON ({error.msg}){hint}") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: {error}") from None
        if found := LATEX.search(text, start, end):
            line += text.count("\n", start, found.start())
            cause = f"JSON reads the start of \\{found[1] or found[2]} as a control character"
            raise UserError(f"{path}, line {line}: {cause}; {DOUBLE}")
        yield line, value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"an object repeats one of its keys {list(found)!s:.200}; keep one")
    return found


def _unwrap(value: dict[str, Any], where: str, config: DatasetConfig) -> Any:
    """The rows of {"data": [...]} or of a table stored by column. A single row passes through."""
    if questions := candidates(value, "question", config):
        columns = {n: dict(enumerate(c)) if isinstance(c, list) else c for n, c in value.items()}
        if is_chat(value[questions[0]]) or {*map(type, columns.values())} != {dict}:
            return value
        keys = dict.fromkeys(key for column in columns.values() for key in column)
        return [{name: column.get(key) for name, column in columns.items()} for key in keys]
    tables = [name for name, rows in value.items() if is_chat(rows)]  # any list of objects
    if len(tables) > 1:
        raise UserError(f"{where}: holds several tables, {tables}; give each a file in one folder")
    return value[tables[0]] if tables else value
