"""One CUDA graph for each batch size and way of sampling, captured when first needed."""

import gc

import torch

from drgrpo.rollout.sampling import Sampling
from drgrpo.rollout.step import Step

MAX_GRAPHS = 128


def bucket(rows: int) -> int:
    """The batch size that serves this many live rows: 16, 32, then multiples of 64."""
    return 16 if rows <= 16 else 32 if rows <= 32 else -(-rows // 64) * 64


class Graphs:
    def __init__(self, step: Step) -> None:
        self.step = step
        self._stream = torch.cuda.Stream()
        self._reset()

    def run(self, live: int, settings: Sampling, steps: int) -> None:
        """Takes `steps` steps of the first `live` rows. The rows behind them must be stopped."""
        key = min(bucket(live), self.step.cache.capacity.slots), settings
        if key not in self._graphs:
            self._step_and_capture(*key)
            steps -= 1
        for _ in range(steps):
            self._graphs[key].replay()

    def _step_and_capture(self, count: int, settings: Sampling) -> None:
        """Libraries load on first use, which capture forbids, so one real step comes first."""
        if len(self._graphs) == MAX_GRAPHS:
            self._reset()
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # torch.cuda.graph would also empty the allocator's cache, which training would refill.
        with torch.cuda.stream(self._stream):
            self.step(count, settings)
            collecting = gc.isenabled()
            gc.disable()  # collecting an old graph in mid-capture would spoil this one
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self.step(count, settings)
            finally:
                graph.capture_end()
                if collecting:
                    gc.enable()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs[count, settings] = graph

    def _reset(self) -> None:
        self._graphs: dict[tuple[int, Sampling], torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
