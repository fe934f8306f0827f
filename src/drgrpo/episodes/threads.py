"""A thread for each episode, and how long the others wait for one."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from inspect import isawaitable
from queue import SimpleQueue
from typing import Any

from drgrpo.rewards.functions import start_awaiting

GRACE = 0.25  # seconds, as are the next two
QUICK = 0.001
POLL = 0.01


class Job:
    """A future, at a fraction of the cost of the standard one."""

    __slots__ = ("done", "error", "running", "value")

    def __init__(self) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self.done, self.running = False, threading.Lock()
        self.running.acquire()


class Seat:
    """Runs an episode's calls, in order, on a thread that lasts as long as its environment.

    Not an executor's thread: Python would wait for a hung one before it exits.
    """

    def __init__(self, timeout: float) -> None:
        self.environment: Any = None
        self.made = self.closed = False
        self.tools: dict[str, Callable[..., Any]] = {}
        self.timeout, self._deadline = timeout, 0.0
        self._job = Job()
        self._awaited: list[Future[Any]] = []
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._serve, name="episode", daemon=True).start()

    def submit(self, work: Callable[..., Any], *arguments: Any) -> None:
        self._job, self._awaited = Job(), []
        self._deadline = time.monotonic() + self.timeout
        self._inbox.put((self._job, work, arguments))

    def settled(self, seconds: float = 0) -> bool:
        """Whether the work has ended, or ends in this time. If it times out, the seat closes."""
        if self.closed or self._job.done or self._job.running.acquire(timeout=seconds):
            return True
        if time.monotonic() > self._deadline:
            self.close()
        return self.closed

    def result(self) -> Any:
        """Waits for the work, and raises what it raised."""
        while not self.settled(POLL):
            pass
        if self.closed:
            raise TimeoutError(f"no answer within environment.timeout, {self.timeout:g} s")
        if self._job.error is not None:
            raise self._job.error
        return self._job.value

    def close(self) -> None:
        self.closed = True
        self._inbox.put(None)
        for each in self._awaited:
            each.cancel()

    def start(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        """For the work to call a user's function with. An async one runs on until `finish`."""
        if self.closed:
            raise CancelledError
        self._deadline = time.monotonic() + self.timeout
        value = function(*arguments, **named)
        if isawaitable(value):
            self._awaited.append(value := start_awaiting(value))
        return value

    @staticmethod
    def finish(started: Any) -> Any:
        return started.result() if isinstance(started, Future) else started

    def call(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        return self.finish(self.start(function, *arguments, **named))

    def _serve(self) -> None:
        for job, work, arguments in iter(self._inbox.get, None):
            try:
                job.value = work(*arguments)
            except BaseException as error:
                job.error = error
            job.done = True
            job.running.release()


class Patience:
    """Waiting for every seat in a fixed order makes a run repeat. Only quick ones are worth it.

    It starts with GRACE, and each answer gives QUICK back. Once it has run out, it waits no more.
    """

    def __init__(self) -> None:
        self._left = GRACE

    def settled(self, seat: Seat) -> bool:
        while not seat.settled():
            if self._left <= 0:
                return False
            started = time.monotonic()
            seat.settled(POLL)
            # A pause of the whole process, as for garbage collection, is not the seat's doing.
            self._left -= min(time.monotonic() - started, POLL)
        if self._left > 0:
            self._left = min(self._left + QUICK, GRACE)
        return True
