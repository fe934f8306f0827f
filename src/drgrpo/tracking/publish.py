"""Uploads a finished run to W&B.

It logs each stage afresh from the stage's own files. Syncing W&B's offline files would lose the
lineage, and fail once the folder has moved, as they name their tables by absolute path.
"""

from contextlib import suppress
from pathlib import Path

from drgrpo.errors import UserError
from drgrpo.records.record import Record, read_run
from drgrpo.tracking.client import Workspace, explain, log_in
from drgrpo.tracking.contents import StageRun


def upload(run_folder: Path) -> list[str]:
    """Returns the stages uploaded. Those that are there already are not sent again."""
    run_folder = Path(run_folder)
    workspace = Workspace(run_folder)
    pending = [
        record
        for stage, record in read_run(run_folder).items()
        if not workspace.receipt(stage, record.seal).exists()
    ]
    if not pending:
        return []
    with workspace.session():
        try:
            if not log_in():
                raise UserError(
                    "Publishing needs a W&B key: set WANDB_API_KEY or run `wandb login`, "
                    "and leave WANDB_MODE unset."
                )
            for record in pending:
                _upload(workspace, record, run_folder / record.stage)
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"W&B did not take the run ({explain(error)}). Check WANDB_API_KEY and the "
                "network, then publish again: it carries on from where it stopped."
            ) from None
    return [record.stage for record in pending]


def _upload(workspace: Workspace, record: Record, folder: Path) -> None:
    run = workspace.start(record.config, record.stage, "online")
    try:
        StageRun(run, folder).finish(record)
    finally:
        with suppress(Exception):
            run.finish(exit_code=1)  # does nothing to a run that has finished
