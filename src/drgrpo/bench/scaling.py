"""How a rollout's time and memory grow with ten times the rows, and ten times the length."""

import gc
from dataclasses import asdict, replace
from typing import Any

import torch

from drgrpo.bench.result import Result
from drgrpo.bench.timer import wall_seconds
from drgrpo.bench.timing import Timing
from drgrpo.bench.workloads import WORKLOADS, Workload, random_prompts
from drgrpo.rollout import Engine

FACTOR = 10


def scaling(timing: Timing) -> Result:
    model, base = timing.task.load(), WORKLOADS[timing.task.name]
    more_rows = replace(base, name="rows", prompts=FACTOR * base.prompts)
    longer = replace(base, name="length", new_tokens=FACTOR * base.new_tokens)
    _measure(model, base)  # loads the kernels
    timing.begin("time")
    return Result(tables={"scaling": [_measure(model, each) for each in (base, more_rows, longer)]})


def _measure(model: Any, workload: Workload) -> dict[str, Any]:
    """One first call of a new engine, so that allocating and capturing count too."""
    gc.collect()  # the engine before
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
