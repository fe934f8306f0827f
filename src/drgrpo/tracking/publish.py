"""Uploads a finished run to W&B.

It logs the run afresh from its own files. Syncing W&B's offline file would lose the lineage, and
fail once the folder has moved, as it names its tables by absolute path.
"""

import os
from collections.abc import Collection
from pathlib import Path

from drgrpo.config.tracking import destination
from drgrpo.errors import UserError
from drgrpo.records.migrate import has_own_wandb_run
from drgrpo.tracking.client import explain, log_in
from drgrpo.tracking.contents import Contents


def upload(run_folder: Path, asked: Collection[str] | None = None) -> list[str]:
    """Returns the stages whose files W&B lacked. `asked` overrides their `wandb.upload`."""
    from drgrpo.tracking.run import TrainingRun  # W&B takes a second to import

    settings = Contents(run_folder).latest.config["wandb"]
    contents = Contents(run_folder, settings.get("upload") if asked is None else asked)
    place = destination(settings)
    if all(has_own_wandb_run(run_folder, r.stage, r.seal) for r in contents.records.values()):
        return []
    if (mode := os.environ.get("WANDB_MODE")) in ("offline", "dryrun", "disabled"):
        raise UserError(f"WANDB_MODE={mode} forbids uploads: unset it to publish.")
    try:
        if log_in():
            run = TrainingRun(run_folder, contents.training, contents.config, place, online=True)
            return run.complete(contents)
    except Exception as error:
        raise UserError(
            f"W&B did not take the run ({explain(error)}). Check the network, the key, the project "
            "and the entity, and publish again to carry on. If you deleted the run in W&B, remove "
            f"{run_folder}/wandb/published first."
        ) from error
    raise UserError("There is no key: set WANDB_API_KEY or run `wandb login`.")
