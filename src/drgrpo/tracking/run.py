"""The one W&B run of a training. Online it is resumed and updated; offline it is written anew."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from drgrpo.records.files import digest
from drgrpo.records.record import RECORD, Record
from drgrpo.tracking.client import SETTINGS
from drgrpo.tracking.contents import USED, Contents, Row
from drgrpo.tracking.privacy import Privacy
from drgrpo.tracking.workspace import group, run_id

ARTIFACT_TYPES = USED | {"train": "model"}
SLOWEST_BYTES_PER_SECOND = 1e6
LOST = re.compile(r'"level":"ERROR.*?(failed to upload: (?:status: )?\d+ (?:[A-Z]\w+ ?)*)')


class TrainingRun:
    def __init__(self, folder: Path, training: str, config: Row, place: Row, online: bool) -> None:
        self.folder = folder
        self.run = wandb.init(
            id=run_id(folder, training, place) + ("" if online else "-offline"),
            resume="allow" if online else None,
            mode="online" if online else "offline",
            name=config["run"],
            group=group(folder),
            config=config,
            dir=folder,
            settings=SETTINGS,
            **place,
        )
        self.run.define_metric("step")
        self.run.define_metric("*", step_metric="step")
        self.next_step = self.run.summary.get("_step", -1) + 1  # a resumed run has the earlier ones

    def log(self, row: Row, tables: Mapping[str, Sequence[Row]]) -> None:
        """Tables go with a row of metrics: alone, they would use up the next step."""
        if row["step"] >= self.next_step:
            self.run.log(row, step=row["step"], commit=not tables)
            self.next_step = row["step"] + 1
            if tables:  # after the row, which an outage cannot fail
                self.run.log({name: _table(rows) for name, rows in tables.items()}, commit=True)

    def complete(self, contents: Contents) -> list[str]:
        """Brings the run in step with its folder, and ends it. Returns the stages it lacked."""
        try:
            for row in contents.metrics:
                self.log(row, {})
            self._show(contents)
            # Small ones first: an outage shows before the long wait for the model begins.
            records = sorted(contents.records.values(), key=lambda record: record.stage == "train")
            sent = [
                record.stage
                for record in records
                if self._upload(record, contents.privacy.files(record))
            ]
        finally:
            self.run.finish()  # a refused artifact must not cost the curves
        # `finish` succeeds even when the curves or the tables were refused.
        if lost := LOST.search(Path(self.run.settings.log_internal).read_text()):
            raise OSError(lost[1].strip())
        for earlier in self.folder.glob(f"wandb/*run-*-{self.run.id}*"):
            if not earlier.samefile(self.run.settings.sync_dir):
                shutil.rmtree(earlier, ignore_errors=True)
        return [stage for stage in contents.records if stage in sent]

    def _show(self, contents: Contents) -> None:
        summary = contents.summary()
        media = {name: _table(rows) for name, rows in contents.tables().items()}
        media |= {name: _media(path, contents.privacy) for name, path in contents.files().items()}
        current = {"artifacts", "step", *summary, *media}.union(*contents.metrics)
        for name in set(self.run.summary.keys()) - current:
            if not name.startswith("_"):  # not W&B's own, so of a result that has been replaced
                del self.run.summary[name]
        self.run.config.update(contents.config, allow_val_change=True)
        self.run.summary.update(summary)
        if media:
            self.run.log(
                media | {"step": max((row["step"] for row in contents.metrics), default=0)}
            )

    def _upload(self, record: Record, names: list[str]) -> bool:
        """Online only: offline, lineage raises and the model would be copied for nothing."""
        alias = f"{record.stage}-{digest([record.seal, names])[:12]}"
        if self.run.offline or alias in (held := self.run.summary.get("artifacts", [])):
            return False
        artifact = wandb.Artifact(
            f"{self.run.group}-{record.stage}",
            type=ARTIFACT_TYPES.get(record.stage, "results"),
            metadata={"commit": record.code.label, "seal": record.seal},
        )
        for name in [RECORD, *names]:
            path = self.folder / record.stage / name
            artifact.add_file(str(path), name, policy="immutable", skip_cache=True)
        seconds = SETTINGS["finish_timeout"] + artifact.size / SLOWEST_BYTES_PER_SECOND
        link: Any = self.run.use_artifact if record.stage in USED else self.run.log_artifact
        link(artifact, aliases=["latest", alias]).wait(seconds)
        self.run.summary["artifacts"] = [*held, alias]
        return True


def _media(path: Path, privacy: Privacy) -> Any:
    if path.suffix == ".png":
        return wandb.Image(str(path))
    return wandb.Html(privacy.report(path.read_text("utf-8")), inject=False, data_is_not_path=True)


def _table(rows: Sequence[Mapping[str, Any]]) -> wandb.Table:
    columns: list[Any] = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[_cell(row.get(column)) for column in columns] for row in rows]
    return wandb.Table(columns=columns, data=cells, allow_mixed_types=True)


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
