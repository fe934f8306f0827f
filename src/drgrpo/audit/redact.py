"""Takes a data set's text out of a row of completions, without changing how the row is graded."""

import hashlib
import re
from collections.abc import Collection, Iterator
from itertools import permutations
from typing import Any

from drgrpo.answers.grading import mentions
from drgrpo.errors import UserError
from drgrpo.evaluate.rows import is_formatted, is_graded, regrade

UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
QUOTED_WORDS = 8  # this many of a prompt's words in a row make a quotation
WITHHELD = "[Withheld, as it quotes its question. These lines are graded as it was.]"
STRICT = {"hashes": "#### %s", "boxed": "\\boxed{%s}", "tags": "<answer>%s</answer>"}
MARKING = "answer is boxed"  # the words by which the grader finds an answer


def without_question(row: dict[str, Any]) -> dict[str, Any]:
    """The question becomes its hash, which someone who has the data can match.

    A chat goes, and so does a transcript, as tools' results are data too.
    """
    told = [turn for turn in row.get("transcript", ()) if turn["role"] != "assistant"]
    chat = [*(row.get("messages") or ()), *told]
    turns = [row["question"], *(turn["content"] for turn in chat)]

    def grades(text: str) -> object:
        said = row | {"completion": text}
        graded = "lenient" in row and is_graded(row)
        return graded and (regrade(said), is_formatted(said), mentions(text, row["answer"]))

    def masked(text: str) -> str:
        for spared in ((), _words(f"{MARKING} {row['answer']}")):
            short = _mask_quotations(text, turns, spared)
            if short == text or grades(short) == grades(text):
                return short
        # Masking would change the grade, so none of the text is kept.
        for stand_in in _stand_ins(row["answer"], row.get("marker") or "hashes"):
            if grades(stand_in) == grades(text):
                return stand_in
        raise UserError(
            f"The completion of test problem {row['index']} quotes its question and cannot be "
            "masked without changing its grade, so nothing was exported."
        )

    changes = {"question": hashed(row["question"]), "completion": masked(row["completion"])}
    samples = {"samples": list(map(masked, row["samples"]))} if "samples" in row else {}
    return (
        {key: row[key] for key in row if key not in ("messages", "transcript")} | changes | samples
    )


def hashed(question: str) -> str:
    return f"[question {hashlib.sha256(question.encode(errors='replace')).hexdigest()[:16]}]"


def _stand_ins(answer: str, marker: str) -> Iterator[str]:
    """The few ways to state an answer, right or wrong, that the grades tell apart."""
    ways = ("%s", "The answer is %s", STRICT[marker])
    statements = [way % given for way in ways for given in (answer, "0", "1")]
    for count in range(4):
        for lines in permutations(statements, count):
            yield "\n".join([WITHHELD, *lines])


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
    return re.sub("…( ?…)+", "…", marked)


def _quoting(said: list[str], asked: list[str]) -> Iterator[int]:
    length = max(1, min(QUOTED_WORDS, len(asked)))
    phrases = {tuple(asked[start : start + length]) for start in range(len(asked) - length + 1)}
    for start in range(len(said) - length + 1):
        if tuple(said[start : start + length]) in phrases:
            yield from range(start, start + length)


def _words(text: str) -> list[str]:
    return [word.lower() for word in WORD.findall(text)]
