"""export.json: how an export differs from the run that it was made from."""

import json
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from drgrpo.errors import UserError
from drgrpo.records.files import write_atomically
from drgrpo.records.record import FORMAT, Record, is_sealed, read_run, read_versioned, seal_of

MANIFEST = "export.json"


class Manifest(BaseModel):
    """Hashes by path: of the export's files, and of the originals that it rewrote or left out."""

    format: int = FORMAT
    files: dict[str, str] = {}
    rewritten: dict[str, str] = {}
    left_out: dict[str, str] = {}
    included: list[str] = []  # exports inside this one, whose figures its headline.csv also lists

    def write(self, folder: Path) -> None:
        stored = self.model_dump()
        stored["seal"] = seal_of(stored)
        write_atomically(folder / MANIFEST, json.dumps(stored, indent=1) + "\n")


def with_included(
    records: Mapping[str, Record], folder: Path, names: list[str]
) -> dict[str, Record]:
    """An export's own records, then those of the exports that it includes."""
    found = dict(records)
    for name in names:
        if name not in {path.parent.name for path in folder.glob(f"*/{MANIFEST}")}:
            raise UserError(f"{folder} holds no export named {name}: keep that run there first.")
        found |= {f"{name}/{stage}": record for stage, record in read_run(folder / name).items()}
    return found


def read_manifest(folder: Path) -> Manifest:
    """Empty for a run that is no export."""
    path = folder / MANIFEST
    if not path.exists():
        return Manifest()
    stored = read_versioned(path)
    try:
        if is_sealed(stored):
            return Manifest.model_validate(stored)
    except ValidationError:
        pass
    raise UserError(f"{path} was edited: restore it, or remove the folder and export again.")
