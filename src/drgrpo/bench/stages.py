"""The four timing stages. Each system belongs to one of them."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from drgrpo.bench import ladder
from drgrpo.bench.result import Result
from drgrpo.bench.systems import BASELINE, FUSED, MICRO, PEERS, SYSTEMS, Pair, selected
from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.records.outcome import Outcome

TRAINED = ("ragged", "real", "tools")  # the workloads whose weights are not random
log = logging.getLogger(__name__)


def microbench(config: Config, folder: Path) -> Outcome:
    return _time(config, MICRO, folder)


def time_baseline(config: Config, folder: Path) -> Outcome:
    return _time(config, BASELINE, folder)


def time_fused(config: Config, folder: Path) -> Outcome:
    return _time(config, FUSED, folder)


def compare_peers(config: Config, folder: Path) -> Outcome:
    return _time(config, PEERS, folder)


def time_alone(config: Config, names: Sequence[str]) -> dict[str, Result]:
    """Measures and logs systems named SYSTEM or SYSTEM:WORKLOAD. It changes no stage."""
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
    return _measure(config, list(dict.fromkeys(pairs)), config.folder("logs") / "time")


def _time(config: Config, stage: str, folder: Path) -> Outcome:
    if reason := _no_kernels(config, stage) or ladder.why_not(config):
        return Outcome(skipped=reason)
    pairs = selected(stage, config.bench)
    absent = {system: reason for system, _ in pairs if (reason := _absent(system, config))}
    for system, reason in absent.items():
        log.warning("Skipping %s: %s", system, reason)
    pairs = [pair for pair in pairs if pair.system not in absent]
    results = list(_measure(config, pairs, folder).values())

    details = _tables(results)
    details["skipped_timings"] = [
        pair._asdict() | {"reason": result.skipped}
        for pair, result in zip(pairs, results, strict=True)
        if result.skipped
    ]
    if stage != MICRO:
        details["skipped_peers"] = absent
        details["weights"] = {name: "trained" if name in TRAINED else "random" for _, name in pairs}
    if timed := [result for result in results if not result.skipped]:
        details["ceilings"] = timed[0].model_dump()["ceilings"]
    return Outcome(figures=[f for result in results for f in result.figures], details=details)


def _measure(config: Config, pairs: Sequence[Pair], folder: Path) -> dict[str, Result]:
    results = ladder.measure(config, pairs, folder)
    for name, result in results.items():
        if result.skipped:
            log.warning("Skipping %s: %s", name, result.skipped)
        elif result.seconds:
            log.info("%s: %s", name, result.summary())
    if causes := [f"{name}: {fault}" for name, it in results.items() for fault in it.faults]:
        raise UserError(f"{' | '.join(causes)} (the logs are in {folder})")
    return results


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


def _absent(name: str, config: Config) -> str | None:
    system = SYSTEMS[name]
    if system.uses_vllm and config.bench.vllm_python:
        return None
    if system.uses_vllm and not find_spec("vllm"):
        return "vLLM is not installed, so give it an environment and set bench.vllm_python"
    if "trl" in system.needs and not find_spec("trl"):
        return "TRL is not installed, so run pip install -e '.[trl]' in the checkout"
    return None
