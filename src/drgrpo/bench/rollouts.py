"""Warms, times, checks and explains a rollout, in the same way for every system."""

import gc
import statistics
from collections.abc import Callable
from functools import partial

import torch

from drgrpo.bench import checks
from drgrpo.bench.floors import floor_figure, queued_seconds, rollout_floor_ms
from drgrpo.bench.result import Result
from drgrpo.bench.stock_graph import StockGraph
from drgrpo.bench.systems import PORTABLE
from drgrpo.bench.timer import timed
from drgrpo.bench.timing import Sample, Sampler, Timing
from drgrpo.bench.workloads import Workload
from drgrpo.errors import UserError
from drgrpo.integration.activity import Activity, gpu_activity
from drgrpo.integration.guard import Compilation, faults, watch_compiler
from drgrpo.model.shape import Shape
from drgrpo.records.outcome import Figure
from drgrpo.rollout import Engine
from drgrpo_kernels import library

BRIEF = (4, 12)  # new tokens of the two short runs that stand in for a slow system's whole rollout
LONG_WARM_UP = 256  # new tokens of the longest row


def stock_graph(timing: Timing) -> Result:
    model = timing.task.load()
    result = measure(timing, lambda: StockGraph(model, timing.task), guarded=True)
    if timing.ceilings and result.explanation:
        # Finished rows cost nothing, so this counts the rows that are live in an average step.
        live = Workload(timing.task.name, 1, int(result.explanation["live_rows"]))
        floor = rollout_floor_ms(model.config, live, timing.ceilings)
        result.figures.append(floor_figure("rollout", live.name, floor, "ms per step"))
    return result


def engine(timing: Timing) -> Result:
    task = timing.task
    check_architecture(timing)

    def build() -> Sampler:
        model = task.load()
        vocab_size, eos_ids = model.config.vocab_size, task.eos_ids or None
        ours = Engine(model, vocab_size=vocab_size, eos_ids=eos_ids, memory_gib=task.cache_gib)
        generate = partial(ours.generate, task.prompts, task.group_size, ignore_eos=not eos_ids)

        def sample(new_tokens: int, seed: int) -> Sample:
            if task.lengths:
                rollout = generate(task.new_tokens, seed=seed, limits=task.limits(new_tokens))
            else:
                rollout = generate(new_tokens, seed=seed)
            return Sample(rollout.tokens, rollout.lengths, rollout.logprobs)

        return sample

    result = measure(timing, build, guarded=True, explained=not task.lengths)
    if task.cache_gib and timing.ceilings:
        prompts = torch.tensor([len(prompt) for prompt in task.prompts])
        lengths = torch.tensor(task.lengths).view(len(prompts), -1)
        shape, cache_bytes = Shape.of(task.architecture()), task.cache_gib * 2**30
        seconds = queued_seconds(shape, prompts, lengths, cache_bytes, timing.ceilings)
        floor = 1e3 * seconds / max(task.lengths)
        result.figures.append(floor_figure("rollout", task.name, floor, "ms per step"))
    return result


def check_architecture(timing: Timing) -> None:
    """A portable system's process has an environment that asks for an older card's kernels."""
    portable = "portable" in timing.system and torch.cuda.is_available()
    if portable and not library.card().architecture.startswith(PORTABLE):
        raise UserError(f"DRGRPO_ARCHITECTURE={PORTABLE} did not choose the kernels.")


def measure(
    timing: Timing,
    build: Callable[[], Sampler],
    *,
    guarded: bool = False,
    brief: bool = False,
    explained: bool = True,
    greedy: Callable[[], Sample] | None = None,
) -> Result:
    """`guarded` systems are meant to stay compiled and in CUDA graphs.

    `brief` ones are warmed and profiled on a few tokens. `greedy` gives a further output to check.
    """
    task = timing.task
    warm_up = BRIEF[1] if brief else LONG_WARM_UP if task.lengths else task.new_tokens
    with watch_compiler() as cold:
        sampler = build()
        for seed in (0, 1):
            sampler(min(warm_up, task.new_tokens), seed)

    timing.begin("time")
    samples: list[Sample] = []
    seconds: list[float] = []
    with watch_compiler() as later:
        while timing.wants_more(seconds):
            sample, wall = timed(partial(sampler, task.new_tokens, len(samples)))
            samples.append(sample)
            seconds.append(wall)
    steps = [int(sample.lengths.max()) for sample in samples]
    per_step = [1e3 * wall / count for wall, count in zip(seconds, steps, strict=True)]
    figure = Figure.median("rollout", task.name, timing.system, "ms per step", per_step)
    result = Result(figures=[figure])
    result.note = f"{int(samples[-1].lengths.sum()) / seconds[-1]:,.0f} tokens/s"
    print(figure, result.note, flush=True)  # into the system's log, in case a later part fails

    timing.begin("check")
    if not explained:
        del sampler  # its cache makes room for the check
        gc.collect()
    result.checks = checks.check(task, samples[-1], greedy() if greedy else None)
    torch.cuda.empty_cache()  # for the checks of other systems

    launches = None
    if explained:
        begin_profile(timing)
        activity = _profile(timing, sampler, brief)
        result.explanation = _explain(figure, cold, later, activity, samples[0], seconds)
        launches = activity.graph_launches if torch.cuda.is_available() else None
    if guarded:
        result.faults += faults(cold, later, launches)
    result.faults += checks.failures(result.checks)
    return result


def begin_profile(timing: Timing) -> None:
    """Starts the profiler while other systems start theirs. It slows launches from then on."""
    gpu_activity(lambda: None)
    timing.begin("profile")


def _profile(timing: Timing, sampler: Sampler, brief: bool) -> Activity:
    """Totals for a whole rollout with seed 0, prefill included."""
    whole = timing.task.new_tokens
    if not brief or whole <= BRIEF[1]:
        return gpu_activity(partial(sampler, whole, 0), timing.trace)
    few, more = BRIEF
    start = gpu_activity(partial(sampler, few, 0))
    end = gpu_activity(partial(sampler, more, 0), timing.trace)
    scale = (whole - few) / (more - few)
    return Activity(*(a + (b - a) * scale for a, b in zip(start, end, strict=True)))


def _explain(
    figure: Figure,
    cold: Compilation,
    later: Compilation,
    activity: Activity,
    sample: Sample,
    seconds: list[float],
) -> dict[str, object]:
    steps = int(sample.lengths.max())
    return {
        "system": figure.system,
        "workload": figure.workload,
        "ms_per_step": figure.value,
        "steps": steps,
        "live_rows": int(sample.lengths.sum()) / steps,
        "kernel_launches": activity.kernel_launches / steps,
        "graph_launches": activity.graph_launches / steps,
        "compiled_graphs": cold.graphs + later.graphs,
        "graph_breaks": cold.graph_breaks + later.graph_breaks,
        "recompilations": len(cold.recompilations + later.recompilations),
        "cuda_graph_skips": cold.cuda_graph_skips + later.cuda_graph_skips,
        # Against the time without the profiler, which slows the host. It also stretches
        # kernels a little, hence the cap.
        "gpu_busy": min(1.0, activity.busy_seconds / statistics.median(seconds)),
    }
