"""export.json: how an export differs from the run that it was made from."""

import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from drgrpo.errors import UserError
from drgrpo.report.files import write_atomically
from drgrpo.report.records import FORMAT, read_versioned, seal_of

MANIFEST = "export.json"


class Manifest(BaseModel):
    """Hashes by path: of the export's files, and of the originals that it rewrote or left out."""

    format: int = FORMAT
    files: dict[str, str] = {}
    rewritten: dict[str, str] = {}
    left_out: dict[str, str] = {}

    def write(self, folder: Path) -> None:
        stored = self.model_dump()
        stored["seal"] = seal_of(stored)
        write_atomically(folder / MANIFEST, json.dumps(stored, indent=1) + "\n")


def read_manifest(folder: Path) -> Manifest:
    """Empty for a run that is no export."""
    path = folder / MANIFEST
    if not path.exists():
        return Manifest()
    stored = read_versioned(path)
    try:
        if stored.get("seal") == seal_of(stored):
            return Manifest.model_validate(stored)
    except ValidationError:
        pass
    raise UserError(f"{path} was edited: restore it, or remove the folder and export again.")
