"""What a run's W&B run shows. It all comes from the run's files, so it can be sent again."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from drgrpo.errors import UserError
from drgrpo.records.files import digest, read_rows
from drgrpo.records.record import Record, current_records, held_hashes, read_run
from drgrpo.tracking.privacy import Privacy

Row = dict[str, Any]
USED = {"prepare_data": "data", "build_kernels": "kernels"}
WITH_TEXT = ("prepare_data", "train", "evaluate")
PROVENANCE = {"code", "command", "versions", "hardware", "model_revision", "settings", "seal"}
# A stage may be rerun with other settings in these groups, and the training stays.
LATER_SETTINGS = {"evaluate": "evaluation", "time_baseline": "bench", "time_fused": "bench"}


def training_id(config: Mapping[str, Any], metrics: Iterable[Mapping[str, Any]]) -> str:
    """Tells one training from another by its first step, from that step on.

    A resumed training reports the step again as it was. No other one takes exactly as long over it.
    """
    first = next((row for row in metrics if row["step"] > 0), None)
    if first is None:
        return "untrained"
    settings = [config[name] for name in ("model", "steps", "seed")]
    return digest([*settings, first.get("seconds"), first.get("reward")])[:12]


class Contents:
    def __init__(self, folder: Path, asked: Collection[str] | None = None) -> None:
        """`asked` is `wandb.upload`."""
        self.folder = folder
        self.records = _belonging(folder)
        self.metrics = self._rows("train", "metrics.jsonl")
        # Of outdated stages too, which the report may show.
        configs = [r.config for stage, r in read_run(folder).items() if stage in WITH_TEXT]
        self.privacy = Privacy.of(asked, configs, self.records.get("prepare_data"))

    @property
    def training(self) -> str:
        return training_id(self.config, self.metrics)

    @property
    def latest(self) -> Record:
        return max(reversed(self.records.values()), key=lambda record: record.finished)

    @property
    def config(self) -> Row:
        config = dict(self.records.get("train", self.latest).config)
        for stage, group in LATER_SETTINGS.items():
            if stage in self.records:
                config[group] = self.records[stage].config[group]
        provenance = {
            stage: record.model_dump(include=PROVENANCE) for stage, record in self.records.items()
        }
        return config | {"provenance": provenance}

    def summary(self) -> Row:
        """Of a figure measured twice the first counts, as in headline.csv."""
        summary: Row = {}
        for stage, record in self.records.items():
            for figure in record.figures:
                name = f"{figure.measure}/{figure.workload}/{figure.system}"
                summary.setdefault(name, figure.value)
            for name, value in record.details.items():
                if not _is_table(value) and value not in ([], {}):
                    summary[f"{stage}/{name}" if name in summary else name] = value
            summary[f"stage_seconds/{stage}"] = record.seconds
            if record.skipped:
                summary[f"skipped/{stage}"] = record.skipped
        return summary

    def tables(self) -> dict[str, list[Row]]:
        """Rows that several stages keep under one name, such as the ladder's, make one table."""
        tables: dict[str, list[Row]] = defaultdict(list)
        tables["samples"] = self.privacy.completions(self._rows("train", "samples.jsonl"))
        before, after = (self._rows("evaluate", f"{name}.jsonl") for name in ("before", "after"))
        tables["completions"] = self.privacy.completions(map(_side_by_side, before, after))
        for record in self.records.values():
            tables["figures"] += _figures(record)
            for name, value in record.details.items():
                if _is_table(value):
                    tables[name] += value
        return {name: rows for name, rows in tables.items() if rows}

    def files(self) -> dict[str, Path]:
        """The plots and the report."""
        files: dict[str, Path] = {}
        for stage, record in self.records.items():
            for path in map((self.folder / stage).joinpath, record.outputs):
                name = {".png": f"plots/{path.stem}", ".html": path.stem}.get(path.suffix)
                if name and path.exists():
                    files[f"{name}_{stage}" if name in files else name] = path
        return files

    def _rows(self, stage: str, name: str) -> list[Row]:
        return read_rows(self.folder / stage / name) if stage in self.records else []


def _belonging(folder: Path) -> dict[str, Record]:
    """Beside a training, data and kernels that nothing read were made for another one."""
    records = current_records(folder)
    if not records:
        raise UserError(f"{folder} holds no up-to-date result: run its stages again.")
    read = {entry for record in records.values() for entry in record.inputs.items()}
    replaced = read - held_hashes(folder, records).items()
    used = {name.partition("/")[0] for name, _ in read}
    used -= {name.partition("/")[0] for name, _ in replaced}
    unread = USED.keys() - used if "train" in records else ()
    return {stage: record for stage, record in records.items() if stage not in unread}


def _side_by_side(before: Row, after: Row) -> Row:
    row = {"question": before["question"], "answer": before["answer"]}
    row |= {"before": before["completion"], "after": after["completion"]}
    for name in ("lenient", "strict", "tokens", "finished", "reward", "transcript"):
        if name in before:
            row |= {f"before_{name}": before[name], f"after_{name}": after[name]}
    if scorer := before.get("scorer"):
        row |= {"before_score": before["rewards"][scorer], "after_score": after["rewards"][scorer]}
    return row


def _figures(record: Record) -> list[Row]:
    return [
        figure.model_dump(exclude={"samples"})
        | {
            "min": min(figure.samples, default=None),
            "max": max(figure.samples, default=None),
            "repeats": len(figure.samples) or None,
            "gpu": record.hardware.gpu,
            "stage": record.stage,
        }
        for figure in record.figures
    ]


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)
