"""What the GPU did during a call, as the profiler saw it."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


class Activity(NamedTuple):
    kernel_launches: float  # made one by one by the host, so outside any CUDA graph
    graph_launches: float
    busy_seconds: float


def gpu_activity(call: Callable[[], object], trace: Path | None = None) -> Activity:
    """Runs `call` once. `trace` names a file for Perfetto, which then also shows the host's ops."""
    on_gpu = torch.cuda.is_available()
    watched = [ProfilerActivity.CUDA] if on_gpu else []
    if trace or not on_gpu:
        watched.append(ProfilerActivity.CPU)
    with profile(activities=watched) as session:
        call()
        if on_gpu:
            torch.cuda.synchronize()

    kernels, graphs, spans = 0, 0, []
    # The raw events: turning them into session.events() takes seconds for a whole rollout.
    for event in session.profiler.kineto_results.events():
        name = event.name()
        if event.device_type() == DeviceType.CUDA:
            if not event.is_user_annotation():
                spans.append((event.start_ns(), event.start_ns() + event.duration_ns()))
        elif name.startswith(("cudaGraphLaunch", "cuGraphLaunch")):
            graphs += 1
        elif name.startswith(("cudaLaunch", "cuLaunch")):
            kernels += 1
    if trace:
        session.export_chrome_trace(str(trace))
    return Activity(kernels, graphs, covered(spans) / 1e9)


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """The length of the union of spans: kernels that overlap count once."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
