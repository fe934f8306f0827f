"""Lengths at tile edges and at the cap, left padding, NaN in unused slots, and huge keys."""

from typing import Any

import torch

from drgrpo_kernels import attention
from drgrpo_kernels.library import Variant
from drgrpo_kernels.verify.case import Case, Draw

TILE_EDGES = (0, 1, 15, 16, 17, 31, 32, 33, 63, 64, 65)


def cases(variant: Variant, multiprocessors: int) -> list[Case]:
    parameters = dict(variant.parameters)
    warps, kv_heads, size = (parameters[name] for name in ("warps", "kv_heads", "head_size"))
    most = attention.most_rows(warps, kv_heads, size, multiprocessors)
    # Few enough rows to select this variant, and an odd count, which leaves a block part empty.
    count = most - 1 | 1 if most > 2 else max(most, 1)
    return [case(count, key_offset, **parameters) for key_offset in (0, 400)]


def case(
    count: int,
    key_offset: int,
    query_heads: int,
    kv_heads: int,
    head_size: int,
    warps: int,
    normed: int = False,
) -> Case:
    capacity = 40 * warps + 70  # gives each warp more than one tile

    def arguments(draw: Draw) -> tuple[Any, ...]:
        lengths = torch.tensor((*TILE_EDGES, 200), device=draw.device)
        starts = (lengths + 1).cumsum(0) - lengths  # an unused position before each prompt
        prompt = draw.spread(tuple(range(len(lengths))), count)
        last = draw.spread((capacity - 1, *TILE_EDGES), count)
        first = draw.spread((0, 0, 3, 40), count).minimum(last)
        slot = draw.order(count + 1)[:count]
        rows = torch.stack([starts[prompt], lengths[prompt], slot, first, last], 1).int()

        pool = draw.normal(2, kv_heads, int((lengths + 1).sum()), head_size)
        pool[:, :, starts - 1] = torch.nan
        cache = draw.normal(2, count + 1, kv_heads, capacity, head_size)
        position = torch.arange(capacity, device=draw.device)
        unused = torch.ones(count + 1, capacity, dtype=torch.bool, device=draw.device)
        unused[slot] = (position < first[:, None]) | (position >= last[:, None])
        cache.masked_fill_(unused[:, None, :, None], torch.nan)
        qkv = draw.normal(count, query_heads + 2 * kv_heads, head_size)
        angles = draw.normal(count, head_size // 2, scale=3).float()
        # As in Qwen's first layer: a huge bias on a dimension that RoPE hardly turns.
        angles[:, -1] *= 1e-4
        for keys in (pool[0], cache[0], qkv[:, query_heads : query_heads + kv_heads]):
            keys[..., -1] += key_offset
        rope = torch.cat([angles.cos(), angles.sin()], 1)
        norms = [draw.normal(head_size) if normed else None for _ in range(2)]
        stored = (x.clone() for x in (*pool, *cache))
        eps = 0.5  # large enough to be missed
        return qkv.flatten(1), rope, rows, *stored, *norms, eps

    name = f"{count} rows, keys near {key_offset}"
    return Case(name, attention.decode_attention, attention.reference, arguments)
