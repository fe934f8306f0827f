"""The process that talks to W&B. `process.py` starts it, and says why there is one.

It reads a JSON value a line: a `Request`, then `[method, argument, …]`. It writes `[kind, text]`.
"""

import json
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from drgrpo.errors import UserError
from drgrpo.tracking.client import explain, log_in
from drgrpo.tracking.contents import Contents, Row, training_id
from drgrpo.tracking.patience import Patience
from drgrpo.tracking.process import Request
from drgrpo.tracking.workspace import Workspace

if TYPE_CHECKING:
    from drgrpo.tracking.run import TrainingRun

TABLE_EVERY_SECONDS = 60  # a table is sent whole each time


class Sender:
    def __init__(self, request: Request, patience: Patience, say: Callable[[str, str], None]):
        self.request, self.patience, self.say = request, patience, say
        self.run: TrainingRun | None = None
        self.rows: list[Row] = []
        self.tables: dict[str, list[Row]] = defaultdict(list)
        self.unsent: set[str] = set()
        self.tables_due = 0.0
        self.online = request.mode != "offline" and self._log_in()

    def metrics(self, row: Row) -> None:
        self.rows.append(row)
        if self.run is None and row["step"] > 0:
            config = self.request.config
            self.run = self._open(training_id(config, self.rows), config)
        if self.run is not None:
            for each in self.rows:
                self.run.log(each, self._due_tables())
            self.rows.clear()

    def table(self, name: str, rows: list[Row]) -> None:
        self.tables[name] += rows
        self.unsent.add(name)

    def finish(self) -> None:
        self.say("finishing", "")
        contents = Contents(Path(self.request.folder))
        run = self.run or self._open(contents.training, contents.config)
        self.run = None
        run.complete(contents)

    def close(self) -> None:
        """Marks a run whose stage never finished as failed."""
        if self.run is not None:
            self.run.end(failed=True)

    def _due_tables(self) -> dict[str, list[Row]]:
        if not self.unsent or time.monotonic() < self.tables_due:
            return {}
        names, self.unsent = self.unsent, set()
        self.tables_due = time.monotonic() + TABLE_EVERY_SECONDS
        return {name: self.tables[name] for name in names}

    def _log_in(self) -> bool:
        try:
            with self.patience(
                "log in", advice="check WANDB_API_KEY, or run `wandb login --relogin`"
            ):
                online = log_in()
        except UserError as error:
            self._go_offline(error)
            return False
        if not online and self.request.mode == "online":
            raise UserError("there is no key: set WANDB_API_KEY or run `wandb login`")
        return online

    def _open(self, training: str, config: Row) -> "TrainingRun":
        from drgrpo.tracking.run import TrainingRun

        what = Workspace(Path(self.request.folder)), training, config, self.request.destination
        if self.online:
            try:
                run = TrainingRun(*what, online=True, patience=self.patience)
                self.say("url", run.run.url or "")
                return run
            except UserError as error:
                self._go_offline(error)
        return TrainingRun(*what, online=False, patience=self.patience)

    def _go_offline(self, error: UserError) -> None:
        if self.request.mode == "online":
            raise error
        self.say("offline", str(error))


def main() -> None:
    # The stage answers these, perhaps with a checkpoint, and then tells us to close.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_IGN)
    # W&B's own process inherits the standard streams, and must not hold these pipes open.
    messages, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)

    def say(kind: str, text: str) -> None:
        with suppress(OSError):  # the stage was killed
            print(json.dumps([kind, text]), file=replies)

    def give_up(fault: str) -> None:
        say("fault", fault)
        os._exit(1)  # W&B's exit handlers would wait for the server again

    try:
        request = Request(**json.loads(messages.readline()))
        patience = Patience(request.patience_seconds, give_up)
        with patience("be imported", times=6):  # slow on a network file system
            import wandb
        sender = Sender(request, patience, say)
        for line in messages:
            method, *arguments = json.loads(line)
            if method == "close":  # a reward's forked workers may keep the pipe from ending
                break
            getattr(sender, method)(*arguments)
        sender.close()
        with patience("shut down"):
            wandb.teardown()
    except Exception as error:
        give_up(str(error) if isinstance(error, UserError) else explain(error))


if __name__ == "__main__":
    main()
