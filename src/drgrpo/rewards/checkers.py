"""Grades a completion with the configured checker. Rewards and evaluation share this."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from drgrpo.answers import LONGEST_ANSWER, Marker, grading, symbolic
from drgrpo.answers.notation import plain
from drgrpo.config.reward import Checker, RewardConfig
from drgrpo.data import Problem
from drgrpo.errors import UserError

log = logging.getLogger(__name__)

# Stored with each grade. A change to any verdict needs a new version, and records/migrate must
# keep the old rules, or stored runs fail their audit.
GRADER = 3

COLLECTION = re.compile(r"""[\[({]\s*['"{\[].*[\])}]|\[[^,]*\]""", re.DOTALL)
MATHEMATICS = re.compile(
    r"\\[a-z]|[\^=√π≤≥]|[\w)] ?[+*×·<>] ?[\w(]|\)[(/]|\b(?:\d+|[a-z])\("
    r"|\b\d*[a-z] ?[-/] ?(?:\d*[a-z]|\d+)\b|\b\d+ ?[-/] ?\d*[a-z]\b"  # 2x-1, but not x-ray
)
OWN_FUNCTION = (
    "set dataset.answer_column to one short answer, grade with reward.functions and "
    "reward.correct=0, or set reward.checker=builtin to count them as wrong"
)


def is_right(completion: str, reference: str, checker: Checker, marker: Marker | None) -> bool:
    """Strict with a marker, lenient with none."""
    return matches(completion, reference, checker, None) and (
        marker is None or matches(completion, reference, checker, marker)
    )


def matches(completion: str, reference: str, checker: Checker, marker: Marker | None) -> bool:
    """With a marker, looks at the answer in that format alone."""
    return grading.matches(completion, reference, marker) or (
        checker == "math_verify" and symbolic.equivalent(completion, reference, marker)
    )


def require_checker(checker: Checker) -> None:
    """Lets a stage fail before its slow work rather than after it."""
    if checker == "math_verify":
        symbolic.math_verify()


def check_references(problems: Sequence[Problem], config: RewardConfig) -> None:
    """Stops at references that a right answer would not match, unless the user chose a checker."""
    if not config.grades:
        return
    references = Counter((p.answer, isinstance(p.original_answer, list | dict)) for p in problems)
    faulty: dict[str, list[str]] = defaultdict(list)
    for (reference, collection), count in references.items():
        if reference and (fault := _fault(reference, collection, config)):
            faulty[fault] += [reference] * count
    for fault, each in faulty.items():
        message = f"{len(each)} of {len(problems)} answers, such as {each[0]!r:.60}, {fault}"
        if config.checker == "auto":
            raise UserError(f"{message}.")
        log.warning("%s", message)


def _fault(reference: str, collection: bool, config: RewardConfig) -> str | None:
    text, number, _ = grading.read_reference(reference)
    if collection or (number is None and COLLECTION.fullmatch(text)):
        return f"are lists or mappings, which no checker looks into: {OWN_FUNCTION}"
    asked = config.marker or "hashes"
    marker = asked if config.grading == "strict" else None
    perfect = {
        "hashes": f"#### {text}",
        "boxed": f"\\boxed{{{text}}}",
        "tags": f"<answer>{text}</answer>",
    }
    if not is_right(perfect[asked], reference, config.checker, marker):
        return (
            f"can never be matched, as an answer is one line of up to {LONGEST_ANSWER} "
            f"characters: {OWN_FUNCTION}"
        )
    if config.checker == "auto" and number is None and MATHEMATICS.search(plain(text)):
        return (
            "are formulas: set reward.checker=math_verify to compare their values, or "
            "reward.checker=builtin to compare them as they are spelled"
        )
    return None
