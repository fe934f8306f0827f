"""Writes a run's metrics and samples to their files, the log and the tracker."""

import json
import logging
from itertools import groupby
from pathlib import Path

from drgrpo.records.outcome import Tracker
from drgrpo.train.folders import write_failure
from drgrpo.train.state import Row, RunState

LOGGED = ("reward", "accuracy", "mixed_share", "cut_off_share", "turns", "calls", "failures")
VALIDATED = (
    "validation_reward",
    "validation_accuracy",
    "validation_avg_at_k",
    "validation_pass_at_k",
)
log = logging.getLogger(__name__)


class Journal:
    """Starts its files afresh, so steps that a kill cut off from their checkpoint never double."""

    def __init__(self, folder: Path, tracker: Tracker | None) -> None:
        self.folder, self.tracker = folder, tracker
        self._written: dict[str, int] = {}

    def catch_up(self, state: RunState) -> None:
        metrics, samples = self._add("metrics", state.metrics), self._add("samples", state.samples)
        for row in metrics[-1:]:
            shown = (f"{name} {row[name]:.3f}" for name in LOGGED + VALIDATED if name in row)
            log.info("Step %d: %s", row["step"], ", ".join(shown))
        if self.tracker is not None:
            for row in metrics:
                self.tracker.metrics(row["step"], {key: row[key] for key in row if key != "step"})
            for step, rows in groupby(samples, lambda row: row["step"]):
                self.tracker.table("samples", step, list(rows))

    def _add(self, name: str, rows: list[Row]) -> list[Row]:
        path, written = self.folder / f"{name}.jsonl", self._written.get(name, 0)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with path.open("a" if written else "w") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows[written:])
        except OSError as error:
            raise write_failure(path, error) from error
        self._written[name] = len(rows)
        return rows[written:]
