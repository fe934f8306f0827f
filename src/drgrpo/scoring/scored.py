"""A score's record on disk, and the table that is printed."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from drgrpo.config import Config
from drgrpo.evaluate.scores import summarise
from drgrpo.evaluate.wording import in_words
from drgrpo.records.files import digest
from drgrpo.records.inputs import Inputs
from drgrpo.records.outcome import Outcome
from drgrpo.records.provenance import Code
from drgrpo.records.record import write_record
from drgrpo.records.scores import SCORES
from drgrpo.report.labels import aligned

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Scored:
    """Print it for a table. `summary` has the keys of evaluate's record."""

    name: str
    summary: dict[str, Any]
    folder: Path  # holds record.json, before.jsonl and after.jsonl
    trained: bool  # or else one model answered, and stands for both

    def __str__(self) -> str:
        return table([self])


def save(
    run_folder: Path,
    config: Config,
    answers: Sequence[Rows],
    inputs: Inputs,
    code: Code,
    seconds: float,
) -> Scored:
    """The folder is named by its content, so a repeat adds nothing and no score replaces one."""
    summary, stem = summarise(*answers), re.sub(r"\W+", "-", Path(config.data).stem).strip("-")
    place = f"{SCORES}/{stem[:40]}-{digest([inputs.key, answers])[:8]}"
    if not (folder := run_folder / place).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent, prefix=".draft-") as scratch:
            (draft := Path(scratch, folder.name)).mkdir()
            for name, rows in zip(("before", "after"), answers, strict=True):
                (draft / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
            write_record(config, place, draft, inputs, code, Outcome(details=summary), seconds)
            draft.rename(folder)
    return Scored(config.data, summary, folder, bool(config.steps))


def table(results: Sequence[Scored]) -> str:
    columns = ("start", "trained", "paired gain") if results[0].trained else ("model", "interval")
    rows: list[Sequence[str]] = [("file", "problems", "score", *columns)]
    for each in results:
        first = each.name, f"{each.summary['problems']:,}"
        for name, values, note in in_words(each.summary, each.trained):
            rows.append((*first, name, *values, note.removeprefix("untrained").strip()))
            first = "", ""
    return "\n".join(aligned(rows))
