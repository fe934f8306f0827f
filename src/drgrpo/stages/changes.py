"""A stage's Inputs as they are now, and how they differ from those of its result.

The run's own files decide, so the answer is the same with or without .snakemake/.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drgrpo.config import Config
from drgrpo.config.load import flatten
from drgrpo.config.task_files import FILES
from drgrpo.records import fingerprint
from drgrpo.records.files import write_atomically
from drgrpo.records.inputs import Inputs
from drgrpo.records.migrate import recorded_inputs
from drgrpo.records.provenance import PACKAGE, VERSION
from drgrpo.records.record import files_read, finished_record
from drgrpo.stages.table import SHAPE_NOTHING, STAGES

RESULTS = "its results"
NOTED_CODE = f".code-{VERSION}.json"


def inputs_of(config: Config, stage: str) -> Inputs:
    files = {name: FILES[name](config) for name in STAGES[stage].shaped_by if name in FILES}
    read: dict[str, str] = {}
    for folder in STAGES[stage].reads(config):
        read |= files_read(folder, config.run_folder, by_record=stage == "report")
    noted = config.run_folder / NOTED_CODE
    return Inputs(
        settings=shaping(stage, config.model_dump(mode="json")),
        fingerprints={name: fingerprint.of_files(found) for name, found in files.items() if found},
        read=read,
        code=_code(stage),
        code_at_upgrade=json.loads(noted.read_bytes()).get(stage) if noted.exists() else None,
    )


def changes(config: Config, stage: str) -> list[str]:
    """The names of what differs from the run's result."""
    now = inputs_of(config, stage)
    then = recorded_inputs(config.folder(stage), now, config)
    if then is None:
        return [RESULTS]
    passed_to_fit = {*then.fingerprints, *then.closed_over} - FILES.keys()  # no command has them
    return now.differences(then, free=passed_to_fit)


def shaping(stage: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that shape the stage's results, by dotted name."""
    return {
        key: value
        for key, value in flatten(settings)
        if {key, key.partition(".")[0]} & set(STAGES[stage].shaped_by) and key not in SHAPE_NOTHING
    }


def note_code(config: Config) -> None:
    """In another version's run, edits to our code count from the first stage that runs there."""
    records = filter(None, (finished_record(config.folder(stage)) for stage in STAGES))
    noted = config.run_folder / NOTED_CODE
    if not noted.exists() and any(record.made_from.version != VERSION for record in records):
        write_atomically(noted, json.dumps({stage: _code(stage) for stage in STAGES}))


def _code(stage: str) -> str:
    entry = STAGES[stage]
    templates: list[Path] = sorted(PACKAGE.glob(f"{stage}/templates/[!.#]*[!~]"))
    code = fingerprint.of_code(entry.function, *entry.also_runs)
    return fingerprint.of_value([code, *map(fingerprint.of_file, templates)])
