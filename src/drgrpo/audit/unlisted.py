"""Accounts for all that no record lists: it fails the audit, or is named as unchecked."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from drgrpo.audit.manifest import MANIFEST, Manifest
from drgrpo.records.record import RECORD, STAGE_ORDER, Record
from drgrpo.records.scores import SCORES
from drgrpo.report.headline import HEADLINE

NO_RESULTS = ("config.yaml", "logs", "wandb", "checkpoints")


def check_unlisted(
    run_folder: Path, records: Mapping[str, Record], manifest: Manifest
) -> tuple[list[str], list[str]]:
    """The faults, and the notes."""
    listed = {MANIFEST, *manifest.files}
    for stage, record in records.items():
        listed |= {f"{stage}/{name}" for name in (RECORD, *record.outputs)}
    folders = {str(folder) for name in listed for folder in PurePosixPath(name).parents}
    folders.add(SCORES)
    faults, notes, aside = [], [], []
    for name in _unlisted(run_folder, listed, folders):
        path = run_folder / name
        if name in NO_RESULTS or path.name.startswith(".") or path.suffix == ".log":
            aside.append(name)
        elif name in manifest.included or (name in STAGE_ORDER and os.path.lexists(path / RECORD)):
            continue  # audited as an export, or at fault for its record already
        elif name == "replaced":
            notes.append("replaced/ was not checked: audit an earlier version by its own folder")
        elif name.startswith(f"{SCORES}/") and (path / "after.jsonl").exists():
            faults.append(f"{name} has results but no usable {RECORD}: score again, or remove it")
        elif name in STAGE_ORDER and (fault := missing_record(path)):
            faults.append(fault)
        elif name in STAGE_ORDER:
            notes.append(f"{name}: has no record, as it has not finished, and was not checked")
        elif fault := _would_be_read(name, listed, manifest):
            faults.append(fault)
        else:
            notes.append(f"{name} is in no record, and was not checked")
    if aside:
        notes.append(f"Logs, hidden and working files were not checked: {some(aside, 12)}")
    return faults, notes


def missing_record(folder: Path) -> str | None:
    """The fault of a stage's folder that holds results and no record."""
    if folder.name == "train":
        # Training writes its model last. Until then it is only unfinished, and can resume.
        if not (folder / "model").exists():
            return None
        causes = "it was deleted, or never written"
    elif any(folder.glob("[!.]*")):
        causes = "it was deleted, or the stage did not finish"
    else:
        return None
    return f"{folder.name} has results but no {RECORD} ({causes}): run it again"


def some(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _unlisted(run_folder: Path, listed: set[str], folders: set[str], at: str = "") -> Iterator[str]:
    """Enters only folders that hold a listed file, linked or not, and names any other whole."""
    for path in sorted((run_folder / at).iterdir()):
        name = at + path.name
        if name in folders and path.is_dir():
            yield from _unlisted(run_folder, listed, folders, f"{name}/")
        elif name not in listed:
            yield name


def _would_be_read(name: str, listed: set[str], manifest: Manifest) -> str | None:
    """The fault of an added file that changes what a result says."""
    if str(PurePosixPath(name).with_name("config.json")) in listed:
        return f"{name} is in no record, and may change how the model loads: move it out"
    if name == HEADLINE and not manifest.files:
        return f"{name} belongs to an export, but {MANIFEST} is missing: restore it"
    if name.endswith(".xz") and name.startswith(tuple(manifest.rewritten)):
        return f"{name} is not from the export, and would be read as a part of it: move it out"
    return None
