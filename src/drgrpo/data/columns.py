"""Turns rows from any source into problems: finds the two columns and checks their values."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from drgrpo.answers import final_answer
from drgrpo.config.data import PLACEHOLDER, DatasetConfig, PromptConfig
from drgrpo.data.arrow import Decoders
from drgrpo.data.limits import check_size, check_text
from drgrpo.data.messages import ends_in_prefill, is_chat, question_and_chat
from drgrpo.data.problem import Problem, from_saved, is_missing, is_saved
from drgrpo.data.prompts import composed_question
from drgrpo.errors import UserError

Row = tuple[str, dict[str, Any]]  # where it stands, as in "a.csv, line 3", and its cells
Scalar = str | int | float | Decimal

VERL_ANSWER = "reward_model.ground_truth"
# Within a role, a column of the first group wins. Two from one group are ambiguous.
USUAL_NAMES = {
    "question": ("question problem prompt", "query input instruction", "messages"),
    "answer": ("answer", "final_answer ground_truth target", "solution", "output", VERL_ANSWER),
}
OTHERWISE = {"question": "dataset.header=false if there is no header", "answer": "reward.functions"}
NUMBER = re.compile(r"-?(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*|0)(?:\.\d+)?(?:[eE][-+]\d\d?)?")
ASCII_DIGITS = str.maketrans("−\uff0d\uff0e", "--.") | {0xFF10 + n: ord("0") + n for n in range(10)}


class Composed(DatasetConfig):
    """How to read rows whose question a template makes from other columns."""

    template: str


def reading(dataset: DatasetConfig, prompt: PromptConfig) -> DatasetConfig:
    if "{question}" in prompt.template:
        return dataset
    first = PLACEHOLDER.findall(prompt.template)[0][1]  # by which a table's header is found
    return Composed(**dataset.model_dump() | {"question_column": first}, template=prompt.template)


@functools.lru_cache(maxsize=1024)
def name_key(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def flattened(cells: Mapping[str, Any]) -> dict[str, Any]:
    """With the keys of a nested object as columns too, named as in reward_model.ground_truth."""
    nested = ((name, cell) for name, cell in cells.items() if isinstance(cell, dict))
    return {**cells, **{f"{name}.{key}": cell[key] for name, cell in nested for key in cell}}


def candidates(names: Iterable[str], role: str, config: DatasetConfig) -> list[str]:
    chosen, names = getattr(config, f"{role}_column"), list(names)
    if chosen in names:
        return [name for name in names if name == chosen]
    for group in [[chosen]] if chosen else map(str.split, USUAL_NAMES[role]):
        wanted = set(map(name_key, group))
        if found := [name for name in names if name_key(name) in wanted]:
            return found
    return []


def find_column(names: list[str], role: str, config: DatasetConfig, where: str, need: bool) -> str:
    if len(found := candidates(names, role, config)) == 1 or not (found or need):
        return "".join(found)
    setting = f"dataset.{role}_column"
    if found:
        cause, remedy = f"the {role} could be any of {found}", f"set {setting}"
    elif chosen := getattr(config, f"{role}_column"):
        cause, remedy = f"no {role} column {chosen!r} in {names}", f"name it so, or check {setting}"
    else:
        cause, remedy = f"no {role} column in {names}", f"set {setting}, or {OTHERWISE[role]}"
    raise UserError(f"{where}: {cause:.300}; {remedy}")


def to_problems(
    rows: Iterable[Row], name: object, config: DatasetConfig, need_answers: bool, decode: Decoders
) -> list[Problem]:
    problems: list[Problem] = []
    layout: list[str] = []
    own_answer_column = False
    for where, row in rows:
        if all(map(_is_blank, row.values())):
            continue
        check_size(name, problems=len(problems) + 1)
        if is_saved(row) and row.keys() >= {"question", "answer"}:
            problems.append(from_saved(row, where))
            continue
        if list(cells := flattened(row)) != layout:
            layout = list(cells)
            # A chat outranks the question that it was made from.
            chats = [key for key in candidates(layout, "question", config) if is_chat(cells[key])]
            asked = find_column(chats or layout, "question", config, where, True)
            answered = find_column(layout, "answer", config, where, need_answers)
            own_answer_column |= answered in row
            # Later rows may spell these names otherwise, but may not switch to other columns.
            found = {"question_column": asked, "answer_column": answered or config.answer_column}
            config = config.model_copy(update=found)
        # Reward functions ask for columns by the source's own names.
        extra = {key.strip(): row[key] for key in row if name_key(key) not in USUAL_NAMES}
        if isinstance(config, Composed):
            cell, messages = composed_question(config.template, extra, where), None
        else:
            cell, messages = question_and_chat(cells[asked], where)
        if name_key(asked) == "messages" and ends_in_prefill(messages):
            raise UserError(
                f"{where}: `messages` ends in the assistant's reply, which would give the answer "
                "away; end it with the user's turn, or name the column `prompt` for a prefill"
            )
        question = _text(cell, "question", where)
        written = cell if isinstance(cell, str) and cell != question else None
        answer, original = typed_answer(cells, answered, decode)
        if need_answers or (isinstance(answer, Scalar) and answer != ""):
            whole, answer = answer, _plain_number(final_answer(_text(answer, "answer", where)))
            original = whole if original is None and whole != answer else original
        problems.append(Problem(question, answer, extra, messages, original, written))
    if not problems:
        raise UserError(f"{name} holds no problems: check the `data` setting")
    # With an answer column of its own, a lone user message is only a way to write a question.
    if own_answer_column and all(len(each.messages or ()) == 1 for each in problems):
        return [replace(problem, bare=True) for problem in problems]
    return problems


def typed_answer(cells: Mapping[str, Any], column: str, decode: Decoders) -> tuple[Any, Any]:
    """What the cell means ("" if it is blank), and its own value where that is not text."""
    value = cells.get(column) if column else None
    meant = decode[column](value) if column in decode else value
    if _is_blank(meant):
        return "", None
    if isinstance(meant, str):
        return meant, None if isinstance(value, str) else value
    return meant, float(meant) if isinstance(meant, Decimal) else meant  # JSON has no Decimal


def _plain_number(answer: str) -> str:
    number = answer.translate(ASCII_DIGITS)
    if not NUMBER.fullmatch(number):
        return answer  # 0110 too: its zeros may matter to a reward function
    plain = format(Decimal(number.replace(",", "")), "f")
    return plain.rstrip("0").rstrip(".") if "." in plain else plain


def _text(value: Any, role: str, where: str) -> str:
    if _is_blank(value):
        raise UserError(f"{where}: the {role} is empty or NaN; fill it in or remove the row")
    if not isinstance(value, Scalar):
        raise UserError(
            f"{where}: the {role} is a {type(value).__name__}, not text or a number; "
            f"change it, or set dataset.{role}_column"
        )
    text = str(value).replace("\r\n", "\n").replace("\xa0", " ").replace("\0", "").strip()
    check_text(text, f"{where}: the {role}")
    if re.match(r"""\[\{['"](role|content)['"]:.*\}\]$""", text, re.DOTALL):
        raise UserError(f"{where}: the {role} is a chat written as text; save it as a JSON list")
    return text


def _is_blank(value: Any) -> bool:
    return not value.strip("\0").strip() if isinstance(value, str) else is_missing(value)
