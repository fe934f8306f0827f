"""results/RUN/wandb: W&B's files, the group's name, and what has been uploaded."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from drgrpo.records.files import digest, write_atomically
from drgrpo.records.record import Record


class Receipt(BaseModel):
    """What one online run holds."""

    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    artifacts: list[str] = []  # by their aliases
    shown: dict[str, str] = {}  # a digest for each name in the summary
    complete: list[str] = []  # the aliases of the records that it was last in step with


def alias(record: Record) -> str:
    return f"{record.stage}-{record.seal[:12]}"


class Workspace:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder.resolve() / "wandb"

    @property
    def group(self) -> str:
        """The run's name and a random tail, so two people's `gpu` runs stay apart."""
        path = self.folder / "group"
        if not path.exists():
            write_atomically(path, f"{self.folder.parent.name[:64]}-{secrets.token_hex(4)}")
        return path.read_text().strip()

    def receipt(self, training: str, destination: Mapping[str, Any]) -> Receipt:
        with suppress(FileNotFoundError):
            return Receipt.model_validate_json(self._path(training, destination).read_bytes())
        return Receipt()

    def keep(self, training: str, destination: Mapping[str, Any], receipt: Receipt) -> None:
        write_atomically(self._path(training, destination), receipt.model_dump_json())

    def has_own_run(self, record: Record) -> bool:
        """The first release uploaded each stage as a run of its own, and left this mark."""
        return (self.folder / "published" / alias(record)).exists()

    def _path(self, training: str, destination: Mapping[str, Any]) -> Path:
        return self.folder / "published" / f"{training}-{digest(destination)[:8]}.json"
