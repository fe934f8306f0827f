"""The engine's decode step in the shapes of other models, against its floor."""

import gc
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from drgrpo.bench import checks
from drgrpo.bench.floors import BF16_BYTES, decoding_seconds, matrix_weights
from drgrpo.bench.result import Ceilings, Result
from drgrpo.bench.rollouts import begin_profile
from drgrpo.bench.step_profile import profile_step
from drgrpo.bench.timer import timed
from drgrpo.bench.timing import Sample, Task, Timing
from drgrpo.bench.workloads import Workload, shaped_config
from drgrpo.model.loading import default_device
from drgrpo.model.shape import Shape
from drgrpo.rollout import Engine, Rollout
from drgrpo.rollout.backend import needed_variants, require_kernels
from drgrpo.rollout.memory import memory_bytes
from drgrpo_kernels import library
from drgrpo_kernels.build import ensure_all_built

MODELS = (
    "Qwen2.5-0.5B",
    "Qwen3-0.6B",
    "Qwen2.5-1.5B",
    "Qwen2.5-7B",
    "SmolLM2-360M",
    "SmolLM2-1.7B",
)
SIZES = (Workload("16 rows", 2, 8), Workload("64 rows", 8, 8), Workload("512 rows", 32, 16))
CELL_SECONDS = 0.5  # no further rollout starts after this long


def shapes(timing: Timing) -> Result:
    """Each phase makes its own engines, one at a time: together they would fill any card."""
    ceilings, result = timing.ceilings, Result()
    assert ceilings
    cells = [(model, size) for model in MODELS for size in SIZES if _fits(model, size)]
    if torch.cuda.is_available():
        _build_kernels([_shape(model) for model in dict(cells)])

    timing.begin("time")
    rows, samples = zip(*(_time(*cell, ceilings) for cell in cells), strict=True)
    result.tables["shapes"], result.note = list(rows), _table(list(rows))
    print(result.note, flush=True)

    timing.begin("check")
    for (model, size), sample in zip(cells, samples, strict=True):
        _free()
        found = checks.check(Task.of(size, model), sample)
        result.checks |= {f"{name} of {model} at {size.name}": it for name, it in found.items()}
    result.faults = checks.failures(result.checks)

    begin_profile(timing)
    result.tables["shape_profiles"] = [
        {"model": model, **row}
        for model, size in cells
        for row in profile_step(_warm_engine(model, size), _shape(model), size, ceilings)
    ]
    return result


def floor_ms(shape: Shape, size: Workload, ceilings: Ceilings) -> float:
    prompts = torch.full((size.prompts,), size.prompt_tokens)
    lengths = torch.full((size.prompts, size.group_size), size.new_tokens)
    return 1e3 * decoding_seconds(shape, prompts, lengths, ceilings) / size.new_tokens


def _shape(model: str) -> Shape:
    return Shape.of(shaped_config(model))


def _fits(model: str, size: Workload) -> bool:
    """With the model, the engine's copy and the cache, and then with the check's copies."""
    shape = _shape(model)
    weights = sum(matrix_weights(shape).values())
    cache = shape.cache_values_per_token * size.rows * size.new_tokens
    return BF16_BYTES * (2 * weights + max(weights, cache)) < 0.8 * memory_bytes(default_device())


def _build_kernels(shapes: list[Shape]) -> None:
    architecture = library.card().architecture
    ensure_all_built([v for s in shapes for v in needed_variants(s, architecture)], architecture)
    for shape in shapes:
        require_kernels(shape)


def _warm_engine(model: str, size: Workload) -> Callable[[], Rollout]:
    _free()
    task = Task.of(size, model)
    engine = Engine(task.load(), memory_gib=memory_bytes(default_device()) / 2**30)  # no row queues
    request = task.prompts, task.group_size, task.new_tokens
    roll_out = partial(engine.generate, *request, ignore_eos=True)
    roll_out()
    return roll_out


def _time(model: str, size: Workload, ceilings: Ceilings) -> tuple[dict[str, Any], Sample]:
    roll_out = _warm_engine(model, size)
    seconds: list[float] = []
    while sum(seconds) < CELL_SECONDS:
        rollout, wall = timed(roll_out)
        seconds.append(wall)
    samples = [1e3 * each / size.new_tokens for each in seconds]
    took, floor = statistics.median(samples), floor_ms(_shape(model), size, ceilings)
    row = {"model": model, "workload": size.name, "ms_per_step": took, "floor_ms": floor}
    sample = Sample(rollout.tokens, rollout.lengths, rollout.logprobs)
    return row | {"times_floor": took / floor, "samples": samples}, sample


def _table(rows: list[dict[str, Any]]) -> str:
    cell = "{ms_per_step:.2f} ({times_floor:.2f}×)"
    cells = {(row["model"], row["workload"]): cell.format_map(row) for row in rows}
    lines = [["ms per step (× floor)", *(size.name for size in SIZES)]]
    lines += [[m, *(cells.get((m, size.name), "too large") for size in SIZES)] for m in MODELS]
    return "\n".join(f"{name:22}" + "".join(f"{x:>16}" for x in line) for name, *line in lines)


def _free() -> None:
    gc.collect()
    torch.cuda.empty_cache()
