"""Causal attention over packed segments, for prefill and training."""

from typing import Protocol

import torch
from torch import Tensor

from drgrpo_kernels.training.reference import causal


class Bounded(Protocol):
    """Where each segment's queries and keys lie. The bounds are int32."""

    @property
    def query_bounds(self) -> Tensor: ...
    @property
    def key_bounds(self) -> Tensor: ...
    @property
    def query_lengths(self) -> list[int]: ...
    @property
    def key_lengths(self) -> list[int]: ...


def uses_flash(x: Tensor) -> bool:
    return x.is_cuda and x.dtype == torch.bfloat16


def packed_attention(q: Tensor, k: Tensor, v: Tensor, packed: Bounded) -> Tensor:
    """q[T, Hq, D] over k and v[K, Hkv, D]. A segment's queries are its last keys."""
    if uses_flash(q):
        # FlashAttention aligns its causal mask to the last key, which is what we need.
        return torch.ops.aten._flash_attention_forward(
            q,
            k,
            v,
            packed.query_bounds,
            packed.key_bounds,
            max(packed.query_lengths),
            max(packed.key_lengths),
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
        )[0]
    lengths = packed.key_lengths
    segments = zip(q.split(packed.query_lengths), k.split(lengths), v.split(lengths), strict=True)
    return torch.cat([causal(*segment) for segment in segments])
