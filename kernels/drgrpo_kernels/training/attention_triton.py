"""Causal grouped-query attention over segments that share their prompts, and its gradient.

Work: a block has one KV head of one segment. The head's G queries of each token are folded into
rows, so row r is query r % G of token r / G, and short segments still fill the tensor cores. Going
back, one launch owns rows and makes the queries' gradient; a second owns keys, and leaves each
segment's part of theirs in fp32; a third adds a prompt's parts in a fixed order. The first
and the third also undo RoPE.

Bytes: a prompt's keys and values are read where they lie, never copied for its completions.
Scores are in units of log2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drgrpo_kernels.training.launch import launch
from drgrpo_kernels.training.reference import Segments

# By head size. All fit the 99 KB of shared memory that the smallest cards give a block.
FORWARD = {64: (64, 64, 4, 3), 128: (128, 32, 8, 3)}  # rows, keys, warps, stages
QUERIES_BACK = {64: (64, 64, 4, 3), 128: (64, 32, 4, 3)}
KEYS_BACK = {64: (128, 64, 4, 2), 128: (32, 64, 4, 3)}
GATHERED_TOKENS = 16
LOG2_E = tl.constexpr(1.4426950408889634)


def attend(qkv: Tensor, segments: Segments, kv_heads: int, size: int) -> tuple[Tensor, Tensor]:
    """The second result is each row's log-sum-exp, [Hkv, T G]."""
    group = qkv.shape[1] // size // kv_heads - 2
    out = qkv.new_empty(len(qkv), kv_heads * group * size)
    log_totals = qkv.new_empty(kv_heads, len(qkv) * group, dtype=torch.float32)
    rows, keys, warps, stages = FORWARD[size]
    launch(
        _forward,
        (-(-segments.most_queries * group // rows), len(segments.followers), kv_heads),
        (qkv, out, log_totals, *segments[:3], len(qkv)),
        (kv_heads, group, size, rows, keys),
        num_warps=warps,
        num_stages=stages,
    )
    return out, log_totals


def attend_backward(
    d_out: Tensor,
    qkv: Tensor,
    out: Tensor,
    kept: Tensor,
    rope: Tensor,
    segments: Segments,
    kv_heads: int,
    size: int,
) -> Tensor:
    group, count = qkv.shape[1] // size // kv_heads - 2, len(segments.followers)
    d_qkv, deltas = torch.empty_like(qkv), torch.empty_like(kept)
    parts = qkv.new_empty(len(segments.key_index), 2 * kv_heads * size, dtype=torch.float32)
    shared = (d_out, kept, deltas, *segments[:3], len(qkv))
    rows, keys, warps, stages = QUERIES_BACK[size]
    launch(
        _queries_back,
        (-(-segments.most_queries * group // rows), count, kv_heads),
        (qkv, out, rope, d_qkv, *shared),
        (kv_heads, group, size, rows, keys),
        num_warps=warps,
        num_stages=stages,
    )
    rows, keys, warps, stages = KEYS_BACK[size]
    launch(
        _keys_back,
        (-(-segments.most_keys // keys), count, kv_heads),
        (qkv, parts, *shared),
        (kv_heads, group, size, rows, keys),
        num_warps=warps,
        num_stages=stages,
    )
    launch(
        _gather,
        (-(-segments.most_queries // GATHERED_TOKENS), count, 2 * kv_heads),
        (parts, rope, d_qkv, *segments[:4]),
        (kv_heads, group, size, GATHERED_TOKENS),
    )
    return d_qkv


@triton.jit
def _segment(gQueryBounds: tl.tensor, gKeyBounds: tl.tensor, gKeyIndex: tl.tensor) -> tuple:
    """Its first token and length, and those of the prompt before it: length 0 if it is a prompt."""
    segment = tl.program_id(1)
    start, first_key = tl.load(gQueryBounds + segment), tl.load(gKeyBounds + segment)
    length = tl.load(gQueryBounds + segment + 1) - start
    prompt = tl.load(gKeyBounds + segment + 1) - first_key - length
    return start, length, tl.load(gKeyIndex + first_key).to(tl.int32), prompt


@triton.jit
def _rows_at(
    row: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Where rows lie in a tensor of HEADS heads a token. Past the end, the last is read again."""
    row = tl.minimum(row, length * GROUP - 1)
    head = (start + row // GROUP) * HEADS + tl.program_id(2) * GROUP + row % GROUP
    return head[:, None] * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _load_keys(
    gQkv: tl.tensor,
    key: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    prompt_start: tl.tensor,
    prompt: tl.tensor,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple:
    token = tl.where(key < prompt, prompt_start + key, start + tl.minimum(key - prompt, length - 1))
    head = token * (KV * (GROUP + 2)) + KV * GROUP + tl.program_id(2)
    at = gQkv + head[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(at), tl.load(at + KV * SIZE)


@triton.jit
def _turned_back(heads: tl.tensor, gRope: tl.tensor, token: tl.tensor) -> tl.tensor:
    """RoPE's gradient, for heads[rows, D] and each row's token."""
    ROWS: tl.constexpr = heads.shape[0]
    HALF: tl.constexpr = heads.shape[1] // 2
    angles = gRope + token[:, None] * (2 * HALF) + tl.arange(0, HALF)[None, :]
    cos, sin = tl.load(angles), tl.load(angles + HALF)
    low, high = heads.reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
    turned = tl.join(low * cos + high * sin, high * cos - low * sin)
    return turned.permute(0, 2, 1).reshape(ROWS, 2 * HALF)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    gQkv: tl.tensor,
    gOut: tl.tensor,
    gLogTotals: tl.tensor,
    gQueryBounds: tl.tensor,
    gKeyBounds: tl.tensor,
    gKeyIndex: tl.tensor,
    tokens: tl.tensor,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    start, length, prompt_start, prompt = _segment(gQueryBounds, gKeyBounds, gKeyIndex)
    first = tl.program_id(0) * ROWS
    if first >= length * GROUP:
        return
    SCALE: tl.constexpr = LOG2_E * SIZE**-0.5
    row = first + tl.arange(0, ROWS)
    q = tl.load(gQkv + _rows_at(row, start, length, KV * (GROUP + 2), GROUP, SIZE))
    last_key = prompt + row // GROUP
    peak, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, SIZE), tl.float32)
    for begin in range(0, prompt + tl.minimum((first + ROWS - 1) // GROUP + 1, length), KEYS):
        key = begin + tl.arange(0, KEYS)
        k, v = _load_keys(gQkv, key, start, length, prompt_start, prompt, KV, GROUP, SIZE)
        scores = tl.where(key[None, :] <= last_key[:, None], tl.dot(q, k.T), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - higher[:, None]), tl.exp2(peak - higher)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])
        peak, total = higher, total * decay + tl.sum(weights, 1)
    inside = row < length * GROUP
    at = _rows_at(row, start, length, KV * GROUP, GROUP, SIZE)
    tl.store(gOut + at, out * (1 / total)[:, None], inside[:, None])
    folded = (tl.program_id(2) * tokens + start) * GROUP + row
    tl.store(gLogTotals + folded, peak + tl.log2(total), inside)


@triton.jit(do_not_specialize=["tokens"])
def _queries_back(
    gQkv: tl.tensor,
    gOut: tl.tensor,
    gRope: tl.tensor,
    gDQkv: tl.tensor,
    gDOut: tl.tensor,
    gLogTotals: tl.tensor,
    gDeltas: tl.tensor,
    gQueryBounds: tl.tensor,
    gKeyBounds: tl.tensor,
    gKeyIndex: tl.tensor,
    tokens: tl.tensor,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    start, length, prompt_start, prompt = _segment(gQueryBounds, gKeyBounds, gKeyIndex)
    first = tl.program_id(0) * ROWS
    if first >= length * GROUP:
        return
    SCALE: tl.constexpr = LOG2_E * SIZE**-0.5
    row = first + tl.arange(0, ROWS)
    inside, folded = row < length * GROUP, (tl.program_id(2) * tokens + start) * GROUP + row
    in_qkv = _rows_at(row, start, length, KV * (GROUP + 2), GROUP, SIZE)
    in_out = _rows_at(row, start, length, KV * GROUP, GROUP, SIZE)
    q, d_out = tl.load(gQkv + in_qkv), tl.load(gDOut + in_out)
    delta = tl.sum(d_out.to(tl.float32) * tl.load(gOut + in_out).to(tl.float32), 1)
    tl.store(gDeltas + folded, delta, inside)
    log_total, last_key = tl.load(gLogTotals + folded, inside, float("inf")), prompt + row // GROUP
    dq = tl.zeros((ROWS, SIZE), tl.float32)
    for begin in range(0, prompt + tl.minimum((first + ROWS - 1) // GROUP + 1, length), KEYS):
        key = begin + tl.arange(0, KEYS)
        k, v = _load_keys(gQkv, key, start, length, prompt_start, prompt, KV, GROUP, SIZE)
        weights = tl.exp2(tl.dot(q, k.T) * SCALE - log_total[:, None])
        weights = tl.where(key[None, :] <= last_key[:, None], weights, 0)
        dq = tl.dot((weights * (tl.dot(d_out, v.T) - delta[:, None])).to(k.dtype), k, dq)
    dq = _turned_back(dq * SIZE**-0.5, gRope, start + tl.minimum(row // GROUP, length - 1))
    tl.store(gDQkv + in_qkv, dq, inside[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _keys_back(
    gQkv: tl.tensor,
    gParts: tl.tensor,
    gDOut: tl.tensor,
    gLogTotals: tl.tensor,
    gDeltas: tl.tensor,
    gQueryBounds: tl.tensor,
    gKeyBounds: tl.tensor,
    gKeyIndex: tl.tensor,
    tokens: tl.tensor,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    start, length, prompt_start, prompt = _segment(gQueryBounds, gKeyBounds, gKeyIndex)
    first = tl.program_id(0) * KEYS
    if first >= prompt + length:
        return
    SCALE: tl.constexpr = LOG2_E * SIZE**-0.5
    key = first + tl.arange(0, KEYS)
    k, v = _load_keys(gQkv, key, start, length, prompt_start, prompt, KV, GROUP, SIZE)
    first_row, folded = (key - prompt) * GROUP, (tl.program_id(2) * tokens + start) * GROUP
    dk, dv = tl.zeros((KEYS, SIZE), tl.float32), tl.zeros((KEYS, SIZE), tl.float32)
    for begin in range(tl.maximum(first - prompt, 0) * GROUP, length * GROUP, ROWS):
        row = begin + tl.arange(0, ROWS)
        q = tl.load(gQkv + _rows_at(row, start, length, KV * (GROUP + 2), GROUP, SIZE))
        d_out = tl.load(gDOut + _rows_at(row, start, length, KV * GROUP, GROUP, SIZE))
        log_total = tl.load(gLogTotals + folded + row, row < length * GROUP, float("inf"))
        delta = tl.load(gDeltas + folded + row, row < length * GROUP, 0)
        weights = tl.exp2(tl.dot(k, q.T) * SCALE - log_total[None, :])
        weights = tl.where(row[None, :] >= first_row[:, None], weights, 0)
        dv = tl.dot(weights.to(v.dtype), d_out, dv)
        dk = tl.dot((weights * (tl.dot(v, d_out.T) - delta[None, :])).to(k.dtype), q, dk)
    head = (tl.load(gKeyBounds + tl.program_id(1)) + key).to(tl.int64) * (2 * KV) + tl.program_id(2)
    at, inside = gParts + head[:, None] * SIZE + tl.arange(0, SIZE)[None, :], key < prompt + length
    tl.store(at, dk * SIZE**-0.5, inside[:, None])
    tl.store(at + KV * SIZE, dv, inside[:, None])


@triton.jit
def _gather(
    gParts: tl.tensor,
    gRope: tl.tensor,
    gDQkv: tl.tensor,
    gQueryBounds: tl.tensor,
    gKeyBounds: tl.tensor,
    gKeyIndex: tl.tensor,
    gFollowers: tl.tensor,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    start, length, _, prompt = _segment(gQueryBounds, gKeyBounds, gKeyIndex)
    if tl.program_id(0) * TOKENS >= length:
        return
    segment, head, column = tl.program_id(1), tl.program_id(2), tl.arange(0, SIZE)[None, :]
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    total = tl.zeros((TOKENS, SIZE), tl.float32)
    for reader in range(segment, segment + tl.load(gFollowers + segment) + 1):
        key = (tl.load(gKeyBounds + reader) + prompt + token).to(tl.int64)
        total += tl.load(gParts + (key * (2 * KV) + head) * SIZE + column, token < length, 0)
    if head < KV:
        total = _turned_back(total, gRope, start + tl.minimum(token.reshape(TOKENS), length - 1))
    at = ((start + token) * (KV * (GROUP + 2)) + KV * GROUP + head) * SIZE + column
    tl.store(gDQkv + at, total, token < length)
