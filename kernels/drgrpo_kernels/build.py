"""Builds many libraries side by side, in forks that inherit the imports of torch and the DSL."""

import ctypes
import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from drgrpo_kernels import library
from drgrpo_kernels.library import KernelError, Variant

PR_SET_PDEATHSIG = 1


def ensure_all_built(
    variants: Sequence[Variant], architecture: str, advance: Callable[[int], None] = lambda _: None
) -> list[dict[str, Any]]:
    """Compiles the variants that are not cached, and returns the checked manifests of all."""
    missing = [v for v in dict.fromkeys(variants) if not library.is_built(v, architecture)]
    advance(len(variants) - len(missing))
    if missing and not multiprocessing.current_process().daemon:  # which may have no children
        _build_in_forks(missing, architecture, advance)
    return [library.ensure_built(variant, architecture) for variant in variants]


def _build_in_forks(
    variants: list[Variant], architecture: str, advance: Callable[[int], None]
) -> None:
    build = library.builder()
    workers = min(len(variants), len(os.sched_getaffinity(0)))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow_parent)
    gc.freeze()  # CUDA does not work in a fork, so none may collect our tensors or graphs
    try:
        for job in as_completed([pool.submit(build, v, architecture) for v in variants]):
            job.result()
            advance(1)
    except BrokenProcessPool as error:
        raise KernelError("A process that built kernels crashed or ran out of memory") from error
    finally:
        gc.unfreeze()
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and dies with it: an orphan would hold its GPU memory."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
