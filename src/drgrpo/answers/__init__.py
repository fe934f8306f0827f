"""Finds the answer in a text and compares it with a reference, as a number where it is one.

A completion is untrusted and may be huge. Every pattern in this package either scans it once or
looks at a bounded span, so the time is linear in its length.
"""

from drgrpo.answers.grading import find_number, is_correct, is_strictly_correct
from drgrpo.answers.markers import LONGEST_ANSWER, MARKERS, Marker, final_answer, marked_text
from drgrpo.answers.numbers import as_number

__all__ = [
    "LONGEST_ANSWER",
    "MARKERS",
    "Marker",
    "as_number",
    "final_answer",
    "find_number",
    "is_correct",
    "is_strictly_correct",
    "marked_text",
]
