"""A stage's part in the run's one W&B run. No fault in W&B ever reaches the stage."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from drgrpo.config import Config
from drgrpo.config.tracking import destination
from drgrpo.records.record import finished_record
from drgrpo.tracking.client import explain, log_in
from drgrpo.tracking.contents import Contents, Row, training_id
from drgrpo.tracking.privacy import Privacy

if TYPE_CHECKING:
    from drgrpo.tracking.run import TrainingRun

log = logging.getLogger(__name__)

# These send all that the run's folder holds by then. No other stage starts W&B.
SENDING_STAGES = ("train", "evaluate", "report", "sweep", "ablation")
TABLE_EVERY_SECONDS = 60  # a table is sent whole each time


class WandbTracker(AbstractContextManager):
    def __init__(self, config: Config, stage: str) -> None:
        self._folder = config.folder(stage).parent.resolve()
        self._settings = config.model_dump(mode="json")
        modes = (config.wandb.mode, os.environ.get("WANDB_MODE"))
        # In every stage, so that the first one refuses a name that W&B would.
        self._place = {} if "disabled" in modes else destination(self._settings["wandb"])
        self._on = self._place and stage in SENDING_STAGES
        self._asked = config.wandb.upload
        self._offline = "offline" in modes
        # No step waits for W&B. What fails in this thread, `finish` sends from the stage's files.
        self._thread = ThreadPoolExecutor(1, "wandb")
        self._run: TrainingRun | None = None
        self._rows: list[Row] = []
        self._tables: dict[str, list[Row]] = defaultdict(list)
        self._unsent: dict[str, list[Row]] = {}
        self._tables_due = 0.0

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        if self._on:
            self._thread.submit(self._log, {**values, "step": step})

    def table(self, name: str, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        if self._on and (rows := self._privacy.completions(rows)):
            self._tables[name] += [{"step": step, **row} for row in rows]
            self._thread.submit(self._unsent.update, {name: list(self._tables[name])})

    def finish(self) -> None:
        """Call it once the stage's files and record are in place: they are read from there."""
        self._thread.shutdown()
        run, self._run = self._run, None
        try:
            if self._on:
                contents = Contents(self._folder, self._asked)
                (run or self._open(contents.training, contents.config)).complete(contents)
        except Exception as error:
            log.warning("W&B is not up to date (%s). `publish` uploads it later.", explain(error))

    def __exit__(self, *error: object) -> None:
        """Marks a run whose stage never finished as failed."""
        self._thread.shutdown()
        if self._run:
            with suppress(Exception):
                self._run.run.finish(exit_code=1)

    @cached_property
    def _privacy(self) -> Privacy:
        prepared = finished_record(self._folder / "prepare_data")
        return Privacy.of(self._asked, [self._settings], prepared)

    def _log(self, row: Row) -> None:
        self._rows.append(row)
        if row["step"] == 1:  # which tells one training from another
            self._run = self._open(training_id(self._settings, self._rows), self._settings)
        while self._run and self._rows:
            tables = {}
            if self._unsent and time.monotonic() >= self._tables_due:
                tables = dict(self._unsent)
                self._unsent.clear()
                self._tables_due = time.monotonic() + TABLE_EVERY_SECONDS
            self._run.log(self._rows.pop(0), tables)

    def _open(self, training: str, config: Row) -> "TrainingRun":
        from drgrpo.tracking.run import TrainingRun  # W&B takes a second to import

        try:
            if not self._offline and log_in():
                run = TrainingRun(self._folder, training, config, self._place, online=True)
                log.info("W&B: %s", run.run.url)
                return run
        except Exception as error:
            log.warning("W&B logs offline (%s). `publish` uploads the run later.", explain(error))
        return TrainingRun(self._folder, training, config, self._place, online=False)
