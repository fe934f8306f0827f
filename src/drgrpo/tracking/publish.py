"""Uploads a finished run to W&B.

It logs the run afresh from its own files. Syncing W&B's offline file would lose the lineage, and
fail once the folder has moved, as it names its tables by absolute path.
"""

import os
from pathlib import Path

from drgrpo.config.tracking import destination
from drgrpo.errors import UserError
from drgrpo.tracking.contents import Contents
from drgrpo.tracking.process import Request, SenderProcess
from drgrpo.tracking.workspace import Workspace, alias


def upload(run_folder: Path) -> list[str]:
    """Returns the stages that W&B lacked. What is there already is not sent again."""
    contents, workspace = Contents(Path(run_folder)), Workspace(Path(run_folder))
    place = destination(contents.latest.config["wandb"])
    complete = workspace.receipt(contents.training, place).complete
    pending = [stage for stage, record in contents.records.items() if alias(record) not in complete]
    if not pending or all(map(workspace.has_own_run, contents.records.values())):
        return []
    if (mode := os.environ.get("WANDB_MODE")) in ("offline", "dryrun", "disabled"):
        raise UserError(f"WANDB_MODE={mode} forbids uploads: unset it to publish.")
    sender = SenderProcess(Request(str(workspace.folder.parent), contents.config, place, "online"))
    sender.send(["finish"])
    if fault := sender.end():
        raise UserError(
            f"W&B did not take the run: {fault}. Publish again to carry on from where it stopped."
        )
    return pending
