"""How a rollout's time and memory grow with ten times the rows, and ten times the length."""

import gc
from dataclasses import asdict, replace
from typing import Any

import torch

from drgrpo.bench.result import Result
from drgrpo.bench.timer import timed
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
    request = prompts, workload.group_size, workload.new_tokens
    rollout, seconds = timed(lambda: engine.generate(*request, ignore_eos=True))
    peak = (torch.cuda.max_memory_allocated() - held) / 2**30
    tokens = int(rollout.lengths.sum())
    return asdict(workload) | {"tokens": tokens, "seconds": seconds, "gib": peak}
