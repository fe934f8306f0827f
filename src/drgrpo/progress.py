"""A progress bar on a terminal, and a line now and then in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends a `| tee`, and Rich would then exit before the run is saved."""
        self.quiet = True


LOG_EVERY_SECONDS = 15
console = _Console(stderr=True)
log = logging.getLogger(__name__)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of items just finished."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total, completed=done)
        logged = time.monotonic()

        def advance(count: int) -> None:
            nonlocal done, logged
            done += count
            bar.advance(task, count)
            if not console.is_terminal and time.monotonic() - logged > LOG_EVERY_SECONDS:
                log.info("%s: %d/%d", label, done, total)
                logged = time.monotonic()

        yield advance
