"""The mark of a finished stage: a file `.done-KEY` in its folder.

The key is in the name, so Snakemake sees an outdated stage as a missing output, with or without
its own metadata in .snakemake/.
"""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

PREFIX = ".done-"


class Stamp(BaseModel):
    format: Literal[1] = 1
    key: str
    settings: dict[str, Any]
    files: list[str]
    # A seal differs after every run, so what follows a forced stage is out of date too.
    seal: str
    upstream_seals: list[str]


def stamp_path(folder: Path, key: str) -> Path:
    return folder / f"{PREFIX}{key}"


def write_stamp(folder: Path, stamp: Stamp) -> None:
    stamp_path(folder, stamp.key).write_text(stamp.model_dump_json())


def read_stamp(folder: Path) -> Stamp | None:
    return next(filter(None, map(_read, folder.glob(f"{PREFIX}*"))), None)


def remove_stamps(folder: Path, *, only_void: bool = False) -> None:
    for path in folder.glob(f"{PREFIX}*"):
        if not (only_void and _read(path)):
            path.unlink()


def _read(path: Path) -> Stamp | None:
    """A stamp is void if the stage did not write it whole, or one of the stage's files is gone."""
    try:
        stamp = Stamp.model_validate_json(path.read_bytes())
    except ValidationError:
        return None
    return stamp if all((path.parent / name).exists() for name in stamp.files) else None
