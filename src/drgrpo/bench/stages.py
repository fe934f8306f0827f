"""The four timing stages. Each system belongs to one of them.

`ladder` brings in torch, so it is imported only to measure: a stage whose results are all waiting
takes them and ends.
"""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from drgrpo.bench.due import still_due
from drgrpo.bench.result import Result
from drgrpo.bench.systems import BASELINE, FUSED, MICRO, PEERS, SYSTEMS, Pair, selected
from drgrpo.bench.waiting import Waiting
from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.records.outcome import Outcome

TOGETHER = (MICRO, BASELINE, FUSED)
THEIR_INPUTS = {"prepare_data", "verify_kernels", "train"}
TRAINED = ("ragged", "real")  # the workloads whose weights are not random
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
    from drgrpo.bench import ladder

    pairs = []
    for name in names:
        system, _, workload = name.partition(":")
        if system not in SYSTEMS:
            raise UserError(f"There is no system {system!r}: choose from {', '.join(SYSTEMS)}.")
        served = list(SYSTEMS[system].workloads)
        wanted = [each for each in served if each in config.bench.workloads] or served[:1]
        if workload and workload not in served:
            raise UserError(f"{system} does not run {workload!r}: choose from {', '.join(served)}.")
        stage = SYSTEMS[system].stage
        reason = ladder.why_not(config) or _no_kernels(config, stage) or _absent(system, config)
        if reason:
            raise UserError(f"Cannot time {system}: {reason}.")
        pairs += [Pair(system, each) for each in ([workload] if workload else wanted)]
    pairs = list(dict.fromkeys(pairs))
    Waiting(config).results(pairs, ladder.measure(config, pairs))


def _time(config: Config, stage: str, folder: Path) -> Outcome:
    folder.mkdir(parents=True, exist_ok=True)
    if reason := _no_kernels(config, stage):
        return Outcome(skipped=reason)
    waiting, pairs = Waiting(config), selected(stage, config.bench)
    absent = {system: reason for system, _ in pairs if (reason := _absent(system, config))}
    for system, reason in absent.items():
        log.warning("Skipping %s: %s", system, reason)
    pairs = [pair for pair in pairs if pair.system not in absent]

    errors = {}
    if missing := [pair for pair in pairs if not waiting.has(pair)]:
        from drgrpo.bench import ladder

        if reason := ladder.why_not(config):
            return Outcome(skipped=reason)
        missing += [pair for pair in _coming(config, stage) if not waiting.has(pair)]
        errors = ladder.measure(config, missing)
    results = waiting.results(pairs, errors)
    for pair in pairs:
        waiting.move(pair, folder)

    details = _tables(results)
    if stage != MICRO:
        details["skipped_peers"] = absent
        details["weights"] = {name: "trained" if name in TRAINED else "random" for _, name in pairs}
    if results:
        details["ceilings"] = results[0].model_dump()["ceilings"]
    return Outcome(figures=[f for result in results for f in result.figures], details=details)


def _coming(config: Config, stage: str) -> list[Pair]:
    """What the stages that Snakemake runs next will time. Warming it along costs little."""
    due = still_due(config)
    if stage not in TOGETHER or due & THEIR_INPUTS:
        return []
    others = [each for each in TOGETHER if each in due - {stage} and not _no_kernels(config, each)]
    return [pair for each in others for pair in selected(each, config.bench)]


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


def _no_kernels(config: Config, stage: str) -> str | None:
    if stage in (MICRO, FUSED) and config.kernels != "cute":
        return "kernels=torch leaves no kernel to time"
    return None


def _absent(system: str, config: Config) -> str | None:
    needs = SYSTEMS[system].needs
    if "vllm" in needs and config.bench.vllm_python:
        return None
    if "vllm" in needs and not find_spec("vllm"):
        return "vLLM is not installed, so give it an environment and set bench.vllm_python"
    if "trl" in needs and not find_spec("trl"):
        return "TRL is not installed, so run pip install -e '.[trl]' in the checkout"
    return None
