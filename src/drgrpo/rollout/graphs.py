"""CUDA graphs of recurring work, each captured when it is first needed."""

import gc
from collections.abc import Callable, Hashable

import torch

from drgrpo.rollout.cache import memory_bytes

MAX_GRAPHS = 128
CROWDED_SHARE = 0.75  # of the card, reserved by the allocator


class Graphs:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._reset()

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        """Does `work` once. All work with this key must use the same tensors and sizes."""
        if graph := self._graphs.get(key):
            graph.replay()
            return
        if len(self._graphs) == MAX_GRAPHS:
            torch.cuda.synchronize()
            self._reset()
        (self._graphs[key],) = self.capture(work)

    def capture(self, *works: Callable[[], None]) -> list[torch.cuda.CUDAGraph]:
        """Does the works once, in turn, and returns their graphs."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for work in works:
                work()  # this one counts, and loads the libraries, which capture forbids
            graphs = [self._record(work) for work in works]
        torch.cuda.current_stream().wait_stream(self._stream)
        return graphs

    def reserve(self, size: int) -> None:
        """Gives the graphs one block of bytes to split, or each larger one would add its own."""
        torch.cuda.empty_cache()  # crowded or not: this block can be gigabytes
        with torch.cuda.stream(self._stream):
            self._holder = self._record(
                lambda: torch.empty(size, dtype=torch.uint8, device="cuda")[0].zero_()
            )

    def _record(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Not torch.cuda.graph, which always empties the cache that training must then refill."""
        if torch.cuda.memory_reserved() > CROWDED_SHARE * memory_bytes(self._stream.device):
            torch.cuda.empty_cache()  # a capture cannot take memory back from it
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting an old graph in mid-capture would spoil this one
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
            if collecting:
                gc.enable()
        return graph

    def _reset(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
