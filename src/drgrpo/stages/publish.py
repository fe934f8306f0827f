"""Audits a run, and then uploads it."""

from collections.abc import Collection
from pathlib import Path

from drgrpo.audit.findings import audit
from drgrpo.audit.manifest import MANIFEST
from drgrpo.errors import UserError
from drgrpo.tracking.publish import upload


def publish(run_folder: Path, asked: Collection[str] | None = None) -> list[str]:
    """Returns the stages uploaded. `asked` stands for wandb.upload."""
    if (run_folder / MANIFEST).exists():
        raise UserError(
            f"{run_folder} is an export, with no model or data: publish the run itself."
        )
    if faults := audit(run_folder):
        raise UserError(f"{run_folder} fails its audit, so nothing was published: {faults[0]}")
    return upload(run_folder, asked)
