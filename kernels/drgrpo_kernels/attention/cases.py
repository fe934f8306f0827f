"""Shuffled pages, lengths at their edges, left padding, NaN in all that is unused, huge keys."""

from typing import Any

import torch
import torch.nn.functional as F

from drgrpo_kernels import attention
from drgrpo_kernels.library import Variant
from drgrpo_kernels.verify.case import Case, Draw

PAGE = 32
EDGES = (0, 1, 15, 16, 17, 31, 32, 33, 63, 64, 65)  # of tiles and of pages
PIECES = (1, 2, 5, 80)  # the last leaves some empty, and is more than a merge loads at once


def cases(variant: Variant, multiprocessors: int) -> list[Case]:
    parameters = dict(variant.parameters)
    if parameters["split"]:
        return [case(25, key_offset, **parameters) for key_offset in (0, 400)]
    warps, kv_heads, size = (parameters[name] for name in ("warps", "kv_heads", "head_size"))
    most = attention.most_rows(warps, kv_heads, size, multiprocessors)
    # Few enough rows to select this variant, and an odd count, which leaves a block part empty.
    count = most - 1 | 1 if most > 2 else max(most, 1)
    paged = [case(count, key_offset, **parameters) for key_offset in (0, 400)]
    return [*paged, case(count, 0, **parameters, paged=False)]


def case(
    count: int,
    key_offset: int,
    query_heads: int,
    kv_heads: int,
    head_size: int,
    warps: int,
    normed: int = False,
    split: int = False,
    paged: int = True,
) -> Case:
    """Unless `paged`, each slot has one page, as in transformers' static cache."""
    longest = 1400 if split else 40 * warps + 70  # gives each warp more than one tile
    page = PAGE if paged else longest

    def arguments(draw: Draw) -> tuple[Any, ...]:
        lengths = torch.tensor((*EDGES, 140), device=draw.device)
        prompt = draw.spread(tuple(range(len(lengths))), count)
        last = draw.spread((longest - 1, *EDGES), count)
        first = draw.spread((0, 0, 0, longest) if paged else (0, 0, 3, 40), count).minimum(last)
        slot = len(lengths) + draw.order(count)
        rows = torch.stack([prompt, lengths[prompt], slot, first, last], 1).int()

        begin, end = (F.pad(x, (0, count)) for x in (0 * lengths, lengths))
        begin[slot], end[slot] = first, last
        token = torch.arange(longest + -longest % page, device=draw.device).view(-1, page)
        held = token[:, 0] <= end[:, None]
        table = torch.zeros_like(held, dtype=torch.int32)  # page 0 is nobody's
        table[held] = 1 + draw.order(int(held.sum())).int()
        used = torch.zeros(1 + held.numel(), page, dtype=torch.bool, device=draw.device)
        used[table[held]] = ((begin[:, None, None] <= token) & (token < end[:, None, None]))[held]
        cache = draw.normal(2, len(used), kv_heads, page, head_size)
        cache.masked_fill_(~used[:, None, :, None], torch.nan)

        qkv = draw.normal(count, query_heads + 2 * kv_heads, head_size)
        angles = draw.normal(count, head_size // 2, scale=3).float()
        # As in Qwen's first layer: a huge bias on a dimension that RoPE hardly turns.
        angles[:, -1] *= 1e-4
        for keys in (cache[0], qkv[:, query_heads : query_heads + kv_heads]):
            keys[..., -1] += key_offset
        rope = torch.cat([angles.cos(), angles.sin()], 1)
        norms = [draw.normal(head_size) if normed else None for _ in range(2)]
        eps = 0.5  # large enough to be missed
        given = qkv.flatten(1), rope, rows, table, *(x.clone() for x in cache), *norms, eps
        if not split:
            return given
        counts = torch.tensor(PIECES[::-1], device=draw.device).repeat(count)[:count]
        counts = counts.roll(int(last.argmax()))  # the longest row gets the most
        return *given, torch.repeat_interleave(counts).int(), F.pad(counts.cumsum(0), (1, 0)).int()

    name = f"{count} rows in {'pieces' if split else f'pages of {page}'}, keys near {key_offset}"
    return Case(name, attention.decode_attention, attention.reference, arguments)
