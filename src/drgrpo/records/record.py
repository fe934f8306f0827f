"""record.json: what a stage found, and everything needed to trace it."""

import json
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from drgrpo.config import Config
from drgrpo.config.schema import RESULTS
from drgrpo.config.section import without_home
from drgrpo.errors import UserError
from drgrpo.records import provenance
from drgrpo.records.files import digest, files_under, hash_folder, sha256, write_atomically
from drgrpo.records.inputs import CODE, Inputs
from drgrpo.records.outcome import Outcome

FORMAT = 2
RECORD = "record.json"
STAGE_ORDER = (
    "prepare_data",
    "build_kernels",
    "verify_kernels",
    "microbench",
    "time_baseline",
    "time_fused",
    "compare_peers",
    "train",
    "evaluate",
    "ablation",
    "sweep",
    "report",
)


class DamagedError(UserError):
    """Unlike a file of a newer format, one that is missing or unreadable may be made again."""


class Record(Outcome):
    """`inputs` are named from the run's folder, `outputs` from the stage's. Hashes are SHA-256."""

    format: int = FORMAT
    stage: str
    finished: str  # in UTC
    seconds: float
    command: list[str]
    code: provenance.Code
    versions: dict[str, str]
    hardware: provenance.Hardware
    config: dict[str, Any]
    settings: dict[str, Any]  # the part of the config that shapes the stage
    fingerprints: dict[str, str] = Field(default_factory=dict)  # of the code and the user's files
    closed_over: dict[str, str | None] = Field(default_factory=dict)
    inputs: dict[str, str]
    outside_inputs: dict[str, str]  # what it read outside this run
    outputs: dict[str, str]  # less hidden files
    seal: str = ""  # a hash of the other fields, and all that covers a figure with no samples

    @property
    def upstream(self) -> list[str]:
        """The stages whose files this one read."""
        return sorted({name.partition("/")[0] for name in self.inputs})

    @property
    def made_from(self) -> Inputs:
        return Inputs(
            settings=self.settings,
            fingerprints={k: v for k, v in self.fingerprints.items() if k != CODE},
            read=self.inputs | self.outside_inputs,
            closed_over=self.closed_over,
            code=self.fingerprints.get(CODE, ""),
            version=self.versions.get("drgrpo", ""),
        )


def write_record(
    config: Config,
    stage: str,
    folder: Path,
    inputs: Inputs,
    code: provenance.Code,
    outcome: Outcome,
    seconds: float,
) -> Record:
    """Call it last, as it hashes the files in `folder`, with `inputs` and `code` taken first."""
    outside = {k: v for k, v in inputs.read.items() if k.startswith(f"{RESULTS}/")}
    outputs = hash_folder(folder)
    outputs.pop(RECORD, None)
    if stage == "evaluate" and (trained := finished_record(config.folder("train"))):
        outcome = outcome.model_copy(update={"model_revision": trained.model_revision})
    record = Record(
        **outcome.model_dump(),
        code=code,
        settings=inputs.settings,
        fingerprints=inputs.fingerprints | {CODE: inputs.code},
        closed_over=inputs.closed_over,
        inputs={name: value for name, value in inputs.read.items() if name not in outside},
        outside_inputs=outside,
        stage=stage,
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        seconds=round(seconds, 3),
        command=[Path(sys.argv[0]).name, *map(_portable, sys.argv[1:])],
        versions=provenance.describe_versions(),
        hardware=provenance.describe_hardware(),
        config=config.model_dump(mode="json"),
        outputs=outputs,
    )
    stored = {"format": FORMAT, "stage": stage} | record.model_dump(mode="json")
    for name in ("figures", "details", "skipped", "command"):  # which may quote any path
        stored[name] = json.loads(without_home(json.dumps(stored[name], ensure_ascii=False)))
    stored["seal"] = seal_of(stored)
    write_atomically(folder / RECORD, json.dumps(stored, indent=1) + "\n")
    return Record.model_validate(stored)


def read_record(folder: Path) -> Record:
    path = Path(folder) / RECORD
    try:
        return Record.model_validate(read_versioned(path))
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise DamagedError(f"{path} is damaged at '{field}': run its stage again.") from None


