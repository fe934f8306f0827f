"""The stages time_baseline, time_fused and compare_peers. Each rung belongs to one of them."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec

from drgrpo.bench import floors, ladder
from drgrpo.bench.rungs import BASELINE, FUSED, PEERS, RUNGS, selected
from drgrpo.bench.workloads import WORKLOADS, Workload, qwen_shaped_config
from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.model.loading import load_architecture
from drgrpo.results import Figure, Outcome

log = logging.getLogger(__name__)


def time_baseline(config: Config) -> Outcome:
    outcome = _time(config, BASELINE)
    if not outcome.skipped:
        ceilings = floors.measure_ceilings()
        outcome.details["ceilings"] = asdict(ceilings)
        for rung in outcome.details["rungs"]:
            if rung["system"] == "stock_graph":
                outcome.figures.append(_rollout_floor(config, rung, ceilings))
    return outcome


def time_fused(config: Config) -> Outcome:
    outcome = _time(config, FUSED)
    if not outcome.skipped:
        ceilings = floors.measure_ceilings()
        outcome.details["ceilings"] = asdict(ceilings)
        for name in config.bench.workloads:
            if name in WORKLOADS:
                outcome.figures += _step_floors(WORKLOADS[name], ceilings)
    return outcome


def compare_peers(config: Config) -> Outcome:
    return _time(config, PEERS)


def time_alone(config: Config, names: Sequence[str]) -> None:
    """Measures and logs rungs named RUNG or RUNG:WORKLOAD. Their stages will use the results."""
    pairs = []
    for name in names:
        rung, _, workload = name.partition(":")
        if rung not in RUNGS:
            raise UserError(f"There is no rung {rung!r}: choose from {', '.join(RUNGS)}.")
        served = RUNGS[rung].workloads
        wanted = [each for each in served if each in config.bench.workloads] or served[:1]
        if workload and workload not in served:
            raise UserError(f"{rung} does not run {workload!r}: choose from {', '.join(served)}.")
        if reason := ladder.why_not(config, RUNGS[rung].stage == FUSED) or _absent(rung, config):
            raise UserError(f"Cannot time {rung}: {reason}.")
        pairs += [(rung, each) for each in ([workload] if workload else wanted)]
    jobs = ladder.make_jobs(config, list(dict.fromkeys(pairs)))
    ladder.measure(jobs, config.folder("rungs"), again=True)


def _time(config: Config, stage: str) -> Outcome:
    folder, waiting = config.folder(stage), config.folder("rungs")
    pairs = selected(stage, config.bench)
    absent = {rung: reason for rung, _ in pairs if (reason := _absent(rung, config))}
    skipped = ladder.why_not(config, ours=stage == FUSED)
    jobs, results = [], []
    if not skipped:
        for rung, reason in absent.items():
            log.warning("Skipping %s: %s", rung, reason)
        jobs = ladder.make_jobs(config, [pair for pair in pairs if pair[0] not in absent])
        results = ladder.measure(jobs, waiting)

    folder.mkdir(parents=True, exist_ok=True)
    for rung in RUNGS:
        for stale in folder.glob(f"{rung}-*"):
            stale.unlink()
    for job in jobs:
        (waiting / f"{job.name}.key").unlink()
        for file in waiting.glob(f"{job.name}.*"):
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
            "weights": {job.task.name: "trained" if job.task.model else "random" for job in jobs},
        },
    )


def _absent(rung: str, config: Config) -> str | None:
    if rung == "trl" and not find_spec("trl"):
        return "it is not installed, so run pip install -e '.[trl]' in the checkout"
    if rung == "vllm" and not (config.bench.vllm_python or find_spec("vllm")):
        return "it is not installed, so give it an environment and set bench.vllm_python"
    return None


def _rollout_floor(config: Config, rung: dict, ceilings: floors.Ceilings) -> Figure:
    name = rung["workload"]
    if name in WORKLOADS:
        architecture, workload = qwen_shaped_config(), WORKLOADS[name]
    else:  # finished rows cost nothing, so count the rows that are live in an average step
        architecture = load_architecture(str(config.folder("train") / "model"))
        workload = Workload(name, 1, int(rung["live_rows"]))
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
