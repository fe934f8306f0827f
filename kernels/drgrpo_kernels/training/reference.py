"""What each op computes. T tokens lie in segments; Hq and Hkv heads have size D."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drgrpo_kernels.attention import rotate
from drgrpo_kernels.pointwise import rms_norm_reference, swiglu_reference

# Finite, because the entropy multiplies each logit by its probability, and 0 · inf is NaN.
IMPOSSIBLE = -1e30


class Segments(NamedTuple):
    """A prompt attends to itself, and each of its completions to it and to itself."""

    query_bounds: Tensor  # int32 [segments + 1], into the tokens
    key_bounds: Tensor  # int32 [segments + 1], into key_index
    key_index: Tensor  # for each segment, its prompt's tokens if it is a completion, then its own
    followers: Tensor  # int32 [segments]: how many of the next segments are its completions
    most_queries: int
    most_keys: int


def add_norm(x: Tensor, change: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """x + change, and its RMSNorm."""
    total = x if change is None else x + change
    return total, rms_norm_reference(total, weight, eps)


def add_norm_backward(
    d_normed: Tensor, d_total: Tensor | None, total: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The gradient of both addends, and rows in fp32 that add up to the weight's."""
    dx, d_weight = _gradients(partial(rms_norm_reference, eps=eps), d_normed, total, weight)
    return dx if d_total is None else dx + d_total, _wide(d_weight)[None]


def rotate_(qkv: Tensor, rope: Tensor, heads: int) -> None:
    """RoPE on the first `heads` heads of qkv[T, (Hq + 2 Hkv) D]."""
    turning = qkv.unflatten(1, (-1, rope.shape[1]))[:, :heads]
    turning.copy_(rotate(turning, rope))


def attend(
    qkv: Tensor, segments: Segments, kv_heads: int, size: int
) -> tuple[Tensor, Tensor | None]:
    """[T, Hq D], and whatever `attend_backward` wants to be told."""
    q, k, v = _heads(qkv, kv_heads, size)
    attended = [causal(q[own].flatten(1, 2), k[at], v[at]) for own, at in _places(segments)]
    return torch.cat(attended).flatten(1), None


def attend_backward(
    d_out: Tensor,
    qkv: Tensor,
    out: Tensor,
    kept: Tensor | None,
    rope: Tensor,
    segments: Segments,
    kv_heads: int,
    size: int,
) -> Tensor:
    """The gradient of qkv before RoPE. As in FlashAttention, it rests on the rounded `out`."""
    d_qkv = torch.zeros_like(_wide(qkv))
    (q, k, v), (dq, dk, dv) = (_heads(each, kv_heads, size) for each in (qkv, d_qkv))
    d_out, out = (each.unflatten(1, (kv_heads, -1, size)) for each in (d_out, out))
    for own, at in _places(segments):
        scores = torch.einsum("thgd,shd->hgts", _wide(q[own]), _wide(k[at])) * size**-0.5
        weights = scores.masked_fill(at > own[:, None], -torch.inf).softmax(3).to(qkv.dtype)
        deltas = (d_out[own] * out[own]).sum(3).permute(1, 2, 0)[..., None]
        d_weights = torch.einsum("thgd,shd->hgts", d_out[own], v[at])
        d_scores = weights * (d_weights - deltas) * size**-0.5
        dq[own] += torch.einsum("hgts,shd->thgd", d_scores, k[at])
        dk[at] += torch.einsum("hgts,thgd->shd", d_scores, q[own])
        dv[at] += torch.einsum("hgts,thgd->shd", weights, d_out[own])
    cos, sin = rope.chunk(2, 1)
    rotate_(d_qkv, torch.cat([cos, -sin], 1), qkv.shape[1] // size - kv_heads)
    return d_qkv.to(qkv.dtype)


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention within one segment, whose queries are its last keys."""
    visible = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1)


def gated(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gate and up products, [T, 2 M], and their SwiGLU."""
    gate_up = F.linear(x, weight)
    return gate_up, swiglu_reference(gate_up)


def gated_backward_(d_out: Tensor, down: Tensor, gate_up: Tensor) -> None:
    """Overwrites gate_up with its gradient, given that of the SwiGLU's product with `down`."""
    gate_up.copy_(_gradients(swiglu_reference, d_out @ down, gate_up)[0])


def score(logits: Tensor, targets: Tensor, vocab: int, scale: float) -> tuple[Tensor, Tensor]:
    """Each target's log-prob and each row's entropy, under softmax(scale · logits[:, :vocab])."""
    return _score(logits, targets, vocab, scale)[:2]


def score_backward_(
    logits: Tensor, targets: Tensor, vocab: int, scale: float, slopes: Tensor, entropy_slope: float
) -> tuple[Tensor, Tensor]:
    """As `score`, and overwrites the logits with the gradient of what the two slopes weigh."""
    logprobs, entropy, log_total = _score(logits, targets, vocab, scale)
    every = _wide(logits) * scale - log_total[:, None]
    every[:, vocab:] = IMPOSSIBLE
    factor = -slopes * scale
    # The target's entry is worked out apart, as 1 − p is all rounding when p is near 1.
    gradient = every.exp() * factor[:, None]
    gradient.scatter_(1, targets[:, None], (factor * logprobs.expm1())[:, None])
    if entropy_slope:
        gradient -= entropy_slope * scale * every.exp() * (every + entropy[:, None])
    logits.copy_(gradient)
    return logprobs, entropy


def _heads(qkv: Tensor, kv_heads: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.unflatten(1, (-1, size)).tensor_split([-2 * kv_heads, -kv_heads], 1)
    return q.unflatten(1, (kv_heads, -1)), k, v


def _places(segments: Segments) -> Iterator[tuple[Tensor, Tensor]]:
    """Each segment's own tokens, and all that it attends to."""
    keys = segments.key_index.tensor_split(segments.key_bounds.tolist())[1:-1]
    for at, length in zip(keys, segments.query_bounds.diff().tolist(), strict=True):
        if length:
            yield at[-length:], at


def _score(
    logits: Tensor, targets: Tensor, vocab: int, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    unused = torch.arange(logits.shape[1], device=logits.device) >= vocab
    logits = _wide(logits).masked_fill(unused, IMPOSSIBLE)
    top = logits.amax(dim=1)
    shifted = (logits - top[:, None]) * scale
    weights = shifted.exp()
    total = weights.sum(dim=1)
    log_total = top * scale + total.log()
    chosen = logits.gather(1, targets[:, None])[:, 0] * scale - log_total
    return chosen, total.log() - (weights * shifted).sum(dim=1) / total, log_total


def _gradients(
    function: Callable[..., Tensor], d_out: Tensor, *inputs: Tensor
) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(function(*leaves), leaves, d_out)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
