"""Takes a data set's text out of a row of completions, without changing how the row is graded."""

import hashlib
import re
from typing import Any

from drgrpo.evaluate.rows import regrade

WORD = re.compile(r"\w+")
QUOTED_WORDS = 8  # this many of the question's words in a row make a quotation


def without_question(row: dict[str, Any]) -> dict[str, Any]:
    """The question becomes its hash, which someone who has the data can match."""

    def masked(text: str) -> str:
        short = _mask_quotations(text, row["question"])
        if short != text and "lenient" in row:
            unchanged = regrade(row | {"completion": short}) == regrade(row | {"completion": text})
            return short if unchanged else text
        return short

    digest = hashlib.sha256(row["question"].encode(errors="replace")).hexdigest()
    changes = {"question": f"[question {digest[:16]}]", "completion": masked(row["completion"])}
    samples = {"samples": list(map(masked, row["samples"]))} if "samples" in row else {}
    return row | changes | samples


def _mask_quotations(text: str, question: str) -> str:
    """Models often repeat the question. Its words become `…`; its numbers stay, for the grader."""
    asked = [word.lower() for word in WORD.findall(question)]
    length = max(1, min(QUOTED_WORDS, len(asked)))
    phrases = {tuple(asked[start : start + length]) for start in range(len(asked) - length + 1)}
    words = list(WORD.finditer(text))
    said = [word.group().lower() for word in words]
    quoted = {
        word.start()
        for start in range(len(said) - length + 1)
        if tuple(said[start : start + length]) in phrases
        for word in words[start : start + length]
        if not any(map(str.isdigit, word.group()))
    }
    if not quoted:
        return text
    marked = WORD.sub(lambda word: "…" if word.start() in quoted else word.group(), text)
    return re.sub("…( …)+", "…", marked)
