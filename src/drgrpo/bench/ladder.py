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
from drgrpo.bench.workloads import QWEN_VOCABULARY, WORKLOADS, random_prompts
from drgrpo.config import Config
from drgrpo.config.load import load_config
from drgrpo.errors import UserError
from drgrpo.records import fingerprint

RAGGED_CAP = 512
# What a 24 GB and a 16 GB card leave to PyTorch, with room to spare.
MEMORY_CAP_GIB = {"capped": 20, "tight": 14}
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
    if config.bench.traces:
        for timing in timings:
            timing.trace = config.folder("rungs") / f"{timing.name}.trace.json.gz"
    return timings


def make_task(config: Config, name: str) -> Task:
    if name == "ragged":
        return _ragged(config)
    workload = WORKLOADS[{"article": "small", "capped": "wide", "tight": "wide"}.get(name, name)]
    task = Task(
        name=name,
        prompts=random_prompts(workload, QWEN_VOCABULARY),
        group_size=workload.group_size,
        new_tokens=workload.new_tokens,
    )
    if name == "article":
        article = load_config({"preset": "article"})
        task.top_p, task.update = article.rollout.top_p, article.update
    if name in MEMORY_CAP_GIB:
        task.new_tokens = load_config({"preset": "gpu"}).rollout.max_new_tokens
        task.memory_cap_gib = MEMORY_CAP_GIB[name]
    return task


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
    weights = sorted(Path(timing.task.model).iterdir()) if timing.task.model else []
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
