"""How systems, measures and numbers read on the page and in plots."""

import math
from collections.abc import Sequence

# In the ladder's order. A system that is not listed keeps its own name and comes first.
SYSTEMS = {
    "generate": "generate",
    "generate_torch_compile": "+ torch.compile(model)",
    "generate_gpu_inputs": "+ inputs on the GPU",
    "generate_static": "static cache, eager",
    "generate_compiled": "static cache, compiled",
    "generate_kernel_naive": "+ kernel, called raw",
    "generate_kernel_op": "+ kernel, as a custom op",
    "generate_batch": "generate_batch",
    "vllm": "vLLM",
    "plain_loop": "plain loop",
    "trl": "TRL",
    "trl_vllm": "TRL with vLLM",
    "trl_drgrpo": "TRL with our engine",
    "stock_graph": "PyTorch in a CUDA graph",
    "sdpa_hf": "SDPA as in transformers",
    "sdpa_best": "SDPA at its best",
    "drgrpo_portable": "drgrpo, older cards' code",
    "drgrpo": "drgrpo",
    "floor": "floor",
}
MEASURES = {
    "rollout": "Rollout",
    "attention": "Attention",
    "train_step": "Training step",
    "update": "Update",
    "peak_memory": "Peak memory",
    "gsm8k_accuracy": "GSM8K accuracy",
    "accuracy": "Accuracy",
}
WORKLOADS = {
    "small": "2 prompts × 8",
    "wide": "32 prompts × 16",
    "ragged": "real lengths",
    "capped": "wide with 512 new tokens, in 20 GiB",
    "tight": "wide with 512 new tokens, in 14 GiB",
    "real": "SmolLM2-360M on GSM8K",
    "tools": "Granite with a tool",
    "lora_3b": "LoRA on 3B in 20 GiB",
    "full_3b": "full training of 3B",
    "long_6": "long rows in 6 GiB",
    "long_20": "long rows in 20 GiB",
    "article": "the article's settings",
}
PHASES = ("rollout", "reward", "scoring", "update")


def system_name(system: str) -> str:
    return SYSTEMS.get(system, system)


def system_rank(system: str) -> int:
    return list(SYSTEMS).index(system) if system in SYSTEMS else -1


def workload_name(workload: str) -> str:
    return f"{workload}: {WORKLOADS[workload]}" if workload in WORKLOADS else workload


def number(value: float | None) -> str:
    """Three significant digits, with no exponent unless the value is tiny."""
    if value is None or not math.isfinite(value):
        return "–"
    if isinstance(value, int) or value == 0:
        return f"{value:,.0f}"
    if abs(value) < 1e-4:
        return f"{value:.1e}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(float(f'{value:.3g}')))))}f}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table for the terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
