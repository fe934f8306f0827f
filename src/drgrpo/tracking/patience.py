"""A limit on every wait for W&B, and one line on what went wrong."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from drgrpo.errors import UserError
from drgrpo.tracking.client import explain

SLOWEST_BYTES_PER_SECOND = 1e6
NETWORK = "check the network and WANDB_BASE_URL"
# W&B raises the same errors for a refusal and for an outage, so only their words tell them apart.
OUTAGE = re.compile(r"timed? ?out|in time|deadline|HTTP 5\d\d|dial tcp|certificate", re.IGNORECASE)


@dataclass
class Patience:
    seconds: float
    give_up: Callable[[str], None]  # ends the process, as a call that hangs cannot be taken back

    @contextmanager
    def __call__(
        self, task: str, size: int = 0, times: float = 1, advice: str = ""
    ) -> Iterator[None]:
        """`task` completes "could not …" and sends `size` bytes. `advice` is for a refusal."""
        limit = times * self.seconds + size / SLOWEST_BYTES_PER_SECOND
        fault = f"could not {task} (no answer in {limit:.0f} s): {NETWORK}"
        timer = threading.Timer(limit, self.give_up, [fault])
        timer.start()
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            text = explain(error)
            advice = NETWORK if OUTAGE.search(text) else advice
            raise UserError(f"could not {task} ({text}){advice and f': {advice}'}") from error
        finally:
            timer.cancel()
