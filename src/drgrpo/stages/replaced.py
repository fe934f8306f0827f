"""Puts a stage's new result in place, and keeps the run as it was in results/RUN/replaced/N/.

What is kept is a whole run, which can be audited. Its files are hard links, so it takes room only
for what has since been replaced. For that reason no stage ever writes into a finished folder.
"""

import filecmp
import logging
import os
import shutil
from pathlib import Path

from drgrpo.config import Config
from drgrpo.records.files import locked
from drgrpo.records.migrate import holds_a_result
from drgrpo.records.record import RECORD, read_record
from drgrpo.records.stored import SETTINGS, STATE, read_stored

REPLACED, PINNED = "replaced", ".fits"
log = logging.getLogger(__name__)


def kept_runs(run_folder: Path) -> list[Path]:
    """The newest first."""
    folders = [path for path in (run_folder / REPLACED).glob("*") if path.name.isdigit()]
    return sorted(folders, key=lambda folder: -int(folder.name))


def install(draft: Path, folder: Path) -> None:
    if holds_a_result(folder) and folder.name != "report":  # which the other stages give again
        log.warning(
            "The result that this replaces is kept in %s. `drgrpo clean %s` removes it.",
            keep(folder) / folder.name,
            folder.parent.name,
        )
    old = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        folder.rename(old)
    draft.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def keep(folder: Path) -> Path:
    """Returns a kept run that holds this stage's result, and makes one if there is none."""
    run_folder = folder.parent
    with locked(run_folder / "logs" / f".{REPLACED}.lock"):
        kept, draft = _keeper(folder), run_folder / REPLACED / ".draft"
        if not kept.exists():
            shutil.rmtree(draft, ignore_errors=True)
            for stage in filter(holds_a_result, run_folder.glob("[!.]*")):
                link_tree(stage, draft / stage.name)
            for file in filter(Path.exists, (run_folder / SETTINGS, run_folder / STATE)):
                shutil.copy(file, draft)
            if (stored := read_stored(draft)) and stored.edits:  # which are for the new result
                stored.model_copy(update={"edits": {}}).write(draft)
            draft.rename(kept)
    return kept


def pin(folder: Path) -> Path:
    """The same files under a name of their own, which a later result does not take."""
    pinned = folder.parent / PINNED / read_record(folder).seal[:12]
    if not pinned.exists():
        shutil.rmtree(draft := pinned.with_name(".draft"), ignore_errors=True)
        link_tree(folder, draft)
        draft.rename(pinned)
    return pinned


def link_tree(source: Path, target: Path) -> None:
    shutil.copytree(source, target, copy_function=_link)


def starting_from_a_kept_model(config: Config) -> Config:
    """Points a `model` that is the run's own output to where it is, or will be, kept."""
    model, trained = Path(config.model).resolve(), config.folder("train")
    if not (model.is_relative_to(trained.resolve()) and model.exists()):
        return config
    inner = model.relative_to(trained.resolve())
    return config.model_copy(update={"model": str(_keeper(trained) / "train" / inner)})


def keep_start_model(config: Config) -> None:
    model, trained = Path(config.model), config.folder("train")
    if model.is_relative_to(_keeper(trained)) and holds_a_result(trained) and not model.exists():
        log.warning("The start model is this run's own, so it is kept in %s", keep(trained))


def _keeper(folder: Path) -> Path:
    kept = kept_runs(folder.parent)
    for run in kept:
        if filecmp.cmpfiles(folder, run / folder.name, [RECORD], shallow=False)[0]:
            return run
    return folder.parent / REPLACED / str(int(kept[0].name) + 1 if kept else 1)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links must not cost a finished run
        shutil.copy2(source, target)
