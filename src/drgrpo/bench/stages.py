"""The stages time_baseline, time_fused and compare_peers. Each system belongs to one of them."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from drgrpo.bench import floors, ladder
from drgrpo.bench.systems import BASELINE, FUSED, PEERS, SYSTEMS, selected
from drgrpo.bench.workloads import WORKLOADS, Workload, qwen_shaped_config
from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.model.loading import load_architecture
from drgrpo.records.outcome import Figure, Outcome

log = logging.getLogger(__name__)


def time_baseline(config: Config, folder: Path) -> Outcome:
    outcome = _time(config, BASELINE, folder)
    if not outcome.skipped:
        ceilings = floors.measure_ceilings()
        outcome.details["ceilings"] = asdict(ceilings)
        for system in outcome.details["rungs"]:
            if system["system"] == "stock_graph":
                outcome.figures.append(_rollout_floor(config, system, ceilings))
    return outcome


def time_fused(config: Config, folder: Path) -> Outcome:
    outcome = _time(config, FUSED, folder)
    if not outcome.skipped:
        ceilings = floors.measure_ceilings()
        outcome.details["ceilings"] = asdict(ceilings)
        for name in config.bench.workloads:
            if name in WORKLOADS:
                outcome.figures += _step_floors(WORKLOADS[name], ceilings)
    return outcome


def compare_peers(config: Config, folder: Path) -> Outcome:
    return _time(config, PEERS, folder)


def time_alone(config: Config, names: Sequence[str]) -> None:
    """Measures and logs systems named SYSTEM or SYSTEM:WORKLOAD, for their stages to take."""
    pairs = []
    for name in names:
        system, _, workload = name.partition(":")
        if system not in SYSTEMS:
            raise UserError(f"There is no system {system!r}: choose from {', '.join(SYSTEMS)}.")
        served = SYSTEMS[system].workloads
        wanted = [each for each in served if each in config.bench.workloads] or served[:1]
        if workload and workload not in served:
            raise UserError(f"{system} does not run {workload!r}: choose from {', '.join(served)}.")
        if reason := ladder.why_not(config, SYSTEMS[system].stage == FUSED) or _absent(
            system, config
        ):
            raise UserError(f"Cannot time {system}: {reason}.")
        pairs += [(system, each) for each in ([workload] if workload else wanted)]
    timings = ladder.make_timings(config, list(dict.fromkeys(pairs)))
    ladder.measure(timings, config.folder("rungs"), again=True)


def _time(config: Config, stage: str, folder: Path) -> Outcome:
    waiting = config.folder("rungs")
    pairs = selected(stage, config.bench)
    absent = {system: reason for system, _ in pairs if (reason := _absent(system, config))}
    skipped = ladder.why_not(config, ours=stage == FUSED)
    timings, results = [], []
    if not skipped:
        for system, reason in absent.items():
            log.warning("Skipping %s: %s", system, reason)
        timings = ladder.make_timings(config, [pair for pair in pairs if pair[0] not in absent])
        results = ladder.measure(timings, waiting)

    folder.mkdir(parents=True, exist_ok=True)
    for timing in timings:
        (waiting / f"{timing.name}.key").unlink()
        for file in waiting.glob(f"{timing.name}.*"):
            file.replace(folder / file.name)
    if skipped:
        return Outcome(skipped=skipped)
    return Outcome(
        figures=[figure for result in results for figure in result.figures],
        details={
            "rungs": [
                result.explanation | {"startup_seconds": result.startup_seconds}
                for result in results
                if result.explanation
            ],
            "phases": [result.phases for result in results if result.phases],
            "skipped_peers": absent,
            "weights": {
                timing.task.name: "trained" if timing.task.model else "random" for timing in timings
            },
        },
    )


def _absent(system: str, config: Config) -> str | None:
    if system == "trl" and not find_spec("trl"):
        return "it is not installed, so run pip install -e '.[trl]' in the checkout"
    if system == "vllm" and not (config.bench.vllm_python or find_spec("vllm")):
        return "it is not installed, so give it an environment and set bench.vllm_python"
    return None


def _rollout_floor(config: Config, system: dict, ceilings: floors.Ceilings) -> Figure:
    name = system["workload"]
    if name in WORKLOADS:
        architecture, workload = qwen_shaped_config(), WORKLOADS[name]
    else:  # finished rows cost nothing, so count the rows that are live in an average step
        architecture = load_architecture(str(config.folder("train") / "model"))
        workload = Workload(name, 1, int(system["live_rows"]))
    floor = floors.rollout_floor_ms(architecture, workload, ceilings)
    return Figure(measure="rollout", workload=name, system="floor", value=floor, unit="ms per step")


def _step_floors(workload: Workload, ceilings: floors.Ceilings) -> list[Figure]:
    update = floors.update_floor_seconds(qwen_shaped_config(), workload, ceilings)
    step_ms = floors.rollout_floor_ms(qwen_shaped_config(), workload, ceilings)
    seconds = {"update": update, "train_step": update + step_ms * workload.new_tokens / 1e3}
    return [
        Figure(measure=measure, workload=workload.name, system="floor", value=value, unit="s")
        for measure, value in seconds.items()
    ]
