"""Decode attention: RoPE, the cache write and grouped-query attention for one new token a row.

    qkv         [N, (Hq + 2 Hkv) D]   the new token's projections, not yet rotated
    rope        [N, D] fp32           D/2 cosines, then D/2 sines
    rows        [N, 5] int32          prompt_slot, prompt_length, slot, first, last
    table       [slots, C] int32      token i of a slot lies in page table[slot, i // P], at i % P
    keys        [pages, Hkv, P, D]    values likewise
    query_norm  [D] or None           RMSNorm of each head before RoPE; key_norm likewise
    owners      [M] int32 or None     cuts the rows' keys into M pieces: see pieces.py
    bounds      [N + 1] int32

A row writes its new key and value as token `last` of its slot. It attends to its prompt, and to its
own tokens from `first` to `last`. Nothing else is read, so the rest of the cache may hold anything.

Either P is a power of two from 32 on and `first` is 0 or `last`, or each slot has one page.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drgrpo_kernels import library
from drgrpo_kernels.device.columns import (  # noqa: F401 (part of the contract)
    FIRST,
    LAST,
    PROMPT_LENGTH,
    PROMPT_SLOT,
    SLOT,
)
from drgrpo_kernels.library import Variant

HEAD_SIZES = (64, 128)
MAX_QUERIES_PER_KV_HEAD = 8
WARPS = (2, 4, 8, 16)  # per row, in each variant
FEW_ROWS_WARPS = 8  # from here on, launches are bound by latency instead of bandwidth
PIECE_WARPS = 4
GATHERED_VALUES = 1 << 25  # the most that the reference copies out of the pages at once


def rotate(heads: Tensor, rope: Tensor) -> Tensor:
    """RoPE on heads[N, H, D], in fp32 or wider."""
    cos, sin = rope[:, None].chunk(2, -1)
    low, high = heads.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def reference(
    qkv: Tensor,
    rope: Tensor,
    rows: Tensor,
    table: Tensor,
    keys: Tensor,
    values: Tensor,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 0.0,
    owners: Tensor | None = None,
    bounds: Tensor | None = None,
    longest: tuple[int, int] | None = None,
) -> Tensor:
    """Given the most tokens of a prompt and of a row, it reads nothing back and can be captured."""
    _, kv_heads, page, size = keys.shape
    prompt_slot, length, slot, first, last = rows.long()[..., None].unbind(1)
    heads = qkv.unflatten(1, (-1, size))
    q, k = heads[:, :-kv_heads].tensor_split([-kv_heads], 1)
    if query_norm is not None:
        q, k = F.rms_norm(q, (size,), query_norm, eps), F.rms_norm(k, (size,), key_norm, eps)
    q, k = rotate(torch.cat([q, k], 1), rope).to(qkv.dtype).tensor_split([-kv_heads], 1)

    def places(slots: Tensor, tokens: Tensor) -> Tensor:
        """[N, Hkv, tokens], among a cache's rows of D values."""
        pages = table[slots, (tokens // page).clamp(max=table.shape[1] - 1)].long()
        head = torch.arange(kv_heads, device=qkv.device)[:, None]
        return (pages[:, None] * kv_heads + head) * page + tokens[..., None, :] % page

    new = places(slot, last)[..., 0]
    keys.view(-1, size)[new], values.view(-1, size)[new] = k, heads[:, -kv_heads:]

    in_prompt, in_row = (
        torch.arange(count, device=qkv.device)
        for count in longest or (int(length.max()), int(last.max()) + 1)
    )
    visible = torch.cat([in_prompt < length, (first <= in_row) & (in_row <= last)], 1)[:, None]
    # Hidden places read the new token instead, as a masked NaN would still spread.
    at = torch.cat([places(prompt_slot, in_prompt), places(slot, in_row)], 2)
    at = at.where(visible, new[..., None])

    def attend(queries: Tensor, at: Tensor, visible: Tensor) -> Tensor:
        k, v = (F.embedding(at, cache.view(-1, size)) for cache in (keys, values))
        return F.scaled_dot_product_attention(queries, k, v, visible[:, None]).flatten(1)

    some = max(1, GATHERED_VALUES // (at[0].numel() * size))
    parts = (each.split(some) for each in (q.unflatten(1, (kv_heads, -1)), at, visible))
    return torch.cat([*map(attend, *parts)])


def variants(
    query_heads: int, kv_heads: int, head_size: int, normed: bool = False
) -> list[Variant]:
    """From the fewest warps for a row to the most, and then the one for rows in pieces."""
    if head_size not in HEAD_SIZES or query_heads > MAX_QUERIES_PER_KV_HEAD * kv_heads:
        raise library.KernelError(
            f"The attention kernel serves head sizes {HEAD_SIZES} and up to "
            f"{MAX_QUERIES_PER_KV_HEAD} query heads per KV head, not {query_heads}/{kv_heads} "
            f"heads of size {head_size}"
        )
    heads = {"query_heads": query_heads, "kv_heads": kv_heads, "head_size": head_size}
    works = [*((warps, False) for warps in WARPS), (PIECE_WARPS, True)]
    return [Variant.of("attention", **heads, normed=normed, warps=w, split=s) for w, s in works]


def resident_warps(warps: int, head_size: int) -> int:
    """How many of a variant's warps the registers of a multiprocessor hold."""
    return 8 if head_size == 128 else 16 if warps < FEW_ROWS_WARPS else 12


def most_rows(warps: int, kv_heads: int, head_size: int, multiprocessors: int) -> int:
    """One wave of blocks. With few rows it is half a wave, so the launches around it fit too."""
    room = resident_warps(WARPS[0], head_size) // (1 if warps < FEW_ROWS_WARPS else 2)
    return multiprocessors * room // (warps * kv_heads)


def row_warps(rows: int, kv_heads: int, head_size: int, multiprocessors: int) -> int:
    """For each of this many whole rows."""
    fitting = (w for w in WARPS if rows <= most_rows(w, kv_heads, head_size, multiprocessors))
    return max(fitting, default=WARPS[0])


def launch(
    qkv: Tensor,
    rope: Tensor,
    rows: Tensor,
    table: Tensor,
    keys: Tensor,
    values: Tensor,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 0.0,
    owners: Tensor | None = None,
    bounds: Tensor | None = None,
    overlap: bool = False,
) -> Tensor:
    """The raw launch, which Dynamo cannot trace.

    With `overlap`, the kernel reads all but `qkv` and `rope` while earlier launches still run, so
    those launches must not write them.
    """
    _, kv_heads, page, size = keys.shape
    query_heads = qkv.shape[1] // size - 2 * kv_heads
    choices = variants(query_heads, kv_heads, size, query_norm is not None)
    if owners is None:
        warps = row_warps(len(qkv), kv_heads, size, library.card().multiprocessors)
        chosen, partials = choices[WARPS.index(warps)], None
    else:
        chosen = choices[-1]
        partials = qkv.new_empty(len(owners), query_heads, size + 4, dtype=torch.float32)
    out = qkv.new_empty(len(qkv), query_heads * size)
    tensors = qkv, rope, rows, table, keys, values, query_norm, key_norm, owners, bounds, partials
    library.load(chosen)(*tensors, out, eps, (page - 1).bit_length(), int(overlap))
    return out


decode_attention = torch.library.custom_op(
    "drgrpo::decode_attention", launch, mutates_args=("keys", "values"), device_types="cuda"
)


@decode_attention.register_kernel("cpu")
def _(*arguments: Any) -> Tensor:
    return reference(*arguments[:9])


@decode_attention.register_fake
def _(qkv: Tensor, *arguments: Tensor) -> Tensor:
    _, kv_heads, _, size = arguments[3].shape
    return qkv.new_empty(qkv.shape[0], qkv.shape[1] - 2 * kv_heads * size)
