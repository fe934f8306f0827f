"""Compares what a stage's record was made from with what the stage would be made from now.

The record alone decides, so the answer is the same with or without .snakemake/.
"""

import json
from pathlib import Path
from typing import Any

from drgrpo.config import Config
from drgrpo.config.load import flatten
from drgrpo.records import fingerprint
from drgrpo.records.files import hash_folder
from drgrpo.records.record import (
    RECORD,
    Record,
    finished_record,
    hash_inputs,
    is_sealed,
    read_record,
    read_versioned,
)
from drgrpo.stages.table import FILES, SHAPE_NOTHING, STAGES

CODE, RESULTS = "the code", "its results"


def changes(config: Config, stage: str, folder: Path | None = None) -> list[str]:
    """The names of what differs from the result in `folder`, by default the run's own."""
    folder = folder or config.folder(stage)
    record = finished_record(folder)
    released = _released_fingerprints(folder)
    if record is None or not (record.fingerprints or released):
        return [RESULTS]
    inside, outside = hash_inputs(input_records(config, stage), config.run_folder)
    # Settings that are newer than the record get their defaults.
    then = settings(Config.model_validate(record.config), stage) | (record.fingerprints or released)
    then |= record.inputs | record.outside_inputs
    now = settings(config, stage) | fingerprints(config, stage, not record.fingerprints)
    return [name for name, value in (now | inside | outside).items() if then.get(name) != value]


def confirms(config: Config, rerun: Record) -> bool:
    """Whether a rerun gave the files that the run holds, from the same inputs."""
    folder = config.folder(rerun.stage)
    if changes(config, rerun.stage):
        return False
    old, held = read_record(folder), hash_folder(folder)
    del held[RECORD]
    sealed = is_sealed(read_versioned(folder / RECORD))
    return sealed and rerun.skipped == old.skipped and rerun.outputs == old.outputs == held


def settings(config: Config, stage: str) -> dict[str, Any]:
    """The settings that shape the stage's results, by dotted name."""
    return {
        key: value
        for key, value in flatten(config.model_dump(mode="json"))
        if {key, key.partition(".")[0]} & set(STAGES[stage].shaped_by) and key not in SHAPE_NOTHING
    }


def fingerprints(config: Config, stage: str, as_released: bool = False) -> dict[str, str]:
    """Of the user's files and of our code. The first release's code counts as today's."""
    entry = STAGES[stage]
    files = {name: FILES[name](config) for name in entry.shaped_by if name in FILES}
    found = {name: fingerprint.of_files(it, as_released) for name, it in files.items() if it}
    if as_released:
        return found if stage != "report" else {}
    return found | {CODE: fingerprint.of_code(entry.function, *entry.also_runs)}


def input_records(config: Config, stage: str) -> list[Path]:
    records = (folder / RECORD for folder in STAGES[stage].reads(config))
    return [record for record in records if record.exists()]


def _released_fingerprints(folder: Path) -> dict[str, Any]:
    """The first release kept them in a stamp beside the record. An empty stamp was void."""
    for stamp in folder.glob(".done-*"):
        if text := stamp.read_text():
            return {name: json.loads(text)["settings"].get(name) for name in FILES}
    return {}
