"""Finds a run's folder."""

from pathlib import Path

from drgrpo.config.schema import RESULTS
from drgrpo.errors import UserError


def find_run(name_or_folder: str) -> Path:
    for folder in (RESULTS / name_or_folder, Path(name_or_folder)):
        if folder.is_dir():
            return folder
    known = ", ".join(sorted(path.name for path in RESULTS.glob("*") if path.is_dir())) or "none"
    raise UserError(f"{name_or_folder} is neither a folder nor a run in {RESULTS}/ ({known})")
