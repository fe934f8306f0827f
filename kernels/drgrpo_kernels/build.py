"""Builds many libraries side by side, in forks that inherit the imports of torch and the DSL."""

import gc
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from typing import Any

from drgrpo_kernels import library
from drgrpo_kernels.library import Variant
from drgrpo_kernels.pool import processes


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
    library.compiler()
    gc.freeze()  # CUDA does not work in a fork, so none may collect our tensors or graphs
    try:
        with processes(len(variants), "fork") as pool:
            jobs = [pool.submit(library.build, variant, architecture) for variant in variants]
            for job in as_completed(jobs):
                job.result()
                advance(1)
    finally:
        gc.unfreeze()
