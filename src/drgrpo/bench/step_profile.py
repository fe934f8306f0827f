"""Where a decode step's GPU time goes, averaged over a real rollout."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from drgrpo.bench.floors import BF16_BYTES, attention_bytes, matrix_weights
from drgrpo.bench.result import Ceilings
from drgrpo.bench.workloads import Workload
from drgrpo.model.shape import Shape

LAST_KERNEL = "draw_token"
ROLES = {
    "decode_attention": "attention",
    "merge_pieces": "attention",
    "rms_norm": "rms_norm",
    "swiglu": "swiglu",
    "summarise_logits": "sampling",
    LAST_KERNEL: "sampling",
}
LAYER_PRODUCTS = ("qkv", "out", "gate_up", "down")
PRODUCT = re.compile("_linear|nvjet|gemm", re.IGNORECASE)


def profile_step(
    roll_out: Callable[[], object], shape: Shape, workload: Workload, ceilings: Ceilings
) -> list[dict[str, Any]]:
    """`roll_out` runs the workload on a warm engine."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        roll_out()
    events: Any = profiler.profiler
    kernels = [
        (event.start_ns(), event.end_ns(), event.name())
        for event in events.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
    ]
    floors = _floors(shape, workload, ceilings)
    return [
        {"workload": workload.name, **row, "floor_microseconds": floors.get(row["kernel"])}
        for row in attribute(kernels, shape.layers)
    ]


def attribute(kernels: list[tuple[int, int, str]], layers: int) -> list[dict[str, Any]]:
    """Per step, from (start, end, name) in ns. The first step, which follows prefill, is left out.

    Launches overlap, so a kernel is charged from the end of the one before it to its own end.
    The charges add up to the step.
    """
    kernels = sorted(kernels, key=lambda kernel: kernel[1])
    ends = [index for index, kernel in enumerate(kernels) if LAST_KERNEL in kernel[2]]
    steps, kernels = len(ends) - 1, kernels[ends[0] : ends[-1] + 1]
    roles = list(_roles([name for _, _, name in kernels[1:]], layers))
    nanoseconds: dict[str, int] = defaultdict(int)
    for role, before, kernel in zip(roles, kernels, kernels[1:], strict=False):
        nanoseconds[role] += kernel[1] - before[1]
    return [
        {"kernel": role, "launches": count / steps, "microseconds": nanoseconds[role] / steps / 1e3}
        for role, count in Counter(roles).items()
    ]


def _roles(names: list[str], layers: int) -> Iterator[str]:
    """cuBLAS's names say nothing of their use, so products are told apart by their order."""
    products = [*LAYER_PRODUCTS * layers, "head"]
    seen, role = 0, "other"
    for name in names:
        if "splitKreduce" in name:
            pass  # the second half of the product before it
        elif PRODUCT.search(name):
            role, seen = products[seen % len(products)], seen + 1
        else:
            role = next((role for part, role in ROLES.items() if part in name), "other")
        yield role


def _floors(shape: Shape, workload: Workload, ceilings: Ceilings) -> dict[str, float]:
    seconds = {
        name: ceilings.seconds(weights * BF16_BYTES, 2 * weights * workload.rows)
        for name, weights in matrix_weights(shape).items()
    }
    cached = shape.layers * attention_bytes(shape, workload, workload.new_tokens / 2)
    seconds["attention"] = ceilings.seconds(cached)
    seconds["sampling"] = ceilings.seconds(workload.rows * shape.vocab_rows * BF16_BYTES)
    return {name: value * 1e6 for name, value in seconds.items()}
