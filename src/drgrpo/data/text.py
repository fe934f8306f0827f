"""Decodes a text file as editors and spreadsheets save it."""

import gzip
import re
from pathlib import Path

from drgrpo.data import limits
from drgrpo.errors import UserError

UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
WINDOWS = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1257", "gb18030", "cp932", "cp949")


def read_text(path: Path, encoding: str | None) -> str:
    """The file's text, with no byte order mark and with every line ending as a line feed."""
    import chardet  # here, as vLLM's environment imports this module and lacks chardet

    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        raw = file.read(limits.MAX_BYTES + 1)
    limits.check_size(path, size=len(raw))
    codec = chardet.detect(
        raw,
        max_bytes=len(raw) + 1,
        include_encodings=UNICODE if encoding else UNICODE + WINDOWS,
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    if codec in WINDOWS:
        _require_one_reading(path, raw, codec)
    try:
        text = raw.decode(codec or encoding or "utf-8")
    except UnicodeError as error:
        raise UserError(
            f"{path} is not text ({error}): save it as CSV or JSON in UTF-8, or set "
            "dataset.encoding"
        ) from None
    # Joined files have a mark at each seam, and old Windows tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a\x00")
    return re.sub(r"\r\r\n|\r\n?", "\n", text)  # the first is Python's csv on Windows


def _require_one_reading(path: Path, raw: bytes, guess: str) -> None:
    """A few accents are too little to tell code pages apart, or from UTF-8 with a stray byte."""
    is_western = raw.decode(guess, "replace") == raw.decode("cp1252", "replace")
    if not (is_western and raw.decode(errors="ignore").isascii()):
        line = raw.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise UserError(
            f"{path}, line {line}: not UTF-8, and its encoding is in doubt. Save it as UTF-8, or "
            f"set dataset.encoding (it looks like {guess}; Western Windows saves cp1252)"
        )
