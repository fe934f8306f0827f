"""Every system that is timed: where its code is, which stage times it, and on what."""

from typing import NamedTuple

from drgrpo.config.bench import BenchConfig

FIXED = ("small", "wide")
EVERY = (*FIXED, "ragged")
STEPS = (*FIXED, "capped", "tight")
BASELINE, FUSED, PEERS = "time_baseline", "time_fused", "compare_peers"


class Rung(NamedTuple):
    stage: str
    prepare: str  # module:function in this package; takes a Job, warms up and returns a Measure
    workloads: tuple[str, ...] = FIXED
    short: tuple[str, ...] = ()  # its workloads in the short ladder
    gib: tuple[int, int] = (3, 10)  # the GPU memory to leave it, for few rows and for many


RUNGS = {
    "generate": Rung(BASELINE, "generate_rungs:plain"),
    "generate_torch_compile": Rung(BASELINE, "generate_rungs:torch_compile"),
    "generate_gpu_inputs": Rung(BASELINE, "generate_rungs:gpu_inputs"),
    "generate_static": Rung(BASELINE, "generate_rungs:static"),
    "generate_compiled": Rung(BASELINE, "generate_rungs:compiled"),
    "generate_kernel_naive": Rung(FUSED, "generate_rungs:kernel_naive"),
    "generate_kernel_op": Rung(FUSED, "generate_rungs:kernel_op"),
    "stock_graph": Rung(BASELINE, "rollouts:stock_graph", EVERY, EVERY, (4, 10)),
    "drgrpo": Rung(FUSED, "rollouts:engine", EVERY, EVERY, (4, 10)),
    "plain_step": Rung(BASELINE, "plain_step:plain_step", ("article",), gib=(22, 22)),
    "drgrpo_step": Rung(FUSED, "steps:drgrpo_step", (*STEPS, "article"), STEPS, (18, 30)),
    "vllm": Rung(PEERS, "peers:vllm", EVERY, EVERY, (12, 20)),
    "generate_batch": Rung(PEERS, "peers:generate_batch", FIXED, FIXED, (8, 16)),
    "trl": Rung(PEERS, "trl_step:trl_step", FIXED, FIXED, (24, 48)),
}


def selected(stage: str, settings: BenchConfig) -> list[tuple[str, str]]:
    """The stage's (rung, workload) pairs. `article` has the lengths of `small`, and follows it."""
    wanted = {*settings.workloads, *(["article"] if "small" in settings.workloads else [])}
    return [
        (name, workload)
        for name, rung in RUNGS.items()
        if rung.stage == stage and (stage != PEERS or name in settings.peers)
        for workload in (rung.workloads if settings.ladder == "full" else rung.short)
        if workload in wanted
    ]
