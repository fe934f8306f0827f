"""Version 2 of the grader, which regrades the rows that it stored. It differs in text alone."""

from drgrpo.answers import Marker, marked_text
from drgrpo.answers.grading import read_reference
from drgrpo.answers.notation import folded
from drgrpo.config.reward import Checker
from drgrpo.rewards import checkers, symbolic

is_formatted = checkers.is_formatted


def matches(completion: str, reference: str, checker: Checker, marker: Marker | None) -> bool:
    text, number, _ = read_reference(reference)
    if number is not None:
        return checkers.matches(completion, reference, checker, marker)
    last_line = "" if marker else completion.strip().rpartition("\n")[2]
    return folded(marked_text(completion, marker) or last_line) == folded(text) != "" or (
        checker == "math_verify" and symbolic.equivalent(completion, reference, marker, folded)
    )
