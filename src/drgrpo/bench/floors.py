"""The least time that a timing can take on this card: bytes over bandwidth, or FLOPs over rate."""

from typing import Any

import torch
from torch import Tensor

from drgrpo.bench.result import Ceilings
from drgrpo.bench.timer import graph_microseconds
from drgrpo.bench.workloads import Workload
from drgrpo.model.shape import Shape
from drgrpo.records.outcome import Figure

BF16_BYTES = 2


def measure_ceilings() -> Ceilings:
    """The best of a 1 GiB copy, and of an 8192³ bf16 product on random data."""
    source = torch.randn(1 << 29, dtype=torch.bfloat16, device="cuda")
    target = torch.empty_like(source)
    copy = min(graph_microseconds(lambda: torch.neg(source, out=target), repeats=3))
    size = 8192
    a, b = source[: 2 * size**2].view(2, size, size)
    product = min(graph_microseconds(lambda: a @ b.T, repeats=3))
    return Ceilings(2 * source.nbytes / copy * 1e6, 2 * size**3 / product * 1e6)


def floor_figure(measure: str, workload: str, value: float, unit: str) -> Figure:
    return Figure(measure=measure, workload=workload, system="floor", value=value, unit=unit)


def matrix_weights(shape: Shape) -> dict[str, int]:
    """How many weights a token is multiplied by, over all layers."""
    per_column = shape.layers * shape.width
    return {
        "qkv": per_column * shape.qkv_width,
        "out": per_column * shape.attention_width,
        "gate_up": per_column * 2 * shape.mlp_width,
        "down": per_column * shape.mlp_width,
        "head": shape.width * shape.vocab_rows,
    }


def attention_bytes(shape: Shape, workload: Workload, own_tokens: float) -> float:
    """The keys and values that one layer must read, with each prompt read once."""
    tokens = workload.prompts * workload.prompt_tokens + workload.rows * own_tokens
    return tokens * shape.cache_values_per_token / shape.layers * BF16_BYTES


def rollout_floor_ms(config: Any, workload: Workload, ceilings: Ceilings) -> float:
    """One decode step's matrix products. Attention and prefill are counted as free."""
    weights = sum(matrix_weights(Shape.of(config)).values())
    return 1e3 * ceilings.seconds(weights * BF16_BYTES, 2 * weights * workload.rows)


def decoding_seconds(shape: Shape, prompts: Tensor, lengths: Tensor, ceilings: Ceilings) -> float:
    """Every decode step's products and cache reads, for the rows that are still live in it.

    prompts [B] and lengths [B, G] count tokens. A group reads its prompt once.
    """
    weights, seconds = sum(matrix_weights(shape).values()), 0.0
    for step in range(int(lengths.max())):
        live = lengths > step
        rows = int(live.sum())
        cached = int(prompts[live.any(1)].sum()) + rows * step
        seconds += ceilings.seconds(weights * BF16_BYTES, 2 * weights * rows)
        seconds += ceilings.seconds(cached * shape.cache_values_per_token * BF16_BYTES)
    return seconds


def queued_seconds(
    shape: Shape, prompts: Tensor, lengths: Tensor, cache_bytes: float, ceilings: Ceilings
) -> float:
    """The least for any order of rows in a cache of this size, at one token a row and step.

    prompts [B] and lengths [B, G] count tokens. Each step reads the weights. There are as many as
    the longest row has tokens, or more, since a step reads no more keys than the cache holds.
    """
    weights = sum(matrix_weights(shape).values())
    tokens_read = int((lengths * (lengths - 1) // 2).sum() + (prompts * lengths.amax(1)).sum())
    cached = tokens_read * shape.cache_values_per_token * BF16_BYTES
    steps = max(int(lengths.max()), cached / cache_bytes)
    return ceilings.seconds(steps * weights * BF16_BYTES + cached, 2 * weights * int(lengths.sum()))


def training_flops(shape: Shape, prompt_tokens: int, completion_tokens: int) -> int:
    """The products of one forward and backward pass, with each prompt computed once."""
    weights = matrix_weights(shape)
    head, layers = weights.pop("head"), sum(weights.values())
    return 6 * (layers * (prompt_tokens + completion_tokens) + head * completion_tokens)


def update_floor_seconds(config: Any, workload: Workload, ceilings: Ceilings) -> float:
    tokens = workload.prompts * workload.prompt_tokens, workload.rows * workload.new_tokens
    return ceilings.seconds(flops=training_flops(Shape.of(config), *tokens))


def step_floors(config: Any, workload: Workload, ceilings: Ceilings) -> list[Figure]:
    update = update_floor_seconds(config, workload, ceilings)
    rollout = rollout_floor_ms(config, workload, ceilings) * workload.new_tokens / 1e3
    seconds = {"update": update, "train_step": update + rollout}
    return [floor_figure(measure, workload.name, value, "s") for measure, value in seconds.items()]
