"""The two clocks: the wall for whole timings, and graph replay for kernels too short to launch."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

from drgrpo_kernels.capture import capture, side_stream

REPLAYS_PER_SAMPLE = 10
T = TypeVar("T")


def clock() -> float:
    """Seconds, read once the GPU has finished what is queued."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """What `work` returns, and its seconds. Warming up is left to the caller."""
    started = clock()
    return work(), clock() - started


def graph_microseconds(work: Callable[[], object], repeats: int = 9) -> list[float]:
    """GPU time of `work`, warmed up, captured once and replayed."""
    with side_stream():
        work()
    graph, _ = capture(work)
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
