"""Every system that is timed: where its code is, which stage times it, and on what.

The first six follow "Making Dr GRPO go brrr".

    generate                a growing cache, with the inputs copied to the GPU for each call
    generate_torch_compile  the same on torch.compile(model), whose `generate` is not compiled
    generate_gpu_inputs     the same with the inputs kept on the GPU
    generate_static         a static cache, reused between calls, with compilation off
    generate_compiled       the same with it on, so transformers replays CUDA graphs
    generate_kernel_naive   our kernel in that step as a raw launch, which breaks the graph
    generate_kernel_op      the same code calling the custom op: `use_fused_attention`
    stock_graph             plain PyTorch with a compiled layer and one CUDA graph a step
    drgrpo                  the engine, its weight refresh included
    drgrpo_portable         the engine on the kernels that sm_80 to sm_89 get
    plain_step              a training step with `generate`, bf16 weights and whole logits
    drgrpo_step             our training step on random weights
    drgrpo_portable_step    the same on the older cards' kernels, with the peer drgrpo_portable
    drgrpo_trainer          the training loop's own step
    vllm                    offline, with its prefix cache emptied between rollouts
    generate_batch          transformers' continuous batching, which takes minutes on SDPA
    trl                     GRPOTrainer, generating through transformers
    trl_vllm                with vLLM in colocate mode: no sleep mode or importance correction
    trl_drgrpo              with our engine as its rollout_func

The `article` workload is `small` with the `article` preset's top-p, epochs and KL.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from drgrpo.config.bench import BenchConfig

MICRO, BASELINE, FUSED, PEERS = "microbench", "time_baseline", "time_fused", "compare_peers"
ARTICLE_SIZE = ("small",)  # the size at which the article made its findings
# Workloads, each with the GiB of GPU memory to leave for it.
GENERATE = {"small": 3, "wide": 10}
ROLLOUT = {"small": 4, "wide": 10, "ragged": 10}
LONG = {"long_6": 26, "long_20": 40}
ENGINE = ROLLOUT | LONG
STEP = {"small": 16, "wide": 42, "capped": 21, "tight": 15, "lora_3b": 21, "full_3b": 138}
KERNELS = {"small": 4, "wide": 12}
OLDER = {"small": 4, "wide": 10}
VLLM = {"small": 12, "wide": 20, "ragged": 20} | LONG
BATCH = {"small": 8, "wide": 16}
TRL = {"small": 20, "wide": 52}
TRL_VLLM = {"small": 24, "wide": 56, "real": 74, "tools": 74}
REAL = {"real": 46, "tools": 32}

PORTABLE = "sm_86"
AS_OLDER = {"DRGRPO_ARCHITECTURE": PORTABLE}
FOR_VLLM = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # used only for top-k and top-p, and compiles with nvcc
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
# Micro-batches of ever new lengths would otherwise hoard the memory left for other systems.
FOR_TRL = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


class System(NamedTuple):
    stage: str
    function: str  # module:function in this package; takes a Timing and returns a Result
    workloads: dict[str, int] = GENERATE
    short: Collection[str] = ()  # its workloads in the short ladder
    needs: tuple[str, ...] = ()  # optional packages
    environment: Mapping[str, str] = {}
    least_samples: int = 1

    @property
    def uses_vllm(self) -> bool:
        return "vllm" in self.needs


class Pair(NamedTuple):
    system: str
    workload: str

    @property
    def name(self) -> str:
        return self.system if self.system == self.workload else f"{self.system}-{self.workload}"


SYSTEMS = {
    "kernels": System(MICRO, "micro:kernels", KERNELS, KERNELS),
    "scaling": System(MICRO, "scaling:scaling", {"wide": 24}),
    "shapes": System(MICRO, "shapes:shapes", {"shapes": 46}, ("shapes",)),
    "generate": System(BASELINE, "generate_systems:plain", short=ARTICLE_SIZE),
    "generate_torch_compile": System(BASELINE, "generate_systems:torch_compile"),
    "generate_gpu_inputs": System(BASELINE, "generate_systems:gpu_inputs"),
    "generate_static": System(BASELINE, "generate_systems:static"),
    "generate_compiled": System(BASELINE, "generate_systems:compiled", short=ARTICLE_SIZE),
    "generate_kernel_naive": System(FUSED, "generate_systems:kernel_naive", short=ARTICLE_SIZE),
    "generate_kernel_op": System(FUSED, "generate_systems:kernel_op", short=ARTICLE_SIZE),
    "stock_graph": System(BASELINE, "rollouts:stock_graph", ROLLOUT, ROLLOUT),
    "drgrpo": System(FUSED, "rollouts:engine", ENGINE, ENGINE),
    "plain_step": System(BASELINE, "plain_step:plain_step", {"article": 22}),
    "drgrpo_step": System(FUSED, "steps:drgrpo_step", STEP | {"article": 18}, STEP),
    "drgrpo_trainer": System(FUSED, "real:drgrpo_trainer", REAL, REAL),
    "vllm": System(PEERS, "peers:vllm", VLLM, VLLM, ("vllm",), FOR_VLLM),
    "generate_batch": System(PEERS, "peers:generate_batch", BATCH, BATCH),
    "trl": System(PEERS, "trl_step:trl_step", TRL, TRL, ("trl",), FOR_TRL),
    "trl_vllm": System(
        PEERS, "trl_vllm:trl_vllm", TRL_VLLM, TRL_VLLM, ("trl", "vllm"), FOR_TRL | FOR_VLLM, 3
    ),
    "trl_drgrpo": System(PEERS, "trl_step:trl_drgrpo", {"real": 70}, ("real",), ("trl",), FOR_TRL),
    "drgrpo_portable": System(PEERS, "rollouts:engine", OLDER, OLDER, environment=AS_OLDER),
    "drgrpo_portable_step": System(
        PEERS, "steps:drgrpo_step", {"wide": STEP["wide"]}, ("wide",), environment=AS_OLDER
    ),
}


def entries(stage: str) -> tuple[str, ...]:
    """The functions that the stage's processes run."""
    own = (system.function for system in SYSTEMS.values() if system.stage == stage)
    return tuple(f"drgrpo.bench.{function}" for function in ("worker:main", *own))


def shown_as(system: str) -> str:
    """Our training step's figures bear the same name as our engine's."""
    return system.removesuffix("_step") if system.startswith("drgrpo") else system


def selected(stage: str, settings: BenchConfig) -> list[Pair]:
    """What the stage times. `article` is timed whenever `small` is."""
    wanted = {*settings.workloads, *(["article"] if "small" in settings.workloads else [])}
    return [
        Pair(name, workload)
        for name, system in SYSTEMS.items()
        if system.stage == stage and (stage != PEERS or shown_as(name) in settings.peers)
        for workload in (system.workloads if settings.ladder == "full" else system.short)
        if workload in wanted
    ]
