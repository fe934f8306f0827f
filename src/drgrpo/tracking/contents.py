"""What one stage sends to W&B. It all comes from the stage's files, so it can be sent again."""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drgrpo.records.files import read_rows, write_atomically
from drgrpo.records.record import RECORD, Record, read_record
from drgrpo.tracking.client import PATIENCE_SECONDS, Workspace

if TYPE_CHECKING:
    from wandb import Run

ARTIFACT_TYPES = {"prepare_data": "data", "build_kernels": "kernels", "train": "model"}
SLOWEST_UPLOAD_BYTES_PER_SECOND = 1e6
SLOW_SECONDS = 4


class StageRun:
    def __init__(self, run: "Run", folder: Path) -> None:
        self.run = run
        self.folder = folder
        self.workspace = Workspace(folder.parent)
        self.last_step = -1
        self.slow = False
        # W&B drops what is logged to an earlier `step=`, so curves follow a step of our own.
        run.define_metric("step")
        run.define_metric("*", step_metric="step")

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        self.run.log({**values, "step": step})
        self.last_step = step

    def table(self, name: str, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        # A table waits for the server. Once that is slow, the samples go up at the end instead.
        if rows and not self.slow:
            table, start = _table(rows), time.monotonic()
            self.run.log({name: table, "step": step})
            self.slow = not self.run.offline and time.monotonic() - start > SLOW_SECONDS

    def finish(self, record: Record) -> None:
        for row in read_rows(self.folder / "metrics.jsonl"):
            if row["step"] > self.last_step:
                self.metrics(row["step"], row)
        self._log_record(record)
        online = not self.run.offline
        linked = online and self._log_artifacts(record)
        self.run.finish()
        if linked:
            write_atomically(self.workspace.receipt(record.stage, record.seal), self.run.path)

    def _log_record(self, record: Record) -> None:
        import wandb

        provenance = {"code", "command", "versions", "hardware", "model_revision", "seal"}
        self.run.config.update({"provenance": record.model_dump(include=provenance)})
        self.run.summary.update(
            {f"{f.measure}/{f.workload}/{f.system}": f.value for f in record.figures}
            | {"stage_seconds": record.seconds, "skipped": record.skipped}
            | {key: value for key, value in record.details.items() if not _is_table(value)}
        )
        tables = {key: value for key, value in record.details.items() if _is_table(value)}
        tables["figures"] = [figure.model_dump() for figure in record.figures]
        for name, file in (("all_samples", "samples"), ("before", "before"), ("after", "after")):
            tables[f"completions/{name}"] = read_rows(self.folder / f"{file}.jsonl")
        media: dict[str, Any] = {name: _table(rows) for name, rows in tables.items() if rows}
        for name in record.outputs:
            if name.endswith(".png") and (self.folder / name).exists():
                media[f"plots/{Path(name).stem}"] = wandb.Image(str(self.folder / name))
        if media:
            self.run.log(media)

    def _log_artifacts(self, record: Record) -> bool:
        """Online only: offline, lineage raises and the model would be copied for nothing.

        Returns whether every stage that this one read could be linked.
        """
        import wandb

        receipts = {
            stage: self.workspace.receipt(stage, read_record(self.folder.parent / stage).seal)
            for stage in record.upstream
        }
        for stage, receipt in receipts.items():
            if receipt.exists():
                self.run.use_artifact(f"{self.workspace.group}-{stage}:{receipt.name}")

        artifact = wandb.Artifact(
            f"{self.workspace.group}-{record.stage}",
            type=ARTIFACT_TYPES.get(record.stage, "results"),
            metadata={"commit": record.code.label, "seal": record.seal},
        )
        names = [RECORD, *record.outputs]
        for name in names:
            path = str(self.folder / name)
            artifact.add_file(path, name=name, policy="immutable", skip_cache=True)
        alias = self.workspace.receipt(record.stage, record.seal).name
        size = sum((self.folder / name).stat().st_size for name in names)
        self.run.log_artifact(artifact, aliases=["latest", alias]).wait(
            timeout=PATIENCE_SECONDS + int(size / SLOWEST_UPLOAD_BYTES_PER_SECOND)
        )
        return all(receipt.exists() for receipt in receipts.values())


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _table(rows: Sequence[Mapping[str, Any]]) -> Any:
    import wandb

    columns: list[Any] = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[_cell(row.get(column)) for column in columns] for row in rows]
    return wandb.Table(columns=columns, data=cells, allow_mixed_types=True)


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value
