"""Processes that compile kernels side by side."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Literal

from drgrpo_kernels.library import KernelError

PR_SET_PDEATHSIG = 1


@contextmanager
def processes(jobs: int, start: Literal["fork", "spawn"]) -> Iterator[ProcessPoolExecutor]:
    """A fork inherits the imports, but only a spawned process can use CUDA."""
    workers = min(jobs, len(os.sched_getaffinity(0)))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context(start), _follow_parent)
    try:
        yield pool
    except BrokenProcessPool as error:
        raise KernelError("A process that built kernels crashed or ran out of memory") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and dies with it: an orphan would hold its GPU memory."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
