"""Keeps a run's metrics and samples: in memory for checkpoints, in files, and in the tracker."""

import json
import logging
import math
from itertools import groupby
from pathlib import Path
from typing import Any

from drgrpo import ranks
from drgrpo.records.outcome import Tracker
from drgrpo.train.checkpoints import write_failure

Row = dict[str, Any]
LOGGED = ("reward", "accuracy", "mixed_share", "cut_off_share")
VALIDATED = ("validation_reward", "validation_accuracy")
log = logging.getLogger(__name__)


class Journal:
    """Starts its files afresh, so steps that a kill cut off from their checkpoint never double."""

    def __init__(self, folder: Path, tracker: Tracker | None) -> None:
        self.folder, self.tracker = folder, tracker
        self.writes = ranks.index() == 0
        self.metrics: list[Row] = []
        self.samples: list[Row] = []
        self._write("metrics", [], "w")
        self._write("samples", [], "w")

    def add(self, metrics: list[Row], samples: list[Row]) -> None:
        # JSON has no NaN or infinity.
        metrics = [{key: row[key] for key in row if math.isfinite(row[key])} for row in metrics]
        self.metrics += metrics
        self.samples += samples
        self._write("metrics", metrics, "a")
        self._write("samples", samples, "a")
        if not self.writes:
            return
        for row in metrics[-1:]:
            shown = (f"{name} {row[name]:.3f}" for name in LOGGED + VALIDATED if name in row)
            log.info("Step %d: %s", row["step"], ", ".join(shown))
        if self.tracker is not None:
            for row in metrics:
                self.tracker.metrics(row["step"], {key: row[key] for key in row if key != "step"})
            for step, rows in groupby(samples, lambda row: row["step"]):
                self.tracker.table("samples", step, list(rows))

    def _write(self, name: str, rows: list[Row], mode: str) -> None:
        if not self.writes:
            return
        path = self.folder / f"{name}.jsonl"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with path.open(mode) as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
        except OSError as error:
            raise write_failure(path, error) from error
