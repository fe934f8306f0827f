"""Version 2 of the grader, which regrades the rows that it stored. It differs in text and units."""

from drgrpo.answers import Marker, grading, marked_text, symbolic
from drgrpo.answers.grading import read_reference, stated
from drgrpo.answers.notation import folded
from drgrpo.answers.numbers import same_number, same_unit
from drgrpo.config.reward import Checker

is_formatted = grading.is_formatted


def matches(completion: str, reference: str, checker: Checker, marker: Marker | None) -> bool:
    text, number, unit = read_reference(reference)
    if number is None:
        last_line = "" if marker else completion.strip().rpartition("\n")[2]
        same = folded(marked_text(completion, marker) or last_line) == folded(text) != ""
    else:
        given, span = stated(completion, marker)
        same = given is not None and same_number(given, number)
        same = same and (not unit or span is None or same_unit(span, unit))
    return same or (
        checker == "math_verify" and symbolic.equivalent(completion, reference, marker, folded)
    )
