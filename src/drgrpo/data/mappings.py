"""Problems that a program hands over. Unlike a file's, their text is taken as it is."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from drgrpo.data.arrow import Decoders, decoders
from drgrpo.data.columns import VERL_ANSWER, flattened, typed_answer
from drgrpo.data.messages import checked_chat, is_chat, question_and_chat
from drgrpo.data.problem import Problem
from drgrpo.errors import UserError


def as_problems(rows: Iterable[Any], name: str) -> list[Problem]:
    """From Problems, mappings or a `datasets.Dataset`. Errors call the rows `name`."""
    schema = getattr(getattr(rows, "features", None), "arrow_schema", None)
    decode = {} if schema is None else decoders(schema)
    return [_as_problem(row, f"{name}[{index}]", decode) for index, row in enumerate(rows)]


def _as_problem(row: Any, where: str, decode: Decoders) -> Problem:
    if isinstance(row, Problem):
        chat = row.messages
        return row if chat is None else replace(row, messages=checked_chat(chat, where))
    cells = flattened(row) if isinstance(row, Mapping) else {}
    # As in TRL. A prompt is often built from a `question` column, which then stays beside it.
    usable = [key for key in ("prompt", "question") if is_chat(cells.get(key))]
    usable += [key for key in ("prompt", "question") if isinstance(cells.get(key), str)]
    if not usable:
        raise UserError(
            f"{where} is {row!r:.80}: expected a Problem, or a mapping "
            'such as {"question": "What is 2 + 2?", "answer": 4}.'
        )
    question, messages = question_and_chat(row[usable[0]], where)
    answer, original = typed_answer(cells, "answer" if "answer" in row else VERL_ANSWER, decode)
    extra = {key: row[key] for key in row if key not in (usable[0], "answer")}
    return Problem(question, answer, extra, messages, original)
