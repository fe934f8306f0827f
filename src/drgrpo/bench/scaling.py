"""How a rollout's time and memory grow with ten times the rows, and ten times the length."""

from dataclasses import asdict, replace
from typing import Any

import torch

from drgrpo.bench.timer import wall_seconds
from drgrpo.bench.workloads import Workload, random_prompts
from drgrpo.rollout import Engine

FACTOR = 10


def measure_scaling(model: Any, base: Workload) -> list[dict[str, Any]]:
    more_rows = replace(base, name="rows", prompts=FACTOR * base.prompts)
    longer = replace(base, name="length", new_tokens=FACTOR * base.new_tokens)
    return [_measure(model, workload) for workload in (base, more_rows, longer)]


def _measure(model: Any, workload: Workload) -> dict[str, Any]:
    """One first call of a new engine, so that allocating and capturing count too."""
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    engine, prompts = Engine(model), random_prompts(workload, model.config.vocab_size)
    lengths = []

    def roll_out() -> None:
        rollout = engine.generate(
            prompts, workload.group_size, workload.new_tokens, ignore_eos=True
        )
        lengths.append(rollout.lengths)

    (seconds,) = wall_seconds(roll_out, 1)
    peak = (torch.cuda.max_memory_allocated() - held) / 2**30
    return asdict(workload) | {"tokens": int(lengths[0].sum()), "seconds": seconds, "gib": peak}
