"""CUDA graphs of recurring work, each captured when it is first needed."""

from collections.abc import Callable, Hashable
from contextlib import suppress

import torch

from drgrpo_kernels.capture import capture, side_stream

MAX_GRAPHS = 256


class Graphs:
    """They share their working memory, so only what the work writes elsewhere lasts."""

    def __init__(self) -> None:
        self._reset()

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        """Does `work` once. All work with this key must use the same tensors and sizes."""
        if graph := self._graphs.get(key):
            graph.replay()
            return
        if len(self._graphs) == MAX_GRAPHS:
            torch.cuda.synchronize()
            self._reset()
        with side_stream():
            work()
        with suppress(torch.OutOfMemoryError):
            self._graphs[key], _ = capture(work, self._pool)
        if key not in self._graphs:
            # A capture cannot take memory back from the allocator's cache, or from older graphs.
            torch.cuda.synchronize()
            self._reset()
            torch.cuda.empty_cache()
            self._graphs[key], _ = capture(work, self._pool)

    def _reset(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
