"""Notices a column that holds part of each problem, such as its story, but reaches no prompt."""

import json
import logging
import re
from statistics import fmean
from typing import Any

from drgrpo.config import Config
from drgrpo.data.columns import name_key
from drgrpo.data.problem import Problem

log = logging.getLogger(__name__)

SHORT_QUESTION = 100  # letters; GSM8K's questions, which tell their own story, average 177
SAMPLE = 1000
GIVES_THE_ANSWER = re.compile("answer|solution|rationale|explanation|reason|response|output|^cot$")


def warn_of_unused_text(problems: list[Problem], config: Config) -> None:
    sample, template = [p for p in problems[:SAMPLE] if not p.messages], config.prompt.template
    if not sample or (asked := fmean(_letters(p.question) for p in sample)) > SHORT_QUESTION:
        return

    def is_unused_text(column: str) -> bool:
        texts = [_prose(problem.extra.get(column), problem) for problem in sample]
        return (
            not GIVES_THE_ANSWER.search(name_key(column))
            and len(set(texts)) > 1
            and fmean(map(_letters, texts)) > max(asked / 2, 15)
        )

    # A template that names a column was written with the columns in view.
    if "{extra." not in template and (found := [*filter(is_unused_text, sample[0].extra)]):
        log.warning(
            "The questions are short, such as %r, and the model never sees the text in %s. If it "
            "belongs to the problem, set prompt.template: %s",
            sample[0].question[:80],
            " and ".join(found),
            json.dumps(f"{{extra.{found[0]}}}\n{template}", ensure_ascii=False),
        )


def _prose(value: Any, problem: Problem) -> str:
    """Text or a list of texts, unless it is an identifier or a copy of the question or answer."""
    parts = value if isinstance(value, list) else [value]
    text = " ".join(part for part in parts if isinstance(part, str)).strip()
    is_copy = text in (problem.question, problem.answer)
    return "" if is_copy or (text.isascii() and " " not in text) else text


def _letters(text: str) -> int:
    return sum(map(str.isalpha, text))
