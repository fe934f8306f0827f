"""Every system that is timed: where its code is, which stage times it, and on what."""

from typing import NamedTuple

from drgrpo.config.bench import BenchConfig

ARTICLES = ("small",)  # the size at which the article made its findings
FIXED = ("small", "wide")
EVERY = (*FIXED, "ragged")
STEPS = (*FIXED, "capped", "tight")
BASELINE, FUSED, PEERS = "time_baseline", "time_fused", "compare_peers"


class System(NamedTuple):
    stage: str
    prepare: str  # module:function in this package; takes a Timing, warms up and returns a Measure
    workloads: tuple[str, ...] = FIXED
    short: tuple[str, ...] = ()  # its workloads in the short ladder
    gib: tuple[int, int] = (3, 10)  # the GPU memory to leave it, for few rows and for many


SYSTEMS = {
    "generate": System(BASELINE, "generate_systems:plain", short=ARTICLES),
    "generate_torch_compile": System(BASELINE, "generate_systems:torch_compile"),
    "generate_gpu_inputs": System(BASELINE, "generate_systems:gpu_inputs"),
    "generate_static": System(BASELINE, "generate_systems:static"),
    "generate_compiled": System(BASELINE, "generate_systems:compiled", short=ARTICLES),
    "generate_kernel_naive": System(FUSED, "generate_systems:kernel_naive", short=ARTICLES),
    "generate_kernel_op": System(FUSED, "generate_systems:kernel_op", short=ARTICLES),
    "stock_graph": System(BASELINE, "rollouts:stock_graph", EVERY, EVERY, (4, 10)),
    "drgrpo": System(FUSED, "rollouts:engine", EVERY, EVERY, (4, 10)),
    "plain_step": System(BASELINE, "plain_step:plain_step", ("article",), gib=(22, 22)),
    "drgrpo_step": System(FUSED, "steps:drgrpo_step", (*STEPS, "article"), STEPS, (18, 30)),
    "vllm": System(PEERS, "peers:vllm", EVERY, EVERY, (12, 20)),
    "generate_batch": System(PEERS, "peers:generate_batch", FIXED, FIXED, (8, 16)),
    "trl": System(PEERS, "trl_step:trl_step", FIXED, FIXED, (24, 48)),
}


def entries(stage: str) -> tuple[str, ...]:
    """The functions that the stage's processes run."""
    own = (system.prepare for system in SYSTEMS.values() if system.stage == stage)
    return tuple(f"drgrpo.bench.{function}" for function in ("worker:main", *own))


def selected(stage: str, settings: BenchConfig) -> list[tuple[str, str]]:
    """The stage's (system, workload) pairs. `article` is timed whenever `small` is."""
    wanted = {*settings.workloads, *(["article"] if "small" in settings.workloads else [])}
    return [
        (name, workload)
        for name, system in SYSTEMS.items()
        if system.stage == stage and (stage != PEERS or name in settings.peers)
        for workload in (system.workloads if settings.ladder == "full" else system.short)
        if workload in wanted
    ]
