"""A stage's live W&B run. No fault in W&B ever reaches the stage."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from drgrpo.config import Config
from drgrpo.records.record import Record
from drgrpo.tracking.client import Workspace, explain, log_in
from drgrpo.tracking.contents import StageRun

log = logging.getLogger(__name__)


class WandbTracker:
    """Starts W&B at the first thing logged, so that it never runs beside a timing."""

    def __init__(self, config: Config, stage: str) -> None:
        self._config = config
        self._stage = stage
        self._workspace = Workspace(config.folder(stage).parent)
        self._run: StageRun | None = None
        self._stopped = (
            "disabled" in (config.wandb.mode, os.environ.get("WANDB_MODE"))
            or os.environ.get("RANK", "0") != "0"
        )

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        self._send(lambda run: run.metrics(step, values))

    def table(self, name: str, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        self._send(lambda run: run.table(name, step, rows))

    def finish(self, record: Record) -> None:
        self._send(lambda run: run.finish(record))
        self._stopped = True

    def close(self) -> None:
        """Marks a run that was never finished as failed."""
        if self._run is not None:
            with suppress(Exception):
                self._run.run.finish(exit_code=1)

    def _send(self, action: Callable[[StageRun], None]) -> None:
        if self._stopped:
            return
        try:
            with self._workspace.session():
                self._run = self._run or self._start()
                action(self._run)
        except Exception as error:
            self._stopped = True
            _warn("stopped logging this stage", error)

    def _start(self) -> StageRun:
        folder, settings = self._config.folder(self._stage), self._config.model_dump(mode="json")
        if self._config.wandb.mode == "auto" and os.environ.get("WANDB_MODE") != "offline":
            try:
                if log_in():
                    run = self._workspace.start(settings, self._stage, "online")
                    log.info("W&B: %s", run.url)
                    return StageRun(run, folder)
            except Exception as error:
                _warn("logs offline", error)
        return StageRun(self._workspace.start(settings, self._stage, "offline"), folder)


@contextmanager
def track(config: Config, stage: str) -> Iterator[WandbTracker]:
    tracker = WandbTracker(config, stage)
    try:
        yield tracker
    finally:
        tracker.close()


def _warn(what: str, error: Exception) -> None:
    log.warning("W&B %s (%s). Nothing is lost: `publish` uploads it later.", what, explain(error))
