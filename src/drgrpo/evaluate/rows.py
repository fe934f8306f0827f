"""A kept completion: one row of before.jsonl or after.jsonl."""

from collections.abc import Mapping
from typing import Any

from drgrpo.errors import UserError
from drgrpo.rewards.checkers import is_right

FORMAT = 1
Row = Mapping[str, Any]


def regrade(row: Row) -> tuple[bool, bool]:
    """The strict and the lenient grade of a row's completion."""
    if row.get("format", FORMAT) > FORMAT:
        raise UserError("these completions were written by a newer drgrpo: upgrade to read them")
    checker, marker = row.get("checker", "builtin"), row.get("marker", "hashes")
    lenient = is_right(row["completion"], row["answer"], checker, None)
    return lenient and is_right(row["completion"], row["answer"], checker, marker), lenient
