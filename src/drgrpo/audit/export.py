"""Copies what is small and free to share from a finished run, so that it can be committed.

Long completions become .jsonl.xz, and report.html and headline.csv are made again at the top.
Weights, kernel libraries, data splits, large traces and the rows of further scores are left out,
and their hashes stay in the records. export.json lists what was rewritten or left out.
"""

import json
import lzma
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from drgrpo.audit.findings import audit, describe_export
from drgrpo.audit.manifest import MANIFEST, Manifest, read_manifest, with_included
from drgrpo.audit.redact import without_question
from drgrpo.errors import UserError
from drgrpo.records.files import hash_folder, read_rows, sha256, write_atomically
from drgrpo.records.record import RECORD, STAGE_ORDER, Record, read_run
from drgrpo.records.scores import SCORES, read_scores
from drgrpo.report.headline import HEADLINE, headline_csv
from drgrpo.report.page import render
from drgrpo.report.results import Results

MOST_BYTES = 1_000_000
COMPRESS_OVER_BYTES = 250_000
KEPT_SUFFIXES = (".json", ".jsonl", ".csv", ".png")
LEFT_OUT_FOLDERS = ("prepare_data/", "train/model/", "train/adapter/", f"{SCORES}/")
QUOTE_QUESTIONS = ("train/samples.jsonl", "evaluate/before.jsonl", "evaluate/after.jsonl")
PAGE_COMPLETIONS = (100, 20, 0)  # the page holds the most of these that it has room for


def export(run_folder: Path, destination: Path, included: Sequence[str] = ()) -> list[str]:
    """Replaces an earlier export, once the new one has passed its audit. Returns lines to print.

    `included` names exports inside the destination, whose figures follow the run's own.
    """
    run_folder, destination = Path(run_folder), Path(destination)
    if (run_folder / MANIFEST).exists():
        raise UserError(f"{run_folder} is an export already: name a run's folder, results/RUN.")
    records, scores = read_run(run_folder), read_scores(run_folder)
    if not (records or scores):
        raise UserError(f"{run_folder} holds no finished stage, so nothing was exported.")
    every = with_included(records, destination, list(included))
    for name in included:
        if faults := audit(destination / name):
            raise UserError(f"{name} fails its audit, so nothing was exported: {faults[0]}")
    destination.mkdir(parents=True, exist_ok=True)
    # On the same disk, so that a full one stops the draft and leaves an earlier export whole.
    with TemporaryDirectory(dir=destination, prefix=".draft-") as scratch:
        draft, manifest = Path(scratch), Manifest()
        for stage, record in (records | scores).items():
            _write(draft / stage / RECORD, (run_folder / stage / RECORD).read_bytes())
            for name, recorded in record.outputs.items():
                _take(run_folder, f"{stage}/{name}", recorded, draft, manifest)
        manifest.files = hash_folder(draft)
        manifest.write(draft)
        if faults := audit(draft):
            raise UserError(f"{run_folder} fails its audit, so nothing was exported: {faults[0]}")
        if records:
            _write_page(draft, records)
        manifest.included = list(included)
        write_atomically(draft / HEADLINE, headline_csv(every))
        manifest.files = hash_folder(draft)
        del manifest.files[MANIFEST]
        manifest.write(draft)
        warnings = _machine_paths(draft, manifest)
        if records and "report.html" not in manifest.files:
            warnings.append("No report.html was made for the export: it would be over 1 MB")
        _install(draft, manifest, destination)
    warnings += [
        f"Not exported: {stage}, which has no record"
        for stage in STAGE_ORDER
        if stage not in records and any(run_folder.glob(f"{stage}/[!.]*"))
    ]
    done = f"Exported {len(manifest.files)} files of {len(records)} stages to {destination}"
    return [done, *describe_export(manifest), *warnings]


def _take(run_folder: Path, name: str, recorded: str, draft: Path, manifest: Manifest) -> None:
    """A file that is left out need not be there: a run can be exported without its model."""
    source = run_folder / name
    wanted = source.suffix in KEPT_SUFFIXES and not name.startswith(LEFT_OUT_FOLDERS)
    if (wanted or source.exists()) and not (source.is_file() and sha256(source) == recorded):
        raise UserError(f"{source} is not the file that its stage wrote, so nothing was exported.")
    if wanted and source.suffix == ".jsonl":
        rows = read_rows(source)
        if name in QUOTE_QUESTIONS:
            rows = [without_question(row) for row in rows]
        manifest.rewritten[name] = recorded
        _write_rows(draft / name, [json.dumps(row).encode() + b"\n" for row in rows])
    elif wanted and source.stat().st_size <= MOST_BYTES:
        _write(draft / name, source.read_bytes())
    else:
        manifest.left_out[name] = recorded


def _write_rows(path: Path, lines: list[bytes]) -> None:
    if sum(map(len, lines)) <= COMPRESS_OVER_BYTES:
        _write(path, b"".join(lines))
        return
    parts = _compress(lines)
    for index, part in enumerate(parts, 1):
        number = f".{index:03}" if len(parts) > 1 else ""
        _write(path.with_name(f"{path.name}{number}.xz"), part)


def _compress(lines: list[bytes]) -> list[bytes]:
    whole, half = lzma.compress(b"".join(lines)), len(lines) // 2
    if len(whole) <= MOST_BYTES or not half:
        return [whole]
    return _compress(lines[:half]) + _compress(lines[half:])


def _write_page(draft: Path, records: dict[str, Record]) -> None:
    """The run's own page quotes the questions, so the export gets one from its own files."""
    for completions in PAGE_COMPLETIONS:
        page = render(Results(draft, records), completions).encode()
        if len(page) <= MOST_BYTES:
            _write(draft / "report.html", page)
            return


def _machine_paths(draft: Path, manifest: Manifest) -> list[str]:
    """A path outside the home folder is recorded as it was given."""
    folders = {str(Path.cwd()), str(Path.home()), sys.prefix} - {"/"}
    pattern = re.compile("|".join(f'{re.escape(folder)}/[^"\\\\ ]*' for folder in folders))
    return [
        f"Before you commit: {name} names a folder of this machine, {found.group()}"
        for name in manifest.files
        if name.endswith(".json") and (found := pattern.search((draft / name).read_text("utf-8")))
    ]


def _install(draft: Path, manifest: Manifest, destination: Path) -> None:
    """Touches only an earlier export's files, so whatever else the folder holds is safe."""
    earlier = read_manifest(destination).files
    stages = [path.relative_to(destination).as_posix() for path in destination.glob(f"*/{RECORD}")]
    for name in (*manifest.files, *stages):
        if name not in earlier and (destination / name).exists():
            raise UserError(
                f"{destination / name} is not from an export: move it, or export to another folder."
            )
    Manifest(files=earlier | manifest.files).write(destination)  # ours, even if we are killed now
    for name in manifest.files:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(destination / name)
    for name in earlier.keys() - manifest.files.keys():
        stale = destination / name
        if stale.resolve().is_relative_to(destination.resolve()):
            stale.unlink(missing_ok=True)
            with suppress(OSError):
                stale.parent.rmdir()
    (draft / MANIFEST).replace(destination / MANIFEST)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
