"""The two clocks: the wall for whole timings, and graph replay for kernels too short to launch."""

import time
from collections.abc import Callable

import torch

REPLAYS_PER_SAMPLE = 10


def wall_seconds(work: Callable[[], object], repeats: int) -> list[float]:
    """Includes the GPU work that `work` queues. Warming up is left to the caller."""
    samples = []
    for _ in range(repeats):
        _drain()
        start = time.perf_counter()
        work()
        _drain()
        samples.append(time.perf_counter() - start)
    return samples


def graph_microseconds(work: Callable[[], object], repeats: int = 9) -> list[float]:
    """GPU time of `work`, warmed up, captured once and replayed."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    samples = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the host queues what is timed
        start.record()
        for _ in range(REPLAYS_PER_SAMPLE):
            graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / REPLAYS_PER_SAMPLE)
    return samples


def _drain() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
