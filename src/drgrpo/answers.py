"""Finds the answer in a text and compares it with a reference, as a number where it is one.

A completion is untrusted and may be huge. Every pattern here either scans it once or looks at a
bounded span after a marker, so the time is linear in its length.
"""

import re
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import Literal

Marker = Literal["hashes", "boxed", "tags"]
MARKERS: dict[Marker, str] = {"hashes": "####", "boxed": "\\boxed", "tags": "<answer>"}
LONGEST_ANSWER = 256  # characters

_MARKER = re.compile(
    r"(?=[#\\<a])"  # passes over other characters without trying each marker
    r"(?:(?P<hashes>#{4,}+(?! Step \d))|(?P<boxed>\\boxed ?\{)|(?P<tags><answer>)"
    r"|(?P<phrase>\banswer(?: is\b|\*{0,2}:)))",
    re.IGNORECASE,
)
_FRAC = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_DECORATION = re.compile(r"\\(?:text|math)[a-z]{0,6}|\\[$%!()\[\]]|\*\*|[$€£¥%`{}]")
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?"  # the dash in 10-7 is no sign
    r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:/[1-9]\d*|(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?)"
    r"|(?<![\w.])\.\d+)",
    re.ASCII,
)
_LEAD_IN = re.compile(r"[\s:*_]*(?:(?:[a-z] *|[-+*/x×÷\d.,() ]*)= *)?")  # "x = ", "3 + 4 = "
_GOES_ON = re.compile(r" *(?:\^|\\sqrt|\\pi|[+*×] *\d)")  # 2^10 is not 2


def is_correct(completion: str, reference: str) -> bool:
    """Lenient: the last marked answer or, with none, the last number."""
    return _matches(completion, reference, None)


def is_strictly_correct(completion: str, reference: str, marker: Marker = "hashes") -> bool:
    """Strict: right, and given in the format that the prompt asked for."""
    return _matches(completion, reference, marker) and is_correct(completion, reference)


def final_answer(solution: str) -> str:
    """The answer at the end of a worked solution, or all of a text that marks none."""
    marked = (span for kind, span in _marked(solution) if kind != "phrase")
    return next(marked, solution).strip()


def as_number(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else, units such as $ and % aside."""
    return _value(_NUMBER.fullmatch(_plain(text).strip().removeprefix("+").removesuffix(".")))


def find_number(completion: str, marker: Marker | None = None) -> Fraction | None:
    """The number that a completion gives as its answer. With a marker, only in that format."""
    for kind, span in _marked(completion, marker):
        number = _opening_number(span)
        # "#### Working" is a heading, but a box is an answer whatever it holds.
        if number is not None or kind in ("boxed", "tags"):
            return number
    return None if marker else _last_number(_plain(completion))


def marked_text(completion: str, marker: Marker | None = None) -> str | None:
    """The last marked answer of any kind, a number or not."""
    return next((span for _, span in _marked(completion, marker)), None)


def _matches(completion: str, reference: str, marker: Marker | None) -> bool:
    reference = final_answer(reference)
    number = as_number(reference)
    if number is not None:
        return find_number(completion, marker) == number
    last_line = "" if marker else completion.strip().rpartition("\n")[2]
    return _folded(marked_text(completion, marker) or last_line) == _folded(reference) != ""


def _marked(text: str, marker: Marker | None = None) -> Iterator[tuple[str | None, str]]:
    """Each marker's kind and the text that it marks, last first."""
    for match in reversed(list(_MARKER.finditer(text))):
        kind = match.lastgroup
        if marker not in (None, kind):
            continue
        span = text[match.end() : match.end() + LONGEST_ANSWER]
        if kind == "boxed":
            span = _up_to_closing_brace(span)
        elif kind == "tags":
            span = span.partition("</answer>")[0]
        else:
            span = span.lstrip(": \t\r\n").partition("\n")[0]
        if span.strip():
            yield kind, span.strip()


def _up_to_closing_brace(span: str) -> str:
    depth = 1
    for brace in re.finditer(r"[{}]", span):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return span[: brace.start()]
    return ""  # cut off inside the box


def _opening_number(span: str) -> Fraction | None:
    span = _plain(span)
    span = _LEAD_IN.sub("", span, count=1)
    match = _NUMBER.match(span)
    return None if match and _GOES_ON.match(span, match.end()) else _value(match)


def _last_number(text: str) -> Fraction | None:
    """A number holds no space, so it lies in the last word that has a digit."""
    last_digit = max(map(text.rfind, "0123456789"))
    if last_digit < 0:
        return None
    return _value(deque(_NUMBER.finditer(text, text.rfind(" ", 0, last_digit) + 1), maxlen=1)[0])


def _value(match: re.Match[str] | None) -> Fraction | None:
    if match is None or len(match[0]) > LONGEST_ANSWER:
        return None
    return Fraction(match[0].replace(",", ""))


def _plain(text: str) -> str:
    """Drops the LaTeX, Markdown and currency signs that can stand around or inside a number."""
    text = text.replace("−", "-").replace("–", "-").replace("\\,", ",")
    return _DECORATION.sub("", _FRAC.sub(r"\1/\2", text))


def _folded(text: str) -> str:
    return " ".join(_plain(text).casefold().split()).removesuffix(".")
