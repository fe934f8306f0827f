"""Compares a completion's answer with a reference."""

import re
from fractions import Fraction
from functools import lru_cache

from drgrpo.answers.choices import as_letter, picked_letter
from drgrpo.answers.markers import Marker, final_answer, marked, marked_text
from drgrpo.answers.notation import folded, spelling
from drgrpo.answers.numbers import (
    as_quantity,
    every_number,
    last_number,
    opening_number,
    same_measure,
    same_number,
    same_unit,
    with_spaced_measure,
)


def is_correct(completion: str, reference: str) -> bool:
    """Lenient: the last marked answer or, with none, the last number."""
    return matches(completion, reference, None)


def is_strictly_correct(completion: str, reference: str, marker: Marker = "hashes") -> bool:
    """Strict: right, and given in the format that the prompt asked for."""
    return matches(completion, reference, marker) and is_correct(completion, reference)


def find_number(completion: str, marker: Marker | None = None) -> Fraction | None:
    """The number that a completion gives as its answer. With a marker, only in that format."""
    return stated(completion, marker)[0]


def stated(completion: str, marker: Marker | None) -> tuple[Fraction | None, str | None]:
    """A completion's number, and the marked text that settled it, if any did."""
    for kind, span in marked(completion, marker, numeric=True):
        opens, number = opening_number(span)
        # "#### Working" is a heading, but a box is an answer whatever it holds.
        if opens or kind in ("boxed", "tags"):
            return None if kind == "boxed" and span.endswith("!") else number, span
    return None if marker else last_number(completion), None


def matches(completion: str, reference: str, marker: Marker | None) -> bool:
    text, number, unit = read_reference(with_spaced_measure(reference))
    if number is None:
        return _matches_text(completion, text, marker)
    given, span = stated(completion, marker)
    if given is None or not same_number(given, number):
        return False
    if unit and (same := same_measure(span or completion, unit)) is not None:
        return same
    return not unit or span is None or same_unit(span, unit)


def _matches_text(completion: str, text: str, marker: Marker | None) -> bool:
    above, given = "", marked_text(completion, marker) or ""
    if not (given or marker):
        above, _, given = completion.strip().rpartition("\n")
    if spelling(given) == spelling(text) != "":
        return True
    ends_a_list = picked_letter(above.rstrip().rpartition("\n")[2])  # the options, said again
    return (
        (letter := as_letter(text)) is not None
        and picked_letter(given) == letter
        and not ends_a_list
    )


def is_formatted(completion: str, reference: str, marker: Marker) -> bool:
    find = marked_text if read_reference(reference)[1] is None else find_number
    return find(completion, marker) is not None


def mentions(completion: str, reference: str) -> bool:
    """Whether the reference stands anywhere in the text, as an answer or not."""
    text, number, _ = read_reference(reference)
    if number is None:
        return bool(re.search(rf"(?<!\w){re.escape(folded(text))}(?!\w)", folded(completion)))
    return any(same_number(given, number) for given in every_number(completion))


@lru_cache(maxsize=1024)  # a group's completions share their reference
def read_reference(reference: str) -> tuple[str, Fraction | None, str]:
    """A reference's final answer: as text, as a number if it is one, and that number's unit."""
    text = final_answer(reference)
    return text, *as_quantity(text)
