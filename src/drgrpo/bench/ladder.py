"""Turns settings into timings, and measures them."""

from collections.abc import Sequence
from pathlib import Path

import torch

from drgrpo.bench import floors, processes, tools
from drgrpo.bench.result import Result
from drgrpo.bench.systems import SYSTEMS, Pair
from drgrpo.bench.timing import Task, Timing
from drgrpo.bench.workloads import WORKLOADS, Workload, exponential_lengths
from drgrpo.config import Config
from drgrpo.config.data import DatasetConfig
from drgrpo.config.load import load_config
from drgrpo.config.update import UpdateConfig
from drgrpo.errors import UserError
from drgrpo.gpu import require_torch_on

RAGGED_CAP = 512
REAL_STEPS, REAL_PROBLEMS = 10, 1024
# What a 24 GB and a 16 GB card leave to PyTorch, with room to spare.
MEMORY_CAP_GIB = {"capped": 20, "tight": 14, "lora_3b": 20}
LORA_RANKS = {"lora_3b": 16, "full_3b": None}
CACHE_GIB = {"long_6": 6, "long_20": 20}


def why_not(config: Config) -> str | None:
    """The reason why nothing can be timed here, if there is one."""
    require_torch_on(config.gpu)
    if not torch.cuda.is_available():
        return "there is no CUDA GPU"
    if torch.cuda.get_device_capability() < (8, 0):
        return "the workloads are in bf16, which this GPU does not have"
    return None


def measure(config: Config, pairs: Sequence[Pair], folder: Path) -> dict[str, Result]:
    timings, ceilings = make_timings(config, pairs), floors.measure_ceilings()
    for timing in timings:
        timing.ceilings = ceilings
        timing.trace = folder / f"{timing.name}.trace.json.gz" if config.bench.traces else None
    folder.mkdir(parents=True, exist_ok=True)
    return processes.run(timings, folder)


def make_timings(config: Config, pairs: Sequence[Pair]) -> list[Timing]:
    tasks = {name: make_task(config, name) for name in {workload for _, workload in pairs}}
    timings = [
        Timing(system=system, task=tasks[name], settings=config.bench) for system, name in pairs
    ]
    for timing in timings:
        least = SYSTEMS[timing.system].least_samples
        timing.least_samples = REAL_STEPS if timing.task.name == "real" else least
    return timings


def make_task(config: Config, name: str) -> Task:
    if name == "ragged":
        return _ragged(config)
    if name == "real":
        return _real(config)
    if name == tools.NAME:
        return tools.make_task(config.bench.tools_model)
    if name in CACHE_GIB:
        long = Workload(name, 16, 8, prompt_tokens=256, new_tokens=8192)
        task = Task.of(long, "Qwen3-1.7B")
        task.lengths, task.cache_gib = exponential_lengths(long, mean=1500), CACHE_GIB[name]
    elif name in LORA_RANKS:
        task = Task.of(Workload(name, 32, 8, new_tokens=320), "Qwen2.5-3B")
        task.update = UpdateConfig(lora_rank=LORA_RANKS[name])
    else:
        task = Task.of(WORKLOADS["wide" if name in ("wide", "capped", "tight") else "small"])
    task.name, task.memory_cap_gib = name, MEMORY_CAP_GIB.get(name)
    if name == "article":
        article = load_config({"preset": "article"})
        task.top_p, task.update = article.rollout.top_p, article.update
    if name in ("capped", "tight"):
        task.new_tokens = load_config({"preset": "gpu"}).rollout.max_new_tokens
    return task


def _real(config: Config) -> Task:
    from drgrpo.data.sources import read_source

    settings, wide = config.bench, WORKLOADS["wide"]
    try:
        problems = read_source(settings.real_data, DatasetConfig()).splits["train"][:REAL_PROBLEMS]
    except UserError as error:
        raise UserError(f"bench.real_data: {error}") from error
    return Task(
        name="real",
        prompts=[],
        problems=[(problem.question, problem.answer) for problem in problems],
        per_step=wide.prompts,
        group_size=wide.group_size,
        new_tokens=320,
        temperature=0.8,
        model=str(Path(settings.real_model).expanduser()),
        update=UpdateConfig(learning_rate=1e-8),  # so that every step samples the start model
    )


def _ragged(config: Config) -> Task:
    # These take seconds to import.
    from drgrpo.data.prepare import load_split
    from drgrpo.data.prompts import encode_prompts
    from drgrpo.model.loading import eos_ids, load_model, load_tokenizer

    folder = str(config.folder("train") / "model")
    if not Path(folder).is_dir():
        raise UserError(f"The ragged workload needs the trained model in {folder}: run `train`.")
    wide, tokenizer = WORKLOADS["wide"], load_tokenizer(folder)
    problems = load_split(config, "validation")[: wide.prompts]
    return Task(
        name="ragged",
        prompts=encode_prompts(problems, tokenizer, config.prompt),
        group_size=wide.group_size,
        new_tokens=RAGGED_CAP,
        eos_ids=list(eos_ids(load_model(folder, device="cpu"), tokenizer)),
        model=folder,
    )
