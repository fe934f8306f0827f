"""Reads which of several lettered options an answer picks."""

import re

from drgrpo.answers.notation import plain

_LETTER = re.compile(r"[(\[]?([a-z])[)\]]?\.?", re.IGNORECASE)
# A bare letter before words may be an article or a variable, so it needs a bracket, stop or reason.
_LABEL = re.compile(
    r"(?:(?:option|choice) (?=.\b))?"
    r"(?:[(\[]?(?P<bracketed>[a-z])[)\]][.:,]?|(?P<stopped>[a-z])(?:[.:]|$)"
    r"|(?P<explained>(?-i:[A-J])),?(?= (?:because\b|since\b|\()))(?= |$)(?! [-+*/^=] )",
    re.IGNORECASE,
)
_ANOTHER = re.compile(r"^ (?:and|&) [A-J]\b|\bor [A-J]\b|(?<!\w)[A-Ja-j][)\]]|(?<!\S)[A-J][.:] ")


def as_letter(reference: str) -> str | None:
    """`B` and `(B)` give `b`."""
    match = _LETTER.fullmatch(plain(reference).strip())
    return match and match[1].lower()


def picked_letter(answer: str) -> str | None:
    """The option that an answer opens with, as in `(B)` or `B) 12 cm`, unless it names another."""
    answer = " ".join(plain(answer).split())
    label = _LABEL.match(answer)
    if label is None or _ANOTHER.search(answer[label.end() :]):
        return None
    return (label["bracketed"] or label["stopped"] or label["explained"]).lower()
