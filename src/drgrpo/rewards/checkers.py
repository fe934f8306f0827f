"""Grades a completion with the configured checker. Rewards and evaluation share this."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from drgrpo import answers
from drgrpo.answers import Marker
from drgrpo.config.reward import Checker, RewardConfig
from drgrpo.data import Problem
from drgrpo.errors import UserError

log = logging.getLogger(__name__)

DELIMITED = re.compile(r"\$.+\$|\\[(\[]|\\boxed")
NUMBER_THEN_WORD = re.compile(r"\d[.,]? [A-Za-z]{3}")


def is_right(completion: str, reference: str, checker: Checker, marker: Marker | None) -> bool:
    """Strict with a marker, lenient with none."""
    if checker == "math_verify":
        return _equivalent(completion, reference, None) and (
            marker is None or _equivalent(completion, reference, marker)
        )
    if marker is None:
        return answers.is_correct(completion, reference)
    return answers.is_strictly_correct(completion, reference, marker)


def require_checker(checker: Checker) -> None:
    """Lets a stage fail before its slow work rather than after it."""
    if checker == "math_verify":
        _math_verify()


def unmatchable(problems: Sequence[Problem], config: RewardConfig) -> int:
    """Counts the references that stay unmatched even by themselves, and warns of them."""
    if not (config.correct or config.wrong_number):
        return 0
    references = Counter(problem.answer for problem in problems if problem.answer)
    never = [r for r in references if not is_right(f"#### {r}", r, config.checker, None)]
    count = sum(references[reference] for reference in never)
    if count:
        log.warning(
            "%d answers can never be matched, such as %.60r: grade them with reward.functions",
            count,
            never[0],
        )
    return count


def _equivalent(completion: str, reference: str, marker: Marker | None) -> bool:
    math_verify = _math_verify()
    marked = answers.marked_text(completion, marker)
    if marked is None and marker is not None:
        return False
    given = completion if marked is None else _as_latex(marked)
    expected = _as_latex(answers.final_answer(reference))
    return math_verify.verify(math_verify.parse(expected), math_verify.parse(given))


def _as_latex(answer: str) -> str:
    """math-verify sees LaTeX only between delimiters, where it takes words for products."""
    if DELIMITED.search(answer) or ("\\" not in answer and NUMBER_THEN_WORD.search(answer)):
        return answer
    return f"\\boxed{{{answer.removesuffix('.')}}}"


def _math_verify() -> Any:
    try:
        import math_verify
    except ImportError as error:
        raise UserError(
            "reward.checker is math_verify, which is not installed: install drgrpo with its `math` "
            "extra (pip install 'math-verify[antlr4_13_2]'), or set reward.checker to builtin"
        ) from error
    return math_verify