def finished_record(folder: Path) -> Record | None:
    """The record of a stage that has finished and still has all its files."""
    try:
        record = read_record(folder)
    except DamagedError:
        return None
    return record if all((folder / name).exists() for name in record.outputs) else None


def current_records(run_folder: Path) -> dict[str, Record]:
    """As `read_run`, less the stages whose inputs have since been replaced."""
    records = read_run(run_folder)
    held = held_hashes(run_folder, records).items()
    return {s: each for s, each in records.items() if s == "train" or each.inputs.items() <= held}


def held_hashes(run_folder: Path, records: Mapping[str, Record]) -> dict[str, str]:
    """Of every file that these stages hold, named as in a record's `inputs`."""
    hashes = {f"{stage}/{RECORD}": sha256(run_folder / stage / RECORD) for stage in records}
    for stage, record in records.items():
        hashes |= {f"{stage}/{name}": value for name, value in record.outputs.items()}
    return hashes


def files_read(folder: Path, run_folder: Path, by_record: bool = False) -> dict[str, str]:
    """The hashes under which a stage of `run_folder` reads the finished stage in `folder`."""
    if (record := finished_record(folder)) is None:
        return {}
    place = folder.name if folder.parent == run_folder else folder.as_posix()
    # The check of the kernels gives a verdict, which is in its record.
    if by_record or record.stage not in ("prepare_data", "train"):
        return {f"{place}/{RECORD}": sha256(folder / RECORD)}
    return {f"{place}/{name}": value for name, value in record.outputs.items()}


def require_intact(folder: Path, start: str) -> None:
    """Refuses a stage's files whose names begin so, unless they are what its record says."""
    recorded = {k: v for k, v in read_record(folder).outputs.items() if k.startswith(start)}
    found = {path.relative_to(folder).as_posix(): path for path in files_under(folder)}
    for name in sorted({*recorded, *(name for name in found if name.startswith(start))}):
        if name not in found or sha256(found[name]) != recorded.get(name):
            raise UserError(
                f"{folder / name} is not what {folder.name} wrote: restore it, or run "
                f"{folder.name} again with --forcerun"
            )


def read_run(run_folder: Path) -> dict[str, Record]:
    """The records of a run's finished stages, each after the stages that it read."""
    return {folder.name: read_record(folder) for folder in stage_folders(run_folder)}


def stage_folders(run_folder: Path) -> list[Path]:
    found = sorted(path.parent for path in Path(run_folder).glob(f"[!.]*/{RECORD}"))
    place = {stage: index for index, stage in enumerate(STAGE_ORDER)}
    return sorted(found, key=lambda folder: place.get(folder.name, len(place)))


def read_versioned(path: Path) -> dict[str, Any]:
    """Reads a JSON object that states its `format`, and refuses a newer one."""
    try:
        stored = json.loads(path.read_bytes())
        newer = stored["format"] > FORMAT
    except FileNotFoundError:
        raise DamagedError(f"{path} does not exist: run its stage first.") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{path} is damaged: run its stage again.") from None
    if newer:
        raise UserError(
            f"{path} has format {stored['format']}, and this version reads up to {FORMAT}: "
            "upgrade drgrpo."
        )
    return stored


def seal_of(stored: Mapping[str, Any]) -> str:
    """The hash of a stored object's other fields, which shows an edit to any of them."""
    return digest({key: value for key, value in stored.items() if key != "seal"})


def is_sealed(stored: Mapping[str, Any]) -> bool:
    return stored.get("seal") == seal_of(stored)


def _portable(text: str) -> str:
    """Shortens an absolute path to one from the working folder, or else to its last two parts."""
    flag, equals, value = text.rpartition("=")
    path = Path(value)
    if not path.is_absolute():
        return text
    if path.is_relative_to(Path.cwd()):
        return f"{flag}{equals}{path.relative_to(Path.cwd())}"
    if path.is_relative_to(Path.home()):
        return without_home(text)
    return f"{flag}{equals}.../{'/'.join(path.parts[1:][-2:])}"
