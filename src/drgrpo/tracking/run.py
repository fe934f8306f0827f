"""The one W&B run of a training. Online it is resumed and updated; offline it is written anew."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import wandb

from drgrpo.records.files import digest, sha256
from drgrpo.records.record import RECORD, Record
from drgrpo.tracking.client import SETTINGS
from drgrpo.tracking.contents import USED, Contents, Row
from drgrpo.tracking.patience import Patience
from drgrpo.tracking.workspace import Receipt, Workspace, alias

ARTIFACT_TYPES = USED | {"train": "model"}
LOST = re.compile(r'"level":"ERROR.*?(failed to upload: (?:status: )?\d+ (?:[A-Z]\w+ ?)*)')
REFUSED = (
    "check the project and entity, or if you deleted the run in W&B, remove its wandb/published"
)


class TrainingRun:
    def __init__(
        self,
        workspace: Workspace,
        training: str,
        config: Row,
        destination: Row,
        online: bool,
        patience: Patience,
    ) -> None:
        self.workspace, self.online, self.patience = workspace, online, patience
        self.key = training, destination
        place = "/".join(filter(None, (destination["entity"], destination["project"])))
        with patience(f"start a run in {place}", times=1.5, advice=REFUSED if online else ""):
            self.receipt = workspace.receipt(*self.key) if online else Receipt()
            self._keep_receipt()
            self.run = wandb.init(
                id=self.receipt.id if online else digest([workspace.group, training])[:12],
                resume="allow" if online else None,
                mode="online" if online else "offline",
                name=config["run"],
                group=workspace.group,
                config=config,
                dir=workspace.folder.parent,
                settings=SETTINGS | {"init_timeout": patience.seconds},
                **destination,
            )
            # Tables are staged here, and so go when this folder is superseded.
            os.environ.setdefault("WANDB_DATA_DIR", self.run.settings.sync_dir)
            self.run.define_metric("step")
            self.run.define_metric("*", step_metric="step")
        self.last_step = -1

    def log(self, row: Row, tables: Mapping[str, Sequence[Row]]) -> None:
        """W&B's step is ours, so a resumed run drops the steps that the server already has.

        Tables go with a row of metrics: alone, they would use up the next step.
        """
        with self.patience("log a step", len(json.dumps(tables)), times=2):
            values = row | {name: _table(rows) for name, rows in tables.items()}
            self.run.log(values, step=row["step"], commit=True)
        self.last_step = row["step"]

    def complete(self, contents: Contents) -> None:
        """Brings the run in step with the run's folder, and ends it."""
        for row in contents.metrics:
            if row["step"] > self.last_step:
                self.log(row, {})
        shown, size = self._show(contents)
        try:
            if self.online:
                # Small ones first: an outage shows before the long wait for the model begins.
                for record in sorted(contents.records.values(), key=lambda r: r.stage == "train"):
                    self._upload(record, contents.folder / record.stage)
        finally:
            self.end(size=size)  # a refused artifact must not cost the curves
        self.receipt.shown = shown
        self.receipt.complete = list(map(alias, contents.records.values()))
        self._keep_receipt()
        for folder in self.workspace.folder.glob(f"*run-*-{self.run.id}*"):
            if not folder.samefile(self.run.settings.sync_dir):
                shutil.rmtree(folder, ignore_errors=True)

    def end(self, failed: bool = False, size: int = 0) -> None:
        with self.patience("finish the run", size):
            self.run.finish(exit_code=int(failed))
            # `finish` succeeds even when the curves or the tables were refused.
            if lost := LOST.search(Path(self.run.settings.log_internal).read_text()):
                raise OSError(lost[1].strip())

    def _show(self, contents: Contents) -> tuple[dict[str, str], int]:
        """Sends what has changed. Returns a digest for each name, and the bytes on their way."""
        summary, tables, files = contents.summary(), contents.tables(), contents.files()
        shown = {name: digest(value) for name, value in (summary | tables).items()}
        shown |= {name: sha256(path) for name, path in files.items()}
        changed = {name for name in shown if shown[name] != self.receipt.shown.get(name)}
        summary = {name: summary[name] for name in summary if name in changed}
        tables = {name: tables[name] for name in tables if name in changed}
        files = {name: files[name] for name in files if name in changed}
        size = 2 * len(json.dumps(tables))  # each goes as a file, and as an artifact
        size += sum(path.stat().st_size for path in files.values())
        with self.patience("log the results", size, times=2):
            self.run.config.update(contents.config, allow_val_change=True)
            for name in self.receipt.shown.keys() - shown.keys():
                del self.run.summary[name]
            self.run.summary.update(summary)
            media = {name: _table(rows) for name, rows in tables.items()}
            if media := media | {name: _media(path) for name, path in files.items()}:
                self.run.log(media)
        return shown, size

    def _upload(self, record: Record, folder: Path) -> None:
        """Online only: offline, lineage raises and the model would be copied for nothing."""
        if alias(record) in self.receipt.artifacts:
            return
        names = [RECORD, *record.outputs]
        size = sum((folder / name).stat().st_size for name in names)
        with self.patience(f"upload the files of {record.stage}", size, times=2):
            artifact = wandb.Artifact(
                f"{self.workspace.group}-{record.stage}",
                type=ARTIFACT_TYPES.get(record.stage, "results"),
                metadata={"commit": record.code.label, "seal": record.seal},
            )
            for name in names:
                artifact.add_file(str(folder / name), name, policy="immutable", skip_cache=True)
            link: Any = self.run.use_artifact if record.stage in USED else self.run.log_artifact
            aliases = ["latest", alias(record)]
            sent = ThreadPoolExecutor().submit(lambda: link(artifact, aliases=aliases).wait())
            # A model may take many minutes, but only for as long as the server answers.
            while not wait([sent], self.patience.seconds / 2).done:
                with self.patience(f"upload the files of {record.stage}"):
                    wandb.Api()
            sent.result()
        self.receipt.artifacts.append(alias(record))
        self._keep_receipt()

    def _keep_receipt(self) -> None:
        if self.online:
            self.workspace.keep(*self.key, self.receipt)


def _media(path: Path) -> Any:
    return wandb.Image(str(path)) if path.suffix == ".png" else wandb.Html(str(path), inject=False)


def _table(rows: Sequence[Mapping[str, Any]]) -> wandb.Table:
    columns: list[Any] = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[_cell(row.get(column)) for column in columns] for row in rows]
    return wandb.Table(columns=columns, data=cells, allow_mixed_types=True)


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
