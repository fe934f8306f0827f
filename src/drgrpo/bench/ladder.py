"""Turns settings into timings, and measures those that have no result waiting.

Results wait in results/<run>/rungs/ until their stage has succeeded and taken them. So a failed
stage measures only what is missing when it runs again, and a forced rerun measures everything.
"""

import hashlib
import logging
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from drgrpo.bench import floors, processes
from drgrpo.bench.systems import SYSTEMS, entries
from drgrpo.bench.timing import Result, Task, Timing
from drgrpo.bench.workloads import WORKLOADS, Workload
from drgrpo.config import Config
from drgrpo.config.data import DatasetConfig
from drgrpo.config.load import load_config
from drgrpo.config.update import UpdateConfig
from drgrpo.errors import UserError
from drgrpo.records import fingerprint

RAGGED_CAP = 512
REAL_STEPS, REAL_PROBLEMS = 10, 1024
# What a 24 GB and a 16 GB card leave to PyTorch, with room to spare.
MEMORY_CAP_GIB = {"capped": 20, "tight": 14, "lora_3b": 20}
log = logging.getLogger(__name__)


def why_not(config: Config, ours: bool) -> str | None:
    """The reason why nothing can be timed here, if there is one."""
    if not torch.cuda.is_available():
        return "there is no CUDA GPU"
    if torch.cuda.get_device_capability() < (8, 0):
        return "the workloads are in bf16, which this GPU does not have"
    if ours and config.kernels != "cute":
        return "kernels=torch leaves no kernel to time"
    return None


def make_timings(config: Config, pairs: Sequence[tuple[str, str]]) -> list[Timing]:
    tasks = {name: make_task(config, name) for name in {workload for _, workload in pairs}}
    timings = [
        Timing(system=system, task=tasks[name], settings=config.bench) for system, name in pairs
    ]
    for timing in timings:
        least = SYSTEMS[timing.system].least_samples
        timing.least_samples = REAL_STEPS if timing.task.problems else least
        if config.bench.traces:
            timing.trace = config.folder("rungs") / f"{timing.name}.trace.json.gz"
    return timings


def make_task(config: Config, name: str) -> Task:
    if name == "ragged":
        return _ragged(config)
    if name == "real":
        return _real(config)
    if name == "lora_3b":
        task = Task.of(Workload(name, 32, 8, new_tokens=320), "Qwen2.5-3B")
        task.update = UpdateConfig(lora_rank=16)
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


def measure(
    timings: Sequence[Timing], folder: Path, again: bool = False, besides: Sequence[Timing] = ()
) -> list[Result]:
    """One result for each timing, or a UserError that names every system that failed, and why.

    If any has to be measured, so are those `besides`. Their failures are left to their own stages.
    """
    folder.mkdir(parents=True, exist_ok=True)
    machine = _machine()

    def is_waiting(timing: Timing) -> bool:
        result, key = _read(folder, timing), folder / f"{timing.name}.key"
        return bool(result and not result.faults and key.exists()) and (
            key.read_text() == _key(timing, machine)
        )

    missing = [timing for timing in timings if again or not is_waiting(timing)]
    errors = {}
    if missing:
        missing += [timing for timing in besides if not is_waiting(timing)]
        ceilings = floors.measure_ceilings()
        for timing in missing:
            timing.ceilings = ceilings
            for stale in folder.glob(f"{timing.name}.*"):
                stale.unlink()
            (folder / f"{timing.name}.key").write_text(_key(timing, machine))
        failed = processes.run(missing, folder)
        errors = {timing.name: failed[timing.name] for timing in timings if timing.name in failed}

    results = {timing.name: result for timing in timings if (result := _read(folder, timing))}
    for name, result in results.items():
        log.info("%s: %s", name, result.summary())
    errors |= {name: "; ".join(result.faults) for name, result in results.items() if result.faults}
    if errors:
        causes = " | ".join(f"{name}: {cause}" for name, cause in errors.items())
        raise UserError(f"{causes} (logs and the other systems' results are kept in {folder})")
    return list(results.values())


def _read(folder: Path, timing: Timing) -> Result | None:
    """A file from another version is only a result that has to be measured again."""
    try:
        return Result.model_validate_json((folder / f"{timing.name}.json").read_text())
    except (FileNotFoundError, ValueError):
        return None


def _key(timing: Timing, machine: str) -> str:
    weights = sorted(Path(timing.task.model).glob("*")) if timing.task.model else []
    work = timing.model_dump_json(include={"system", "task", "trace"})
    code = fingerprint.of_code(*entries(SYSTEMS[timing.system].stage))
    facts = (
        code,
        machine,
        work,
        timing.settings.repeats,
        [file.stat().st_mtime_ns for file in weights],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _machine() -> str:
    card = torch.cuda.get_device_properties().uuid if torch.cuda.is_available() else None
    return f"{card} {version('torch')} {version('transformers')}"
