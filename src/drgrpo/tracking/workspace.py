"""results/RUN/wandb: W&B's files, and the names by which it knows the run."""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drgrpo.records.files import digest, write_atomically


def group(run_folder: Path) -> str:
    """The run's name and a random tail, so two people's `gpu` runs stay apart."""
    name = f"{run_folder.resolve().name[:64]}-{secrets.token_hex(4)}"
    return _kept(run_folder / "wandb/group", name)


def run_id(run_folder: Path, training: str, destination: Mapping[str, Any]) -> str:
    """Random, because W&B never takes the id of a deleted run again."""
    path = run_folder / f"wandb/published/{training}-{digest(destination)[:8]}.json"
    return json.loads(_kept(path, json.dumps({"id": secrets.token_hex(6)})))["id"]


def _kept(path: Path, first: str) -> str:
    if not path.exists():
        write_atomically(path, first)
    return path.read_text().strip()
