"""One problem, and the file that holds a prepared split."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from drgrpo.errors import UserError

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Problem:
    """`extra` holds the source's other columns, for prompt templates and reward functions."""

    question: str
    answer: str
    extra: dict[str, Any] = field(default_factory=dict, compare=False)
    # A chat prompt, whole. `question` is then the text of its last user turn.
    messages: list[dict[str, Any]] | None = field(default=None, hash=False)
    # The answer as its source typed it, where that was not text.
    original_answer: Any = field(default=None, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "answer", str(self.answer))  # Problem("2 + 2?", 4) is natural


def save_split(path: Path, problems: Iterable[Problem]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for problem in problems:
            row = {
                "format": FORMAT,
                "question": problem.question,
                "answer": problem.answer,
                "extra": problem.extra,
            }
            file.write(json.dumps(row, default=str) + "\n")


def is_saved(row: dict[str, Any]) -> bool:
    return isinstance(row.get("format"), int) and isinstance(row.get("extra"), dict)


def from_saved(row: dict[str, Any], where: object) -> Problem:
    if row["format"] > FORMAT:
        raise UserError(f"{where} was written by a newer drgrpo: upgrade to read it")
    return Problem(row["question"], row["answer"], row["extra"])
