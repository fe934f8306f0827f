"""Reads a number, and tells whether it stands alone or is part of something longer."""

import re
from collections.abc import Iterator
from fractions import Fraction

from drgrpo.answers.markers import LONGEST_ANSWER
from drgrpo.answers.notation import plain

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALES |= {"k": 3, "m": 6, "bn": 9}
_WHOLE = r"(?:\d{1,3}(?:(?:,\d\d){0,3}(?:,\d{3})+|(?: \d{3})+)(?!\d)|\d+)"
_DECIMAL = rf"(?:{_WHOLE}(?:\.\d+)?|(?<![\w.])\.\d+)"
_NUMBER = re.compile(
    r"(?=[-.\d])(?P<minus>(?<![\w)])-)?"  # the dash in 10-7 is no sign
    r"(?:(?P<whole>\d+)(?: and)? +(?=\d+/\d))?"
    rf"(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>-?{_DECIMAL})|:00(?![\d:]))?"  # 2:00 is 2
    r"(?:(?:[eE]| *(?:[x×*·]|\\times|\\cdot) *10\^)(?P<power>[-+]?\d{1,3}\b))?"
    r"(?P<scale>(?:(?: *(?i:hundred|thousand|[mb]illion|trillion)s?|[kKM]|bn)(?![\w-])){1,3})?",
    re.ASCII,
)
_IN_NO_NUMBER = "=fgpwy"  # so a search for the last number may start at one of these
_LEAD_IN = re.compile(r"[\s:*_(\[]*(?:between |either |[a-zA-Z] *= *)?")
# After a number, these make it a term, as in 10-3, 2:30, 2^10, 2x or 2 thirds.
_GOES_ON = re.compile(
    r" *(?:[\^²³√π±]|\.?\\(?:sqrt|pi|pm|overline|bar|dot|choose|over|log|ln|sin|cos|tan)(?![a-z])"
    r"|(?:squared|cubed|halves|thirds?|fourths|fifths|(?:ten|hundred|thousand)ths?|and a half)\b)"
    r"|[abcinxyz]\b|[.(_]\d"
    r"| *(?:[-x:<>~]|\\[lg]eq?|plus|minus|times|divided by|over|out of|point|to) *[-(]?\.?\d"
    r"|(?: ?[a-zA-Z]{1,20}+)? *(?:[+*×·÷]|/(?= *[(\d\\])|\\times|\\cdot|\\div) *[-(]?[\d.\\]"
)
# And these make it one of several, as in 3 or 4, 3, 4 or 2 hours 30 minutes.
_ANOTHER = re.compile(
    r"(?P<unit>(?: ?[a-zA-Z]{1,20}+){0,2}?)"
    r"(?:[\s,;(]+(?:(?P<either>or)|and|&)(?: maybe| perhaps| possibly)? +| ?[,;]\s*)(?:[a-z] *= *)?"
    r"(?=-?\.?\d)"
    r"|(?: ?(?:'|h|hrs?|hours?|mins?|minutes?|ft|feet|foot|lbs?|pounds?|years?|weeks?|dollars?)\s*"
    r"|\s+)(?=\d)"
)
_RESULT = re.compile(r"(?:=|≈|\\approx|\bis\b|\bequals\b) *(?=-?\.?\d)")
_LAST_TERM = re.compile(r"(?:\^-?|\\sqrt\(?|√|\d:|(?<![\d./])\d+,? or |(?:\\pi|π|\))/)$")
_AREA = re.compile(r"(?<![a-z])([ckm]?m|ft|in|yd|units?)\^[23]")
_NOTE = re.compile(r" +\([a-zA-Z][a-zA-Z ./]*\)$")
_WORD = re.compile(r"[a-z]+")
_NAMED_UNIT = re.compile(
    r"(?: ?(?!(?:or|and|pi|below|[abcinxyz])\b)(?:[a-z]+|[a-z]?[A-Z][a-z]?)\b[./]?){1,3}"
)
_MEASURES = {
    name: names.split()[0]
    for names in (
        *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre"),
        *("km kilometer kilometre", "inch inche", "ft foot feet", "yd yard", "mi mile"),
        *("mg milligram", "g gram", "kg kilogram", "oz ounce", "lb pound"),
        *("ml milliliter millilitre", "l liter litre", "cent", "dollar"),
        *("sec second", "min minute", "h hr hour", "day", "week", "month", "year"),
    )
    for name in names.split()
}
_GLUED = re.compile(r"(-?[\d.,]++)([a-z]{2,})")
_OPENING_WORD = re.compile(r" *([a-z]+)\b(?! ?/| per\b)")  # a rate is no plain measure


