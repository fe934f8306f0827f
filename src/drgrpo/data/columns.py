"""Turns rows from any source into problems: finds the two columns and checks their values."""

import functools
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from drgrpo.answers import final_answer
from drgrpo.config.data import DatasetConfig
from drgrpo.data.limits import check_size
from drgrpo.data.problem import Problem, from_saved, is_saved
from drgrpo.errors import UserError

Row = tuple[str, dict[str, Any]]  # where it stands, as in "a.csv, line 3", and its cells

# Within a role, a column of the first group wins. Two from one group are ambiguous.
USUAL_NAMES = {
    "question": (("question", "problem", "prompt"), ("query", "input", "instruction")),
    "answer": (("answer",), ("finalanswer", "groundtruth", "target"), ("solution",), ("output",)),
}
NUMBER = re.compile(r"-?(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*|0)(?:\.\d+)?(?:[eE][-+]\d\d?)?")
ASCII_DIGITS = str.maketrans("−\uff0d\uff0e", "--.") | {0xFF10 + n: ord("0") + n for n in range(10)}


@functools.lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def candidates(names: Iterable[str], role: str, config: DatasetConfig) -> list[str]:
    chosen = config.question_column if role == "question" else config.answer_column
    names = list(names)
    if chosen in names:
        return [name for name in names if name == chosen]
    for group in [(folded(chosen),)] if chosen else USUAL_NAMES[role]:
        if found := [name for name in names if folded(name) in group]:
            return found
    return []


def find_column(names: Iterable[str], role: str, config: DatasetConfig, where: str) -> str:
    names = list(names)
    found = candidates(names, role, config)
    if len(found) == 1:
        return found[0]
    cause = (
        f"the {role} could be any of {found}" if found else f"no {role} column in {names!s:.300}"
    )
    raise UserError(f"{where}: {cause}; set dataset.{role}_column")


def to_problems(rows: Iterable[Row], name: object, config: DatasetConfig) -> list[Problem]:
    problems: list[Problem] = []
    layout: list[str] = []
    for where, cells in rows:
        if all(map(_is_blank, cells.values())):
            continue
        check_size(name, problems=len(problems) + 1)
        if is_saved(cells) and cells.keys() >= {"question", "answer"}:
            problems.append(from_saved(cells, where))
            continue
        if list(cells) != layout:
            layout = list(cells)
            question, answer = (find_column(layout, role, config, where) for role in USUAL_NAMES)
            # Later rows may spell these names otherwise, but may not switch to other columns.
            config = config.model_copy(
                update={"question_column": question, "answer_column": answer}
            )
            # Reward functions ask for columns by the source's own names.
            others = [column for column in layout if folded(column) not in USUAL_NAMES]
        problems.append(
            Problem(
                _question(cells[question], where),
                _answer(cells[answer], where),
                {column.strip(): cells[column] for column in others},
            )
        )
    if not problems:
        raise UserError(f"{name} holds no problems: check the `data` setting")
    return problems


def _question(value: Any, where: str) -> str:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        if [message.get("role") for message in value] != ["user"]:
            raise UserError(
                f"{where}: the question is a chat of {len(value)} messages; keep only the user's, "
                "and put a system message in prompt.system"
            )
        value = value[0].get("content")
    return _text(value, "question", where)


def _answer(value: Any, where: str) -> str:
    answer = final_answer(_text(value, "answer", where))
    number = answer.translate(ASCII_DIGITS)
    if not NUMBER.fullmatch(number):
        return answer  # 0110 too: its zeros may matter to a reward function
    plain = format(Decimal(number.replace(",", "")), "f")
    return plain.rstrip("0").rstrip(".") if "." in plain else plain


def _text(value: Any, role: str, where: str) -> str:
    if _is_blank(value):
        raise UserError(f"{where}: the {role} is empty or NaN; fill it in or remove the row")
    if not isinstance(value, str | int | float | Decimal):
        raise UserError(
            f"{where}: the {role} is a {type(value).__name__}, not text or a number; "
            f"change it, or set dataset.{role}_column"
        )
    text = str(value).replace("\r\n", "\n").replace("\xa0", " ").replace("\0", "").strip()
    if re.search("[\ud800-\udfff]", text):  # JSON can spell these, but no tokenizer takes them
        raise UserError(f"{where}: the {role} holds half of a Unicode surrogate pair; remove it")
    return text


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip("\0").strip()
    return value is None or (isinstance(value, float) and math.isnan(value))
