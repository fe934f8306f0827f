"""The four timing stages. Each system belongs to one of them.

Their own process imports no model code, so that the systems' processes start at once.
"""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from drgrpo.bench import ladder
from drgrpo.bench.due import still_due
from drgrpo.bench.systems import BASELINE, FUSED, MICRO, PEERS, SYSTEMS, selected
from drgrpo.bench.timing import Result, Timing
from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.records.outcome import Outcome

TOGETHER = (MICRO, BASELINE, FUSED)
THEIR_INPUTS = {"prepare_data", "verify_kernels", "train"}
log = logging.getLogger(__name__)


def microbench(config: Config, folder: Path) -> Outcome:
    return _time(config, MICRO, folder)


def time_baseline(config: Config, folder: Path) -> Outcome:
    return _time(config, BASELINE, folder)


def time_fused(config: Config, folder: Path) -> Outcome:
    return _time(config, FUSED, folder)


def compare_peers(config: Config, folder: Path) -> Outcome:
    return _time(config, PEERS, folder)


def time_alone(config: Config, names: Sequence[str]) -> None:
    """Measures and logs systems named SYSTEM or SYSTEM:WORKLOAD, for their stages to take."""
    pairs = []
    for name in names:
        system, _, workload = name.partition(":")
        if system not in SYSTEMS:
            raise UserError(f"There is no system {system!r}: choose from {', '.join(SYSTEMS)}.")
        served = list(SYSTEMS[system].workloads)
        wanted = [each for each in served if each in config.bench.workloads] or served[:1]
        if workload and workload not in served:
            raise UserError(f"{system} does not run {workload!r}: choose from {', '.join(served)}.")
        if reason := _why_not(config, SYSTEMS[system].stage) or _absent(system, config):
            raise UserError(f"Cannot time {system}: {reason}.")
        pairs += [(system, each) for each in ([workload] if workload else wanted)]
    timings = ladder.make_timings(config, list(dict.fromkeys(pairs)))
    ladder.measure(timings, config.folder("rungs"), again=True)


def _time(config: Config, stage: str, folder: Path) -> Outcome:
    folder.mkdir(parents=True, exist_ok=True)
    if reason := _why_not(config, stage):
        return Outcome(skipped=reason)
    waiting, pairs = config.folder("rungs"), selected(stage, config.bench)
    absent = {system: reason for system, _ in pairs if (reason := _absent(system, config))}
    for system, reason in absent.items():
        log.warning("Skipping %s: %s", system, reason)
    timings = ladder.make_timings(config, [pair for pair in pairs if pair[0] not in absent])
    results = ladder.measure(timings, waiting, besides=_coming(config, stage))

    for timing in timings:
        (waiting / f"{timing.name}.key").unlink()
        for file in waiting.glob(f"{timing.name}.*"):
            file.replace(folder / file.name)
    details = _tables(results)
    if stage != MICRO:
        details["skipped_peers"] = absent
        details["weights"] = {t.task.name: "trained" if t.task.model else "random" for t in timings}
    if results:
        details["ceilings"] = results[0].model_dump()["ceilings"]
    return Outcome(figures=[f for result in results for f in result.figures], details=details)


def _coming(config: Config, stage: str) -> list[Timing]:
    """The timings of the stages that Snakemake runs next. Warming them along costs little."""
    due = still_due(config)
    if stage not in TOGETHER or due & THEIR_INPUTS:
        return []
    others = [each for each in TOGETHER if each in due - {stage} and not _why_not(config, each)]
    return ladder.make_timings(config, [p for each in others for p in selected(each, config.bench)])


def _tables(results: Sequence[Result]) -> dict[str, Any]:
    tables: dict[str, list[dict[str, Any]]] = {"rungs": [], "phases": []}
    for result in results:
        if result.explanation:
            tables["rungs"].append(result.explanation | {"startup_seconds": result.startup_seconds})
        if result.phases:
            tables["phases"].append(result.phases)
        for name, rows in result.tables.items():
            tables.setdefault(name, []).extend(rows)
    return tables


def _why_not(config: Config, stage: str) -> str | None:
    return ladder.why_not(config, ours=stage in (MICRO, FUSED))


def _absent(system: str, config: Config) -> str | None:
    needs = SYSTEMS[system].needs
    if "vllm" in needs and config.bench.vllm_python:
        return None
    if "vllm" in needs and not find_spec("vllm"):
        return "vLLM is not installed, so give it an environment and set bench.vllm_python"
    if "trl" in needs and not find_spec("trl"):
        return "TRL is not installed, so run pip install -e '.[trl]' in the checkout"
    return None
