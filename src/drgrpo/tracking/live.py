"""A stage's part in the run's one W&B run. No fault in W&B ever reaches the stage."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from drgrpo.config import Config
from drgrpo.config.tracking import destination
from drgrpo.records.record import Record
from drgrpo.tracking.process import Request, SenderProcess

log = logging.getLogger(__name__)

# These send all that the run's folder holds by then. No other stage starts W&B.
SENDING_STAGES = ("train", "evaluate", "report", "sweep", "ablation")


class WandbTracker:
    def __init__(self, request: Request | None) -> None:
        self._request = request
        self._sender = self._start()
        self._sent = False

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        self._send("metrics", {**values, "step": step})

    def table(self, name: str, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        self._send("table", name, [{"step": step, **row} for row in rows])

    def finish(self, record: Record) -> None:
        """Call it once the stage's files and `record` are in place: they are read from there."""
        self._send("finish")
        if self._sender is not None and self._sender.end() and not self._sender.got_to_finish:
            # An outage ended it earlier, and may be over. The files hold all that it missed.
            self._sender = self._start()
            self._send("finish")
        self.close()

    def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender is not None and (fault := sender.end(wait=self._sent)) and self._sent:
            _warn(fault)

    def _start(self) -> SenderProcess | None:
        try:
            return SenderProcess(self._request) if self._request else None
        except OSError as error:
            _warn(f"could not start ({error})")
            return None

    def _send(self, *message: Any) -> None:
        if self._sender is not None:
            self._sender.send(message)
            self._sent = True


@contextmanager
def track(config: Config, stage: str) -> Iterator[WandbTracker]:
    tracker = WandbTracker(_request(config, stage))
    try:
        yield tracker
    finally:
        tracker.close()


def _request(config: Config, stage: str) -> Request | None:
    modes = (config.wandb.mode, os.environ.get("WANDB_MODE"))
    if "disabled" in modes:
        return None
    settings = config.model_dump(mode="json")
    # In every stage, so that the first one refuses a name that W&B would.
    place = destination(settings["wandb"])
    if stage not in SENDING_STAGES or os.environ.get("RANK", "0") != "0":
        return None
    folder = str(config.folder(stage).parent.resolve())
    return Request(folder, settings, place, "offline" if "offline" in modes else "auto")


def _warn(fault: str) -> None:
    log.warning("W&B is not up to date: %s. Nothing is lost: `publish` uploads it later.", fault)
