"""Decodes a text file as editors and spreadsheets save it."""

import gzip
import logging
import re
from pathlib import Path

import chardet

from drgrpo.data import limits
from drgrpo.errors import UserError

log = logging.getLogger(__name__)

WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")  # a byte order mark overrules dataset.encoding
READ = (*WITH_BOM, "utf-8", "utf-16-le", "utf-16-be", "cp1252")
# A guess at these is too weak to train on, but tells them from cp1252.
REFUSED = ("cp1250", "cp1251", "cp1253", "cp1254", "cp1257", "gb18030", "cp932", "cp949")


def read_text(path: Path, encoding: str | None) -> str:
    """The file's text, with no byte order mark and with every line ending as a line feed."""
    gzipped = path.suffix.lower() == ".gz"
    with gzip.open(path) if gzipped else path.open("rb") as file:
        raw = file.read(limits.MAX_BYTES + 1 if gzipped else -1)
    limits.check_size(path, size=len(raw))
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UserError(f"{path} is a workbook or an archive: save or unpack it as CSV or JSON")
    among = ("ascii", *READ, *REFUSED)
    found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=among, compat_names=False)
    guess = found["encoding"] or "utf-8"
    if guess == "cp1252" and re.search(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80", raw):
        guess = "utf-8"  # with a stray byte, which should not garble the rest
    codec = guess if guess in (WITH_BOM if encoding else READ) else encoding or "utf-8"
    try:
        text = raw.decode(codec)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: not valid {codec}; save the file as UTF-8, or set "
            f"dataset.encoding{f' (it looks like {guess})' if guess in REFUSED else ''}"
        ) from None
    if codec == "cp1252" and not encoding:
        seen = "".join(sorted(char for char in set(text) if not char.isascii()))
        log.warning("%s read as Windows-1252: if %r is wrong, set dataset.encoding", path, seen)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joined files have a mark at each seam, and old Windows tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a\x00")
    # A Markdown fence, if it was pasted from a chat. Line numbers stay true.
    fence = re.fullmatch(r"(?s)(\s*+)```[^\n]*+(.*?)(?:```\s*+)?", text)
    return fence[1] + fence[2] if fence else text
