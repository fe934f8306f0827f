"""Problems that a program hands over. Unlike a file's, their text is taken as it is."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from drgrpo.config.data import MAX_PROBLEMS
from drgrpo.data.arrow import Decoders, decoders
from drgrpo.data.columns import VERL_ANSWER, flattened, typed_answer
from drgrpo.data.messages import checked_chat, is_chat, question_and_chat
from drgrpo.data.problem import Problem
from drgrpo.data.prompts import composed_question
from drgrpo.errors import UserError


def as_problems(rows: Iterable[Any], name: str, template: str = "{question}") -> list[Problem]:
    """From Problems, mappings or a `datasets.Dataset`. Errors call the rows `name`."""
    problems = list(islice(each_problem(rows, name, template), MAX_PROBLEMS + 1))
    if len(problems) > MAX_PROBLEMS:
        raise UserError(f"{name} holds over {MAX_PROBLEMS:,} problems, or has no end: pass fewer.")
    return problems


def each_problem(rows: Iterable[Any], name: str, template: str) -> Iterator[Problem]:
    schema = getattr(getattr(rows, "features", None), "arrow_schema", None)
    decode = {} if schema is None else decoders(schema)
    for index, row in enumerate(rows):
        yield _as_problem(row, f"{name}[{index}]", decode, template)


def _as_problem(row: Any, where: str, decode: Decoders, template: str) -> Problem:
    if isinstance(row, Problem):
        chat = row.messages
        return row if chat is None else replace(row, messages=checked_chat(chat, where))
    cells = flattened(row) if isinstance(row, Mapping) else {}
    # As in TRL. A prompt is often built from a `question` column, which then stays beside it.
    usable = [key for key in ("prompt", "question") if is_chat(cells.get(key))]
    usable += [key for key in ("prompt", "question") if isinstance(cells.get(key), str)]
    extra = {key: row[key] for key in row if key not in (*usable[:1], "answer")} if cells else {}
    if usable:
        question, messages = question_and_chat(row[usable[0]], where)
    elif cells and "{question}" not in template:
        question, messages = composed_question(template, extra, where), None
    else:
        raise UserError(
            f"{where} is {row!r:.80}: expected a Problem, or a mapping "
            'such as {"question": "What is 2 + 2?", "answer": 4}.'
        )
    answer, original = typed_answer(cells, "answer" if "answer" in row else VERL_ANSWER, decode)
    return Problem(question, answer, extra, messages, original)
