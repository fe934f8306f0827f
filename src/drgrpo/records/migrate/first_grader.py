"""Version 1 of the grader, which regrades the rows that it stored. Never mend it."""

import re
from collections import deque
from collections.abc import Iterator
from fractions import Fraction

from drgrpo.answers import Marker
from drgrpo.answers.symbolic import as_latex, math_verify
from drgrpo.config.reward import Checker

LONGEST_ANSWER = 256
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


def matches(completion: str, reference: str, checker: Checker, marker: Marker | None) -> bool:
    reference = next((s for kind, s in _marked(reference) if kind != "phrase"), reference).strip()
    marked = next((span for _, span in _marked(completion, marker)), None)
    if checker == "math_verify":
        if marked is None and marker:
            return False
        texts = as_latex(reference), completion if marked is None else as_latex(marked)
        return math_verify().verify(*map(math_verify().parse, texts))
    if (number := _as_number(reference)) is not None:
        return _find_number(completion, marker) == number
    last_line = "" if marker else completion.strip().rpartition("\n")[2]
    return _folded(marked or last_line) == _folded(reference) != ""


def is_formatted(completion: str, reference: str, marker: Marker) -> bool:
    if _as_number(reference) is None:
        return any(_marked(completion, marker))
    return _find_number(completion, marker) is not None


def _as_number(text: str) -> Fraction | None:
    return _value(_NUMBER.fullmatch(_plain(text).strip().removeprefix("+").removesuffix(".")))


def _find_number(completion: str, marker: Marker | None) -> Fraction | None:
    for kind, span in _marked(completion, marker):
        number = _opening_number(span)
        if number is not None or kind in ("boxed", "tags"):
            return number
    return None if marker else _last_number(_plain(completion))


def _marked(text: str, marker: Marker | None = None) -> Iterator[tuple[str | None, str]]:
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
    last_digit = max(map(text.rfind, "0123456789"))
    if last_digit < 0:
        return None
    return _value(deque(_NUMBER.finditer(text, text.rfind(" ", 0, last_digit) + 1), maxlen=1)[0])


def _value(match: re.Match[str] | None) -> Fraction | None:
    if match is None or len(match[0]) > LONGEST_ANSWER:
        return None
    return Fraction(match[0].replace(",", ""))


def _plain(text: str) -> str:
    text = text.replace("−", "-").replace("–", "-").replace("\\,", ",")
    return _DECORATION.sub("", _FRAC.sub(r"\1/\2", text))


def _folded(text: str) -> str:
    return " ".join(_plain(text).casefold().split()).removesuffix(".")
