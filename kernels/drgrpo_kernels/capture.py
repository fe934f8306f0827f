"""The one way in which CUDA graphs are captured."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@contextmanager
def side_stream() -> Iterator[None]:
    """In order with the current stream, which cannot be captured. Do work here once before
    capturing it: that loads its libraries and makes cuBLAS's workspace, as no capture may."""
    current = torch.cuda.current_stream()
    stream = _stream(current.device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


def capture(work: Callable[[], T], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, T]:
    """Not torch.cuda.graph, which waits for the GPU and empties the allocator's cache each time."""
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    with side_stream():
        gc.disable()  # collecting an old graph in mid-capture would spoil this one
        try:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            return graph, work()
        finally:
            if collecting:
                gc.enable()
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
