"""How much data is accepted. Problems are held in memory, at several times their size on disk."""

import re

from drgrpo.config.data import MAX_PROBLEMS
from drgrpo.errors import UserError

MAX_BYTES = 512 * 2**20
MAX_CHARACTERS = 1_000_000  # of one text; a tokenizer takes hundreds of bytes for each


def check_size(name: object, size: int = 0, problems: int = 0) -> None:
    if size > MAX_BYTES:
        excess = f"holds more than the limit of {MAX_BYTES / 2**20:,.0f} MiB"
    elif problems > MAX_PROBLEMS:
        excess = f"holds more than the limit of {MAX_PROBLEMS:,} problems"
    else:
        return
    raise UserError(f"{name} {excess}: set `data` to a sample of it")


def check_text(text: str, where: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise UserError(
            f"{where} has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}; shorten "
            "it or remove the row"
        )
    if re.search("[\ud800-\udfff]", text):  # JSON can spell these, but no tokenizer takes them
        raise UserError(f"{where} holds half of a Unicode surrogate pair; remove it")
