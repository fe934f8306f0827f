"""Decode attention: RoPE, the cache write and grouped-query attention for one new token a row.

    qkv            [N, (Hq + 2 Hkv) D]   the new token's projections, not yet rotated
    rope           [N, D] fp32           D/2 cosines, then D/2 sines
    rows           [N, 5] int32          prompt_start, prompt_length, slot, first, last
    prompt_keys    [Hkv, P, D]           all prompts end to end; prompt_values likewise
    keys           [slots, Hkv, C, D]    each row's own tokens; values likewise
    query_norm     [D] or None           RMSNorm of each head before RoPE; key_norm likewise

A row writes its new key and value at [slot, :, last], and attends to its prompt and to
[slot, :, first : last + 1]. Nothing else is read, so the rest of the cache may hold anything.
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
    PROMPT_START,
    SLOT,
)
from drgrpo_kernels.library import Variant

HEAD_SIZES = (64, 128)
MAX_QUERIES_PER_KV_HEAD = 8
WARPS = (2, 4, 8, 16)  # per row, in each variant
FEW_ROWS_WARPS = 8  # from here on, launches are bound by latency instead of bandwidth


def rotate(heads: Tensor, rope: Tensor) -> Tensor:
    """RoPE on heads[N, H, D], in fp32 or wider."""
    cos, sin = rope[:, None].chunk(2, -1)
    low, high = heads.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def reference(
    qkv: Tensor,
    rope: Tensor,
    rows: Tensor,
    prompt_keys: Tensor,
    prompt_values: Tensor,
    keys: Tensor,
    values: Tensor,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 0.0,
    longest_prompt: int | None = None,
) -> Tensor:
    """Given a bound on the prompts' length, it reads nothing back and so can be captured."""
    _, kv_heads, capacity, size = keys.shape
    start, length, slot, first, last = rows.long().unbind(1)
    heads = qkv.unflatten(1, (-1, size))
    q, k = heads[:, :-kv_heads].tensor_split([-kv_heads], 1)
    if query_norm is not None:
        q, k = F.rms_norm(q, (size,), query_norm, eps), F.rms_norm(k, (size,), key_norm, eps)
    q, k = rotate(torch.cat([q, k], 1), rope).to(qkv.dtype).tensor_split([-kv_heads], 1)
    keys[slot, :, last] = k
    values[slot, :, last] = heads[:, -kv_heads:]

    longest_row = capacity
    if longest_prompt is None:
        longest_prompt, longest_row = int(length.max()), int(last.max()) + 1
    in_prompt = torch.arange(longest_prompt, device=qkv.device)
    in_row = torch.arange(longest_row, device=qkv.device)
    own = (first[:, None] <= in_row) & (in_row <= last[:, None])
    visible = torch.cat([in_prompt < length[:, None], own], 1)
    shared = (start[:, None] + in_prompt).clamp(max=prompt_keys.shape[1] - 1)

    def gather(pool: Tensor, cache: Tensor) -> Tensor:
        prompts = pool.index_select(1, shared.flatten()).unflatten(1, shared.shape).transpose(0, 1)
        both = torch.cat([prompts, cache[:, :, :longest_row].index_select(0, slot)], 2)
        return both.masked_fill_(~visible[:, None, :, None], 0)  # a masked NaN would still spread

    folded = q.unflatten(1, (kv_heads, -1))
    k, v = gather(prompt_keys, keys), gather(prompt_values, values)
    return F.scaled_dot_product_attention(folded, k, v, visible[:, None, None]).flatten(1)


def variants(
    query_heads: int, kv_heads: int, head_size: int, normed: bool = False
) -> list[Variant]:
    """From the fewest warps for a row to the most."""
    if head_size not in HEAD_SIZES or query_heads > MAX_QUERIES_PER_KV_HEAD * kv_heads:
        raise library.KernelError(
            f"The attention kernel serves head sizes {HEAD_SIZES} and up to "
            f"{MAX_QUERIES_PER_KV_HEAD} query heads per KV head, not {query_heads}/{kv_heads} "
            f"heads of size {head_size}"
        )
    heads = {"query_heads": query_heads, "kv_heads": kv_heads, "head_size": head_size}
    return [Variant.of("attention", **heads, normed=normed, warps=warps) for warps in WARPS]


def resident_warps(warps: int, head_size: int) -> int:
    """How many of a variant's warps the registers of a multiprocessor hold."""
    return 8 if head_size == 128 else 16 if warps < FEW_ROWS_WARPS else 12


def most_rows(warps: int, kv_heads: int, head_size: int, multiprocessors: int) -> int:
    """One wave of blocks. With few rows it is half a wave, so the launches around it fit too."""
    room = resident_warps(WARPS[0], head_size) // (1 if warps < FEW_ROWS_WARPS else 2)
    return multiprocessors * room // (warps * kv_heads)


def launch(
    qkv: Tensor,
    rope: Tensor,
    rows: Tensor,
    prompt_keys: Tensor,
    prompt_values: Tensor,
    keys: Tensor,
    values: Tensor,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 0.0,
    overlap: bool = False,
) -> Tensor:
    """The raw launch, which Dynamo cannot trace.

    With `overlap`, the kernel reads `rows`, the norms and the cache while earlier launches still
    run, so those launches must not write them.
    """
    _, kv_heads, _, size = keys.shape
    query_heads = qkv.shape[1] // size - 2 * kv_heads
    multiprocessors = library.card().multiprocessors
    fitting = sum(len(qkv) <= most_rows(w, kv_heads, size, multiprocessors) for w in WARPS)
    choices = variants(query_heads, kv_heads, size, query_norm is not None)
    kernel = library.load(choices[max(fitting - 1, 0)])
    out = qkv.new_empty(len(qkv), query_heads * size)
    tensors = qkv, rope, rows, prompt_keys, prompt_values, keys, values, query_norm, key_norm, out
    kernel(*tensors, eps, int(overlap))
    return out


decode_attention = torch.library.custom_op(
    "drgrpo::decode_attention", launch, mutates_args=("keys", "values"), device_types="cuda"
)


@decode_attention.register_kernel("cpu")
def _(*arguments: Any) -> Tensor:
    return reference(*arguments[:10])


@decode_attention.register_fake
def _(qkv: Tensor, *arguments: Tensor) -> Tensor:
    _, kv_heads, _, size = arguments[4].shape
    return qkv.new_empty(qkv.shape[0], qkv.shape[1] - 2 * kv_heads * size)
