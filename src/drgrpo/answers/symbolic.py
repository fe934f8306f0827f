"""The math_verify checker: Math-Verify, asked only about mathematics.

Left to itself it takes a word for a product of letters, rounds small numbers to zero, and picks
one number out of several.
"""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from drgrpo.answers import LONGEST_ANSWER, Marker, as_number, marked_text
from drgrpo.answers.grading import read_reference, stated
from drgrpo.answers.notation import folded, plain, spelling
from drgrpo.errors import UserError

PLACES = 6  # Math-Verify's default
DELIMITED = re.compile(r"\$.+\$|\\[(\[]|\\boxed")
NUMBER_THEN_WORD = re.compile(r"\d[.,]? [A-Za-z]{3}")
FORMULA = re.compile(r"\$+([^$\n]+)\$+|\\[(\[](.+?)\\[)\]]")
PROSE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2}|\d +\d")
WORDS = re.compile(r"(?=.*?(?<![\\a-z])[a-z]{2})(?:[^\d\\+*/^=]|\\(?:triangle|angle|overline))+")
OPERATOR = re.compile(r"[+*/^]|\\cdot|\\times")
SMALL = re.compile(r"\.(0+)|(?:e|10\^\{?)-(\d{1,3})")


def equivalent(
    completion: str, reference: str, marker: Marker | None, fold: Callable[[str], str] = spelling
) -> bool:
    """For a completion that the built-in checker has found wrong."""
    expected, number, _ = read_reference(reference)
    given = marked_text(completion, marker)
    if marker and given is None:
        return False
    if number is not None:
        found, span = stated(completion, marker)
        given = _formula(completion, span, given)
        if given is None or as_number(given) is not None:
            return (
                found is not None
                and found != number
                and _nearly(found, number, span or "", expected)
            )
    elif WORDS.fullmatch(folded(expected)) and not OPERATOR.search(plain(given or "")):
        return {*fold(given or "").split(",")} == {*fold(expected).split(",")}
    elif any(fold(x).count(fold("{")) != fold(x).count(fold("}")) for x in (expected, given or "")):
        return False  # no LaTeX, and a stray brace would close the box that it is put in
    elif as_latex(expected) == expected and not DELIMITED.search(expected):
        return False  # prose, such as 4 July
    texts = as_latex(expected), completion if given is None else as_latex(given)
    zeros = [len(run) or int(power) for text in texts for run, power in SMALL.findall(text)]
    places = PLACES + max(zeros, default=0)
    return math_verify().verify(*map(math_verify().parse, texts), float_rounding=places)


def as_latex(answer: str) -> str:
    """math-verify sees LaTeX only between delimiters, where it takes words for products."""
    if DELIMITED.search(answer) or ("\\" not in answer and NUMBER_THEN_WORD.search(answer)):
        return answer
    return f"\\boxed{{{answer.removesuffix('.')}}}"


def math_verify() -> Any:
    try:
        import math_verify
    except ImportError as error:
        raise UserError(
            "reward.checker is math_verify, which is not installed: install drgrpo with its `math` "
            "extra (pip install 'math-verify[antlr4_13_2]'), or set reward.checker to builtin"
        ) from error
    return math_verify


def _formula(completion: str, span: str | None, marked: str | None) -> str | None:
    """The stated answer, if it is a formula: all of the marked text, or the text's last numbers."""
    span = span or marked
    if span and not PROSE.search(plain(re.sub(r"\\text\{[^{}\d]*\}\$?$", "", span))):
        return span
    text = span if span and re.search(r"\d", span) else completion[-LONGEST_ANSWER:]
    *others, last = None, *FORMULA.finditer(text)
    if last is None or re.search(r"\d", text[last.end() :]) or (text is span and len(others) > 1):
        return None
    return None if PROSE.search(plain(last[0])) else last[0]


def _nearly(given: Fraction, number: Fraction, span: str, reference: str) -> bool:
    """Math-Verify's two liberties with plain numbers: 25% is 0.25, and 0.333333 is 1/3."""
    given /= 100 if "%" in span else 1
    number /= 100 if "%" in reference else 1
    endless = any(10**LONGEST_ANSWER % value.denominator for value in (given, number))
    error = abs(given - number) * 10**PLACES
    return error == 0 or (endless and error <= min(Fraction(1, 2), 5 * abs(number)))
