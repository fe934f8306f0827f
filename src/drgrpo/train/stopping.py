"""When a signal may stop training: at once where nothing is lost by it, and otherwise soon."""

import logging
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

log = logging.getLogger(__name__)


class Stops:
    """A signal raises KeyboardInterrupt in the blocks that allow it, and waits outside them."""

    def __init__(self) -> None:
        self.requests: list[int] = []
        self._bearable: float = math.inf  # presses of Ctrl-C; with 0, no other signal either

    @contextmanager
    def watching(self, save: Callable[[], None]) -> Iterator[None]:
        """Saves before it raises, since a user's function may catch that, or hang as it unwinds."""
        owner = os.getpid()

        def request(number: int, frame: object) -> None:
            if os.getpid() != owner:  # a worker that a user's function forked
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            self.requests.append(number)
            if not self._bearable or self.requests.count(signal.SIGINT) > self._bearable:
                with self._bearing(math.inf):
                    save()
                raise KeyboardInterrupt
            log.warning("Stopping once this step is done and saved.")

        numbers = [signal.SIGINT, signal.SIGTERM]
        numbers += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # nohup
        is_main = threading.current_thread() is threading.main_thread()  # no other may set them
        previous = {number: signal.signal(number, request) for number in numbers if is_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def at_once(self, also_earlier: bool = True) -> Iterator[None]:
        """Around work that moves no weight. `also_earlier` lets a waiting request prevent it."""
        with self._bearing(0):
            if self.requests and also_earlier:
                raise KeyboardInterrupt
            yield
        if self.requests and also_earlier:
            raise KeyboardInterrupt

    def on_insisting(self) -> AbstractContextManager[None]:
        """Around the update, which only a second Ctrl-C breaks off."""
        return self._bearing(1)

    @contextmanager
    def _bearing(self, presses: float) -> Iterator[None]:
        before, self._bearable = self._bearable, presses
        try:
            yield
        finally:
            self._bearable = before
