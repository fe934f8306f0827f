"""Checks a run's hashes, and works its figures out again from the raw records."""

from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from drgrpo.audit import recompute
from drgrpo.audit.manifest import Manifest, read_manifest, with_included
from drgrpo.audit.unlisted import check_unlisted, missing_record, some
from drgrpo.config.load import build_config, flatten
from drgrpo.errors import UserError
from drgrpo.records.files import sha256
from drgrpo.records.record import (
    RECORD,
    Record,
    held_hashes,
    is_sealed,
    read_record,
    read_versioned,
    stage_folders,
)
from drgrpo.records.scores import is_outdated, score_folders
from drgrpo.records.stored import SETTINGS, Stored, read_stored
from drgrpo.report.headline import HEADLINE


@dataclass
class Findings:
    """`notes` say what was checked and what could not be. Any fault fails the audit."""

    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # the notes on what no record lists


def audit(run_folder: Path) -> list[str]:
    """The faults of a run or an export. None means that it passes."""
    return examine(run_folder).faults


def examine(run_folder: Path) -> Findings:
    run_folder, findings = Path(run_folder), Findings()
    manifest = read_manifest(run_folder)
    folders = stage_folders(run_folder), score_folders(run_folder)
    if not (any(folders) or missing_record(run_folder / "train")):  # whose fault says more
        raise UserError(f"{run_folder} holds no finished stage: name a run's folder, results/RUN.")
    records, scores = (_read(each, run_folder, findings) for each in folders)
    for name, expected in manifest.files.items():
        findings.faults += _compare(run_folder, name, expected)
    for stage, record in records.items():
        findings.faults += _check_outputs(run_folder, record, manifest)
        findings.faults += _check_inputs(run_folder, record, records)
        findings.faults += recompute.check_stage(run_folder / stage, record, records)
        findings.notes.append(_describe(record, manifest))
    for place, record in scores.items():
        findings.faults += _check_outputs(run_folder, record, manifest)
        if not manifest.files:  # an export has its record alone
            findings.faults += recompute.check_stage(run_folder / place, record, records)
        findings.notes.append(_describe_score(record, records.get("train"), manifest))
    findings.faults += recompute.check_headline(run_folder, f"report/{HEADLINE}", records)
    every = with_included(records, run_folder, manifest.included)
    findings.faults += recompute.check_headline(run_folder, HEADLINE, every)
    faults, findings.unchecked = check_unlisted(run_folder, records | scores, manifest)
    findings.faults += faults
    findings.faults += [] if manifest.files else _check_stored(run_folder, records)
    for name in manifest.included:
        included = examine(run_folder / name)
        findings.faults += [f"{name}: {fault}" for fault in included.faults]
        findings.unchecked += [f"{name}: {note}" for note in included.unchecked]
        findings.notes.append(f"{name}: an included export, checked in the same way")
    findings.faults = list(dict.fromkeys(findings.faults))
    findings.notes += describe_export(manifest) + findings.unchecked
    return findings


def describe_export(manifest: Manifest) -> list[str]:
    notes = []
    for stage, names in groupby(sorted(manifest.left_out), lambda name: name.partition("/")[0]):
        listed = [name.partition("/")[2] for name in names]
        notes.append(f"Left out of the export, from {stage}: {some(listed, 4)}")
    if manifest.rewritten:
        notes.append(f"Rewritten, with questions hashed: {', '.join(manifest.rewritten)}")
        notes.append("Answers stay, and a completion may restate its question in other words")
    return notes


def _read(folders: list[Path], run_folder: Path, findings: Findings) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for folder in folders:
        name = folder.relative_to(run_folder).as_posix()
        try:
            stored, record = read_versioned(folder / RECORD), read_record(folder)
        except UserError as error:
            findings.faults.append(str(error))
            continue
        if not is_sealed(stored):
            findings.faults.append(f"{name}/{RECORD} was edited after its stage wrote it")
        if record.stage == name:
            records[record.stage] = record
        else:
            findings.faults.append(f"{name}/{RECORD} is the record of {record.stage}")
    return records


def _check_outputs(run_folder: Path, record: Record, manifest: Manifest) -> list[str]:
    faults = []
    if manifest.files and f"{record.stage}/{RECORD}" not in manifest.files:
        faults.append(f"{record.stage}/{RECORD} was added after the export was made")
    for name, expected in record.outputs.items():
        path = f"{record.stage}/{name}"
        original = manifest.rewritten.get(path) or manifest.left_out.get(path)
        put_back = path not in manifest.files and (run_folder / path).exists()
        if original is None or put_back:
            faults += _compare(run_folder, path, expected)
        if original not in (None, expected):
            faults.append(f"{path} was exported from another file than the one recorded")
    return faults


def _check_inputs(run_folder: Path, record: Record, records: dict[str, Record]) -> list[str]:
    faults, held = [], held_hashes(run_folder, records)
    for path, expected in record.inputs.items():
        if (stage := path.partition("/")[0]) not in records:
            faults.append(f"{record.stage} read {path}, but {stage} has no usable record")
        elif held.get(path) != expected:
            faults.append(f"{record.stage} read another {path} than this run holds: run it again")
    return faults


def _check_stored(run_folder: Path, records: dict[str, Record]) -> list[str]:
    """Nothing reads the last stages' records, and no record covers config.yaml."""
    try:
        stored = read_stored(run_folder) or Stored()
        stated = dict(flatten(build_config(stored.values).model_dump(mode="json")))
    except UserError as error:
        return [f"{SETTINGS} cannot be used: {error}"]
    faults = [
        f"{stage} had finished, but its {RECORD} has been deleted: run it again"
        for stage in stored.finished
        if not (run_folder / stage / RECORD).exists()
    ]
    return faults + [
        f"{SETTINGS} gives {name}={stated[name]}, but {stage} was made with {value}: "
        "undo that edit, or run the stage again"
        for stage, record in records.items()
        for name, value in record.settings.items()
        if name in stored.edits and name != "gpu" and stated[name] != value
    ]


def _compare(run_folder: Path, name: str, expected: str) -> list[str]:
    if not (path := run_folder / name).is_file():
        return [f"{name} is missing"]
    return [] if sha256(path) == expected else [f"{name} differs from its recorded hash"]


def _describe_score(record: Record, training: Record | None, manifest: Manifest) -> str:
    """A score of a model that has been replaced is still true of that model."""
    checked = "record checked" if manifest.files else "record and outputs checked, and regraded"
    if not record.inputs:
        model = f"{record.config['model']}, which is not the run's and was not checked"
    elif is_outdated(record, training):
        model = "a model that the run has since replaced"
    else:
        model = "the run's model"
    return f"{record.stage}: {checked}; it is of {model} ({record.code.label})"


def _describe(record: Record, manifest: Manifest) -> str:
    stage = record.stage
    if record.skipped:
        return f"{stage}: skipped. {record.skipped}"
    hashed = [name for name in record.outputs if f"{stage}/{name}" not in manifest.left_out]
    raw = sum(stage == "evaluate" or bool(figure.samples) for figure in record.figures)
    note = f"{stage}: record, outputs ({len(hashed)}) and inputs ({len(record.inputs)}) checked"
    if record.figures:
        note += f"; {raw} of {len(record.figures)} figures recomputed"
    if record.outside_inputs:
        note += f"; inputs from outside the run ({len(record.outside_inputs)}) not checked"
    return f"{note} ({record.code.label})"
