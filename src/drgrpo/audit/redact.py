"""Takes a data set's text out of a row of completions, without changing how the row is graded."""

import hashlib
import re
from collections.abc import Collection, Iterator
from typing import Any

from drgrpo.answers.grading import mentions
from drgrpo.evaluate.rows import is_formatted, is_graded, regrade

WORD = re.compile(r"\w+")
QUOTED_WORDS = 8  # this many of a prompt's words in a row make a quotation
MARKING = "answer is boxed"  # the words by which the grader finds an answer


def without_question(row: dict[str, Any]) -> dict[str, Any]:
    """The question becomes its hash, which someone who has the data can match. A chat goes."""
    turns = [row["question"], *(turn["content"] for turn in row.get("messages") or ())]

    def grades(text: str) -> object:
        said = row | {"completion": text}
        graded = "lenient" in row and is_graded(row)
        return graded and (regrade(said), is_formatted(said), mentions(text, row["answer"]))

    def masked(text: str) -> str:
        for spared in ((), _words(f"{MARKING} {row['answer']}")):
            short = _mask_quotations(text, turns, spared)
            if short == text or grades(short) == grades(text):
                return short
        return text

    changes = {"question": hashed(row["question"]), "completion": masked(row["completion"])}
    samples = {"samples": list(map(masked, row["samples"]))} if "samples" in row else {}
    return {key: row[key] for key in row if key != "messages"} | changes | samples


def hashed(question: str) -> str:
    return f"[question {hashlib.sha256(question.encode(errors='replace')).hexdigest()[:16]}]"


def _mask_quotations(text: str, turns: list[str], spared: Collection[str]) -> str:
    """Models often repeat the prompt. Its words become `…`; its numbers stay, for the grader."""
    words, said = list(WORD.finditer(text)), _words(text)
    quoted = {
        words[place].start()
        for turn in turns
        for place in _quoting(said, _words(turn))
        if said[place] not in spared and not any(map(str.isdigit, said[place]))
    }
    if not quoted:
        return text
    marked = WORD.sub(lambda word: "…" if word.start() in quoted else word.group(), text)
    return re.sub("…( …)+", "…", marked)


def _quoting(said: list[str], asked: list[str]) -> Iterator[int]:
    length = max(1, min(QUOTED_WORDS, len(asked)))
    phrases = {tuple(asked[start : start + length]) for start in range(len(asked) - length + 1)}
    for start in range(len(said) - length + 1):
        if tuple(said[start : start + length]) in phrases:
            yield from range(start, start + length)


def _words(text: str) -> list[str]:
    return [word.lower() for word in WORD.findall(text)]
