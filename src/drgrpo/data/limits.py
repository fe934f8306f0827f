"""How much data is accepted. Problems are held in memory, at several times their size on disk."""

from drgrpo.config.data import MAX_PROBLEMS
from drgrpo.errors import UserError

MAX_BYTES = 512 * 2**20


def check_size(name: object, size: int = 0, problems: int = 0) -> None:
    if size > MAX_BYTES:
        excess = f"holds more than the limit of {MAX_BYTES / 2**20:,.0f} MiB"
    elif problems > MAX_PROBLEMS:
        excess = f"holds more than the limit of {MAX_PROBLEMS:,} problems"
    else:
        return
    raise UserError(f"{name} {excess}: set `data` to a sample of it")
