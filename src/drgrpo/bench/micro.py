"""The microbench stage: attention alone against SDPA, and a decode step kernel by kernel."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from drgrpo.bench.floors import Ceilings, attention_bytes, measure_ceilings
from drgrpo.bench.scaling import measure_scaling
from drgrpo.bench.step_profile import profile_step
from drgrpo.bench.timer import graph_microseconds
from drgrpo.bench.workloads import WORKLOADS, Workload, qwen_shaped_config, qwen_shaped_model
from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.model.shape import Shape
from drgrpo.records.outcome import Figure, Outcome
from drgrpo.rollout import Engine
from drgrpo.rollout.backend import why_no_kernels_run
from drgrpo_kernels.attention import decode_attention

AGREEMENT = 0.02  # relative; bf16 rounding alone gives about 0.003


def microbench(config: Config, folder: Path) -> Outcome:
    if reason := why_no_kernels_run(config.kernels):
        return Outcome(skipped=reason)
    # A process that has taken these measurements can abort in free() while Python shuts down
    # (seen with torch 2.11), which would fail a stage whose results are complete.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_measure, config).result()


def _measure(config: Config) -> Outcome:
    shape = Shape.of(qwen_shaped_config())
    model = qwen_shaped_model(torch.bfloat16, "cuda")
    ceilings = measure_ceilings()
    figures, profile = [], []
    for workload in (WORKLOADS[name] for name in config.bench.workloads if name in WORKLOADS):
        figures += time_attention(shape, workload, ceilings)
        profile += profile_step(Engine(model), shape, workload, ceilings)
    scaling = measure_scaling(model, WORKLOADS["wide"]) if config.bench.ladder == "full" else []
    details = {"ceilings": asdict(ceilings), "step_profile": profile, "scaling": scaling}
    return Outcome(figures=figures, details=details)


def time_attention(shape: Shape, workload: Workload, ceilings: Ceilings) -> list[Figure]:
    """The workload's last step, over every layer's own cache so that L2 cannot hold the keys."""
    forms = attention_forms(shape, workload, "cuda")

    def per_layer(attend: Callable[[int], Tensor]) -> list[float]:
        samples = graph_microseconds(lambda: [attend(layer) for layer in range(shape.layers)])
        return [sample / shape.layers for sample in samples]

    times = {system: per_layer(attend) for system, attend in forms.items()}
    # sdpa_best gets the faster of PyTorch's own choice and FlashAttention.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        times["sdpa_best"] = min(times["sdpa_best"], per_layer(forms["sdpa_best"]), key=sum)
    times["floor"] = [1e6 * ceilings.seconds(attention_bytes(shape, workload, workload.new_tokens))]
    return [
        Figure.median("attention", workload.name, s, "µs per layer", t) for s, t in times.items()
    ]


def attention_forms(
    shape: Shape, workload: Workload, device: str
) -> dict[str, Callable[[int], Tensor]]:
    """Three ways to the same result. Only ours also pays for RoPE and the cache write."""
    count, prompt, own = workload.rows, workload.prompt_tokens, workload.new_tokens
    heads, size = shape.kv_heads, shape.head_size

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=torch.bfloat16, device=device)

    qkv = random(count, shape.qkv_width)
    pool = random(shape.layers, 2, heads, workload.prompts * prompt, size)
    cache = random(shape.layers, 2, count, heads, own, size)
    rope = torch.zeros(count, size, device=device)
    rope[:, : size // 2] = 1  # angle 0, so that SDPA needs no rotation to agree
    places = [
        [row // workload.group_size * prompt, prompt, row, 0, own - 1] for row in range(count)
    ]
    rows = torch.tensor(places, dtype=torch.int32, device=device)

    def ours(layer: int) -> Tensor:
        return decode_attention(qkv, rope, rows, *pool[layer], *cache[layer])

    expected = [ours(layer) for layer in range(shape.layers)][-1].float()
    prompts = pool.unflatten(3, (workload.prompts, prompt)).transpose(2, 3)
    whole = torch.cat([prompts.repeat_interleave(workload.group_size, 2), cache], 4)
    q = qkv[:, : shape.attention_width].reshape(count, -1, 1, size).contiguous()
    mask = torch.ones(count, 1, 1, prompt + own, dtype=torch.bool, device=device)

    def sdpa_hf(layer: int) -> Tensor:
        repeats = shape.query_heads // heads
        k, v = (x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in whole[layer])
        return F.scaled_dot_product_attention(q, k, v, mask)

    def sdpa_best(layer: int) -> Tensor:
        return F.scaled_dot_product_attention(q, whole[layer, 0], whole[layer, 1], enable_gqa=True)

    for form in (sdpa_hf, sdpa_best):
        if not (form(-1).flatten(1) - expected).norm() < AGREEMENT * expected.norm():
            raise UserError(f"Our attention and {form.__name__} disagree: run verify_kernels.")
    return {"drgrpo": ours, "sdpa_hf": sdpa_hf, "sdpa_best": sdpa_best}
