"""Turns signals and faults into an orderly stop with one clear line."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from drgrpo.config import Config
from drgrpo.errors import UserError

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
def memory_explained(config: Config, micro_batch_tokens: int | None = None) -> Iterator[None]:
    """The micro-batch is given around the update alone, as lowering it helps nowhere else."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        remedy = "free what other programs or your own functions hold on it"
        if micro_batch_tokens:
            remedy = f"lower update.micro_batch_tokens from {micro_batch_tokens}, or {remedy}"
        smaller = "a smaller `model`" if config.update.lora_rank else "update.lora_rank=16"
        raise UserError(
            f"The GPU ran out of memory: {remedy}. Failing that, start again with {smaller}."
        ) from error


@contextmanager
def naming_last(checkpoints: Any) -> Iterator[None]:
    """Tells the user, with any fault, what is left to carry on from."""
    try:
        yield
    except UserError as error:
        saved = checkpoints.saved()
        if not saved:
            raise
        cause = str(error).rstrip(".")
        raise UserError(f"{cause}. The last good checkpoint is {saved[-1]}") from error