def as_number(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else, signs such as $ and % aside."""
    number, unit = as_quantity(text)
    return None if unit else number


def as_quantity(text: str) -> tuple[Fraction | None, str]:
    """The value of a text that is one number, and the unit that it names in words, if any."""
    if len(text) > 4 * LONGEST_ANSWER:
        return None, ""
    text = _AREA.sub(r"\1", plain(text)).strip().removeprefix("+").removesuffix(".")
    text = " ".join(_NOTE.sub("", text).split())  # 7 (apples)
    match = _NUMBER.match(text)
    if match is None:
        return None, ""
    unit = text[match.end() :].rstrip()
    if unit and not (unit[0] == " " and _NAMED_UNIT.fullmatch(unit) and not _GOES_ON.match(unit)):
        return None, ""
    return _value(match), unit.strip()


def opening_number(span: str) -> tuple[bool, Fraction | None]:
    """Whether a span opens with a number, and the one number that it states, if it states one."""
    if span.isascii() and span.isdigit():
        return True, Fraction(int(span))
    span = plain(span)
    match = _NUMBER.match(span, _LEAD_IN.match(span).end())  # type: ignore[union-attr]
    if match is None:
        return False, None
    number = None
    while match:  # through a calculation to its result
        if _GOES_ON.match(span, match.end()):
            result = _RESULT.search(span, match.end())
        else:
            number = _value(match) if _is_alone(match) else None
            result = _RESULT.match(span, match.end() + span.startswith(" =", match.end()))
        match = _NUMBER.match(span, result.end()) if result else None
    return True, number


def last_number(text: str) -> Fraction | None:
    """Of prose, where a list is no fault: in "3 pens and 4 pads" the answer may well be 4."""
    end = max(map(text.rfind, "0123456789½¼¾" if not text.isascii() else "0123456789"))
    if end < 0:
        return None
    start = max(0, end - 2 * LONGEST_ANSWER)
    start = max(start, text.rfind("\n", start, end))
    line = plain(text[start : end + 40])
    line = _AREA.sub(r"\1", line) if "^" in line else line
    last = max(map(line.rfind, "0123456789"))
    after = max(0, *(line.rfind(each, 0, last) for each in _IN_NO_NUMBER))
    *_, match = None, *_NUMBER.finditer(line, after)
    if match is None or _LAST_TERM.search(line, max(0, match.start() - 24), match.start()):
        return None
    return _value(match)


def every_number(text: str) -> Iterator[Fraction]:
    """Both terms of 24/2 too, as that may be a division."""
    for match in _NUMBER.finditer(plain(text)):
        terms = (_NUMBER.fullmatch(term) for term in match.group("top", "bottom") if term)
        values = (_value(each) for each in (match, *terms) if each)
        yield from (value for value in values if value is not None)


def same_number(a: Fraction, b: Fraction) -> bool:
    """Exact, unless one has so many digits that a float was printed: 1.0999999999999999 is 1.1."""
    if a == b:
        return True
    if a.denominator == 1 == b.denominator or abs(a - b) * 10**12 > min(abs(a), Fraction(10**6)):
        return False
    return any(Fraction(f"{float(number):.14g}") != number for number in (a, b))


def same_unit(span: str, unit: str) -> bool:
    """Whether a stated number has this unit or names none. Plurals are not told apart."""
    said, asked = (
        {word.removesuffix("s") for word in _WORD.findall(text.casefold())}
        for text in (re.split(r"\d", plain(span))[-1], unit)
    )
    return asked <= said or not said - {*_SCALES, "in", "all", "total"}


def with_spaced_measure(text: str) -> str:
    """`12cm` is `12 cm`. A single letter may be a variable."""
    glued = _GLUED.fullmatch(text)
    return f"{glued[1]} {glued[2]}" if glued and glued[2].removesuffix("s") in _MEASURES else text


def same_measure(text: str, unit: str) -> bool | None:
    """Whether the text's last number is in this unit. None unless both are known measures."""
    said = re.split(r"\d", _AREA.sub(r"\1", plain(text[-4 * LONGEST_ANSWER :])))
    words = (_OPENING_WORD.match(each.casefold()) for each in (said[-1], unit))
    ours, theirs = (word and _MEASURES.get(word[1].removesuffix("s")) for word in words)
    return ours == theirs if ours and theirs and len(said) > 1 else None


def _is_alone(match: re.Match[str]) -> bool:
    """Saying it again is no second answer: 0.5 or 1/2, 50% or 0.5, and 120 minutes, or 2 hours."""
    another = _ANOTHER.match(match.string, match.end())
    second = another and _NUMBER.match(match.string, another.end())
    if not another or not second:
        return True
    units = [
        _WORD.findall(text)[:1] for text in (another["unit"] or "", second.string[second.end() :])
    ]
    converted = all(units) and units[0] != units[1] and units[1] != ["or"]
    a, b = _value(match) or 0, _value(second) or 0
    return bool(another["either"]) and (converted or a in (b, 100 * b) or b == 100 * a)


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > LONGEST_ANSWER:
        return None
    if match[0].isdigit():
        return Fraction(int(match[0]))
    top, bottom = (
        Fraction(digits.replace(",", "").replace(" ", ""))
        for digits in (match["top"], match["bottom"] or "1")
    )
    if bottom == 0 or (match["whole"] and top >= bottom):
        return None
    scales = _WORD.findall((match["scale"] or "").lower())
    power = int(match["power"] or 0) + sum(_SCALES.get(s.removesuffix("s"), 0) for s in scales)
    size = (int(match["whole"] or 0) + top / bottom) * Fraction(10) ** power
    return -size if match["minus"] else size
