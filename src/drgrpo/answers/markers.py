"""Finds what a text marks as its answer."""

import re
from collections.abc import Iterator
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
_IN_A_MARKER = ("####", "\\boxed", "answer")
_END_OF_ANSWER = re.compile(r"\n|</(?:answer|think|reasoning)>|<\|")
_NUMBERED_TITLE = re.compile(
    r"[*(]*(?:\d(?:\.\d)*[.):]|\d\d[.):](?!.*\.$)|\d(?:st|nd|rd|th))[* ]+[^\W\d]"
    r"|[*(]*\d(?: [-–]|\.\d)[* ]+[A-Z][a-z]+ "
)
_SECOND_ITEM = re.compile(r"\n[\s*(#]*2[.):] ")
_DIGIT = re.compile(r"\d")
_NUMERIC = re.compile(r"[^\w]{0,8}(?:[a-z] ?= ?|\\[a-z]+\W{0,4})?\d")
_TITLE = re.compile(r"(?i)problem|question|solution|answer|step|given|working|number|:$")

_LABEL = re.compile(
    r"(?<![A-Za-z])(?:Q|Question|Problem|Exercise|Human|User)(?: ?#?\d{1,3})?\*{0,2}[:\]\n]"
    r"|<\|(?:im_start|start_header_id|user)\|>"
)
_ASKS = re.compile(
    r"(?i)\b(?:how (?!about)|what(?! about)|which |who |when |calculate )[^?\n]{1,200}\?"
)
_QUANTITIES = re.compile(r"(?i)\d|how m(?:any|uch)")
_DOUBT = re.compile(
    r"(?i)\b(?:wait[,.!:…]|hmm|oops|actually,|(?:my|a) mistake|correction|did I\b|not right"
    r"|I (?:made an|forgot|missed|misread|was wrong)|let(?: me|'s) (?:re|double|check|verify))"
    r"|^\W{0,20}(?:no|but|however|wait|sorry|hold on|check|verif\w+)\b"
)


def final_answer(solution: str) -> str:
    """The answer at the end of a worked solution, or all of a text that marks none."""
    markers = (m for m in _MARKER.finditer(solution) if m.lastgroup != "phrase")
    return next(filter(None, map(_span, reversed(list(markers)))), solution).strip()


def marked_text(completion: str, marker: Marker | None = None) -> str | None:
    """The last marked answer of any kind, a number or not."""
    return next((span for _, span in marked(completion, marker)), None)


def marked(
    completion: str, marker: Marker | None = None, numeric: bool = False
) -> Iterator[tuple[str | None, str]]:
    """Each marker's kind and the text that it marks, last first.

    `numeric` says that the answer is a number, so that words after #### are only a heading.
    """
    folded = completion.casefold()
    if not any(word in folded for word in _IN_A_MARKER):  # far quicker than the pattern
        return
    markers = list(_MARKER.finditer(completion))
    if len(markers) > 1:
        markers = _before_a_new_question(markers, numeric)
    for match in reversed(markers):
        if marker in (None, match.lastgroup) and (span := _answer(match)):
            yield match.lastgroup, span


def _answer(match: re.Match[str]) -> str:
    """Nothing for a numbered step, as in "#### 1. Add them", when working follows it."""
    span, text, start = _span(match), match.string, match.end()
    if match.lastgroup in ("boxed", "tags") or not _NUMBERED_TITLE.match(span):
        return span
    below = text[start : start + 4 * LONGEST_ANSWER].lstrip().partition(span)[2]
    if match.lastgroup == "phrase":  # "The answer is 1. She..." is no list
        return "" if span.lstrip("*(")[0] == "1" and _SECOND_ITEM.search(below) else span
    return "" if _DIGIT.search(below) else span


def _span(match: re.Match[str]) -> str:
    span = match.string[match.end() : match.end() + LONGEST_ANSWER]
    if match.lastgroup == "boxed":
        return _up_to_closing_brace(span).strip()
    if match.lastgroup == "tags":
        return span.partition("</answer>")[0].strip()
    return _END_OF_ANSWER.split(span.lstrip(": \t\r\n"), maxsplit=1)[0].strip()


def _up_to_closing_brace(span: str) -> str:
    depth = 1
    for brace in re.finditer(r"[{}]", span):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return span[: brace.start()]
    return ""  # cut off inside the box


def _before_a_new_question(markers: list[re.Match[str]], numeric: bool) -> list[re.Match[str]]:
    """A model that fails to stop makes up another problem, whose answer does not count."""
    text = markers[0].string
    between = text[markers[0].end() : markers[-1].start()]
    if "?" not in between and not _LABEL.search(between):
        return markers
    thought, asked = text.find("</think>"), text.find("?")
    answers = [m for m in markers if m.start() > thought and _is_an_answer(m, numeric)]
    final = False
    for match, end in zip(answers, [*(m.start() for m in answers[1:]), len(text)], strict=False):
        # A model that works by asking itself questions marks the answers to those too.
        final = final or match.lastgroup in ("hashes", "tags") or not 0 <= asked < match.start()
        after = text[match.end() : end]
        if _DOUBT.search(after) or _DOUBT.search(after.partition("\n")[2]):
            continue
        question = _ASKS.search(after) if final else None
        story = question and after[: question.end()].lstrip().partition(_span(match) or "\n")[2]
        if _LABEL.search(after) or (question and _QUANTITIES.search(story or question[0])):
            return markers[: markers.index(match) + 1]
    return markers


def _is_an_answer(match: re.Match[str], numeric: bool) -> bool:
    span = _answer(match)
    if _NUMERIC.match(span):
        return True
    return not numeric and 0 < len(span.split()) < 5 and not _TITLE.search(span)
