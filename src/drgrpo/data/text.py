"""Decodes a text file as editors and spreadsheets save it."""

import codecs
import logging
import re
from pathlib import Path

from drgrpo.errors import UserError

log = logging.getLogger(__name__)

BYTE_ORDER_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Whole words of high bytes, or a UTF-8 sequence: not what Western text in Windows-1252 looks like.
NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xc5\xe2][\x80-\xbf]|[\x81\x8d\x8f\x90\x9d]")


def read_text(path: Path, encoding: str | None) -> str:
    """The file's text, with no byte order mark and with every line ending as a line feed."""
    raw = path.read_bytes()
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UserError(f"{path} is a workbook or an archive: save or unpack it as CSV or JSON")
    declared = _declared_encoding(raw) or encoding
    try:
        text = raw.decode(declared or "utf-8")
    except LookupError:
        raise UserError(f"dataset.encoding: there is no encoding called {encoding!r}") from None
    except UnicodeDecodeError as error:
        if declared or NOT_WESTERN.search(raw):
            line = raw.count(b"\n", 0, error.start) + 1
            raise UserError(
                f"{path}, line {line}: not valid {declared or 'UTF-8'}; save the file as UTF-8, "
                "or set dataset.encoding"
            ) from None
        log.warning("%s is not UTF-8: read as Windows-1252 (see dataset.encoding)", path)
        text = raw.decode("cp1252")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joined files have a mark at each seam, and old Windows tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a\x00")
    if fence := re.match(r"\s*```.*", text):  # pasted from a chat; line numbers stay true
        return "\n" * fence[0].count("\n") + text[fence.end() :].rstrip().removesuffix("```")
    return text


def _declared_encoding(raw: bytes) -> str | None:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if raw.startswith(mark):
            return encoding
    if 0 in raw[:2]:
        return "utf-16-be" if raw[0] == 0 else "utf-16-le"
    return None
