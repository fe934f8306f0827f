"""Awkward inputs for each training op. A case gives one result, so an op may have several."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from drgrpo_kernels.training import reference
from drgrpo_kernels.verify.case import Case, Draw

# A prompt's length, then its completions': on both sides of every tile's edge.
GROUPS = ((1, 1, 130), (70, 64, 2, 63, 129), (128,), (33, 19, 65))
TOKENS = sum(map(sum, GROUPS))
UNUSED_ROWS = 11  # of the head: no token has them


def cases(
    ops: Any, width: int, mlp_width: int, heads: tuple[int, int, int], vocab_rows: int
) -> list[Case]:
    """`heads` is Hq, Hkv and D."""

    def case(name: str, call: Callable[..., Tensor], arguments: Callable[[Draw], Any]) -> Case:
        return Case(name, partial(call, ops), partial(call, reference), arguments)

    def rows(draw: Draw) -> tuple[Any, ...]:
        return *(draw.normal(TOKENS, width, scale=3) for _ in range(3)), draw.normal(width)

    def attention(draw: Draw) -> tuple[Any, ...]:
        query_heads, kv_heads, size = heads
        qkv, layout = (
            draw.normal(TOKENS, (query_heads + 2 * kv_heads) * size),
            segments(draw.device),
        )
        out = reference.attend(qkv, layout, kv_heads, size)[0]
        return qkv, draw.normal(*out.shape), out, rope(draw), (layout, kv_heads, size)

    def rope(draw: Draw) -> Tensor:
        turns = draw.normal(TOKENS, heads[2] // 2, scale=3).float()
        return torch.cat([turns.cos(), turns.sin()], 1)

    def angles(draw: Draw) -> tuple[Any, ...]:
        return attention(draw)[0], rope(draw), heads[0] + heads[1]

    def mlp(draw: Draw) -> tuple[Any, ...]:
        weight = draw.normal(2 * mlp_width, width, scale=width**-0.5)
        down = draw.normal(width, mlp_width, scale=width**-0.5)
        return draw.normal(TOKENS, width), weight, down, draw.normal(TOKENS, 2 * mlp_width)

    def logits(draw: Draw) -> tuple[Any, ...]:
        vocab = vocab_rows - UNUSED_ROWS
        values, targets = draw.normal(64, vocab_rows, scale=2), draw.order(vocab)[:64]
        values[:, vocab:] = 100
        values[0, targets[0]], targets[1] = 14, vocab - 1  # nearly certain; the last token
        return values, targets, vocab, 1.25, 100 * draw.normal(64).float()

    return [
        case("norm", _norm, rows),
        case("norm, backward", _norm_backward, rows),
        case("norm's weight, backward", _norm_weight, rows),
        case("RoPE", _rotated, angles),
        case("attention", _attended, attention),
        case("attention, backward", _attended_backward, attention),
        case("SwiGLU", _gated, mlp),
        case("SwiGLU, backward", _gated_backward, mlp),
        case("softmax", _scored, logits),
        case("softmax, backward", _scored_backward, logits),
    ]


def segments(device: str) -> reference.Segments:
    lengths, keys, followers = [length for group in GROUPS for length in group], [], []
    owns = iter(torch.arange(TOKENS, device=device).split(lengths))
    for group in GROUPS:
        keys.append(prompt := next(owns))
        keys += [torch.cat([prompt, next(owns)]) for _ in group[1:]]
        followers += [len(group) - 1, *[0] * len(group[1:])]
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    bounds = (ints([0, *accumulate(each)]) for each in (lengths, map(len, keys)))
    query_bounds, key_bounds = bounds
    longest = max(lengths), max(map(len, keys))
    return reference.Segments(query_bounds, key_bounds, torch.cat(keys), ints(followers), *longest)


def _norm(ops: Any, x: Tensor, change: Tensor, _: Tensor, weight: Tensor) -> Tensor:
    return torch.cat([*ops.add_norm(x, change, weight, 0.5), ops.add_norm(x, None, weight, 0.5)[1]])


def _norm_backward(
    ops: Any, x: Tensor, d_normed: Tensor, d_total: Tensor, weight: Tensor
) -> Tensor:
    both = (ops.add_norm_backward(d_normed, d, x, weight, 0.5)[0] for d in (d_total, None))
    return torch.cat([*both])


def _norm_weight(ops: Any, x: Tensor, d_normed: Tensor, d_total: Tensor, weight: Tensor) -> Tensor:
    return ops.add_norm_backward(d_normed, d_total, x, weight, 0.5)[1].sum(0, keepdim=True)


def _rotated(ops: Any, qkv: Tensor, rope: Tensor, heads: int) -> Tensor:
    turned = qkv.clone()
    ops.rotate_(turned, rope, heads)
    return turned


def _attended(
    ops: Any, qkv: Tensor, d_out: Tensor, out: Tensor, rope: Tensor, layout: Any
) -> Tensor:
    return ops.attend(qkv, *layout)[0]


def _attended_backward(
    ops: Any, qkv: Tensor, d_out: Tensor, out: Tensor, rope: Tensor, layout: Any
) -> Tensor:
    return ops.attend_backward(d_out, qkv, out, ops.attend(qkv, *layout)[1], rope, *layout)


def _gated(ops: Any, x: Tensor, weight: Tensor, down: Tensor, gate_up: Tensor) -> Tensor:
    return torch.cat(ops.gated(x, weight), 1)


def _gated_backward(ops: Any, x: Tensor, weight: Tensor, down: Tensor, gate_up: Tensor) -> Tensor:
    gradient = gate_up.clone()
    ops.gated_backward_(x, down, gradient)
    return gradient


def _scored(
    ops: Any, logits: Tensor, targets: Tensor, vocab: int, scale: float, _: Tensor
) -> Tensor:
    return torch.stack(ops.score(logits, targets, vocab, scale))


def _scored_backward(
    ops: Any, logits: Tensor, targets: Tensor, vocab: int, scale: float, slopes: Tensor
) -> Tensor:
    gradient = logits.clone()
    ops.score_backward_(gradient, targets, vocab, scale, slopes, 30.0)
    return gradient
