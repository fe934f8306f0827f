"""Turns signals and faults into an orderly stop with one clear line."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from drgrpo.errors import UserError
from drgrpo.train.checkpoints import Checkpoints

log = logging.getLogger(__name__)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """SIGTERM and Ctrl-C set the event instead of ending the process. A second Ctrl-C ends it."""
    requested = threading.Event()

    def request(number: int, frame: object) -> None:
        requested.set()
        log.warning("Stopping once this step is done and saved.")
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    # Only the main thread may set handlers.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def memory_explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU ran out of memory: lower update.micro_batch_tokens from the value in the log "
            "(the run then carries on), or else rollout.prompts or rollout.max_new_tokens."
        ) from error


@contextmanager
def naming_last(checkpoints: Checkpoints) -> Iterator[None]:
    """Tells the user, with any fault, what is left to carry on from."""
    try:
        yield
    except UserError as error:
        saved = checkpoints.saved()
        if not saved:
            raise
        cause = str(error).rstrip(".")
        raise UserError(f"{cause}. The last good checkpoint is {saved[-1]}") from error
