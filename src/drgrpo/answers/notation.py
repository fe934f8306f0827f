"""Writes LaTeX, Markdown and typographic signs as plain text, so that one spelling is left."""

import re
import unicodedata

_SIGNS = str.maketrans(
    dict.fromkeys("\xa0\u2007\u2009\u202f°", " ") | dict.fromkeys("−–", "-") | {"\u2044": "/"}
)
_VULGAR = re.compile(r"(\d?)([¼-¾⅐-⅞])")
_ARGUMENT = r" ?(\d|\{(?:[^{}]|\{[^{}]{0,40}\}){1,60}\})"
_FRAC = re.compile(rf"(\d?)\\[cdt]?frac{_ARGUMENT}{_ARGUMENT}")
_TERM = re.compile(r"-?(?:[\d.,{}]+|\\?[a-zA-Z]+)")
_GROUP = re.compile(r"(\^|_|\\sqrt)\{([^{}]{0,40}\w ?[-+/][^{}]{1,40})\}")
_SPACE = re.compile(r"\\[,;: ]|\\q?quad|\^?\{?\\(?:circ|degree)\b\}?")
_DECORATION = re.compile(
    r"\\(?:(?:text|math)[a-z]{0,6}|mbox|displaystyle|(?:left|right)\b|! *|[$%()\[\]])"
    r"|<\|\w{1,40}\|>|\*\*|[$€£¥₹₩¢%`{}]"
)
_SPACE_AT_A_SIGN = re.compile(r" (?=\W)|(?<=\W) ")
_WRAPPED = re.compile(r"(?<!\\)(\$\$?|`{1,3}|\*\*)(?![$`*])(.{1,256}?)(?<!\\)\1")
# Bold that opened before the answer's marker ends after the answer.
_BOLD_AT_AN_END = re.compile(r"^\*\*(?=.*?\w)|(?<=[\w).])\*\*(?=\.?$)")
_BRACE = re.compile(r"\\[{}]|(?P<opens_argument>(?:\\[a-zA-Z]{1,20}(?:\[\w\])? ?|[\^_])\{)|[{}]")
_GROUPS_ONLY = re.compile(r"\{(?:,\}|\\[a-z])")
_LONE_SIGN = re.compile(r"(?<!\d)(?<!\d )(?:%|[$€£¥₹₩¢](?! ?\.?\d))|[`*]")
_PRIVATE_USE = 0xF0000  # where a sign is out of the reach of `plain`


def plain(text: str) -> str:
    """Drops what can stand around or inside a number, and writes a fraction with a slash."""
    if not text.isascii():
        text = _VULGAR.sub(_unpacked, text).translate(_SIGNS)
    if "\\" in text:
        text = _SPACE.sub(" ", _FRAC.sub(_slashed, text))
    if "{" in text:
        text = _GROUP.sub(r"\1(\2)", text)
    return _DECORATION.sub("", text)


def folded(text: str) -> str:
    """The same for texts that differ only in notation, case, spacing or a final full stop."""
    return _SPACE_AT_A_SIGN.sub("", " ".join(plain(text).casefold().split())).removesuffix(".")


def spelling(text: str) -> str:
    """`folded`, but a sign stays unless it is markup: a wrapper, an argument's brace or a unit."""
    text = _WRAPPED.sub(r"\2", _WRAPPED.sub(r"\2", text.strip()))
    text = _BOLD_AT_AN_END.sub("", text).replace("\\$", "$").replace("\\%", "%")
    markup: list[bool] = []  # for each brace that is open
    argument_ended = -1

    def brace(match: re.Match[str]) -> str:
        nonlocal argument_ended
        if match[0] == "}" and markup and markup.pop():
            argument_ended = match.end()
            return match[0]
        if match["opens_argument"] or match[0] == "{":
            follows = match["opens_argument"] or match.start() == argument_ended
            markup.append(bool(follows or _GROUPS_ONLY.match(text, match.start())))
            if markup[-1]:
                return match[0]
        return _kept(match)

    return folded(_LONE_SIGN.sub(_kept, _BRACE.sub(brace, text)))


def _kept(sign: re.Match[str]) -> str:
    return chr(_PRIVATE_USE + ord(sign[0][-1]))


def _unpacked(vulgar: re.Match[str]) -> str:
    return f"{vulgar[1]} {unicodedata.normalize('NFKD', vulgar[2])}".lstrip()


def _slashed(frac: re.Match[str]) -> str:
    terms = (term.removeprefix("{").removesuffix("}").strip() for term in frac.groups()[1:])
    top, bottom = (term if _TERM.fullmatch(term) else f"({term})" for term in terms)
    return f"{frac[1]} {top}/{bottom}".lstrip()
