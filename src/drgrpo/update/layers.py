"""The decoder's layers and their gradient, written out by hand on fused ops.

Each weight's gradient is added in fp32 by its own product.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drgrpo.model.decoder import Decoder, Layer
from drgrpo.model.packing import Packed
from drgrpo.update.weights import Weights


class Kept(NamedTuple):
    """What a layer's gradient needs."""

    x: Tensor
    normed: Tensor
    unnormed_qkv: Tensor | None
    qkv: Tensor
    attended: Tensor
    log_totals: Tensor | None
    middle: Tensor
    middle_normed: Tensor
    gate_up: Tensor
    hidden: Tensor


class Layers:
    """`ops` is drgrpo_kernels.training.fused, or its reference. Call it under no_grad."""

    def __init__(self, ops: Any, decoder: Decoder, packed: Packed, weights: Weights | None) -> None:
        self._ops, self._decoder, self._packed, self._weights = ops, decoder, packed, weights
        self._shape = decoder.shape
        self._layout = packed.segments, self._shape.kv_heads, self._shape.head_size
        self._kept: list[Kept | Tensor] = []
        self._norm_parts: dict[torch.Size, dict[Tensor, Tensor]] = {}  # summed in one launch

    def forward(self) -> Tensor:
        """The head's input, [T, width]."""
        decoder, packed = self._decoder, self._packed
        x, change = decoder.entering(F.embedding(packed.tokens, decoder.embedding)), None
        ropes = decoder.by_layer(decoder.rope(packed.positions))
        self._ropes, self._ones = (
            dict(zip(decoder.layers, ropes, strict=True)),
            x.new_ones(len(x), 1),
        )
        for layer in decoder.layers:
            kept = self._layer(layer, x, change)
            x, change = kept.middle, F.linear(kept.hidden, layer.down)
            if self._weights is not None:
                self._kept.append(kept.x if decoder.recompute else kept)
            del kept
        self._last, normed = self._ops.add_norm(x, change, decoder.final_norm, self._shape.norm_eps)
        return decoder.leaving(normed)

    def backward(self, d_normed: Tensor) -> Tensor:
        """From the gradient of what `forward` gave to that of the tokens' embeddings."""
        d_normed = self._decoder.leaving(d_normed)
        dx = self._norm_back(d_normed, None, self._last, self._decoder.final_norm)
        del d_normed
        for layer in reversed(self._decoder.layers):
            kept = self._kept.pop()
            if isinstance(kept, Tensor):
                kept = self._layer(layer, kept, None)
            dx = self._layer_back(layer, kept, dx)
        assert self._weights is not None
        while self._norm_parts:
            _, parts = self._norm_parts.popitem()
            for weight, total in zip(parts, torch.stack([*parts.values()]).sum(1), strict=True):
                self._weights.add(weight, total)
        return self._decoder.entering(dx)

    def _layer(self, layer: Layer, x: Tensor, change: Tensor | None) -> Kept:
        """All but the last product."""
        ops, shape = self._ops, self._shape
        x, normed = ops.add_norm(x, change, layer.attention_norm, shape.norm_eps)
        qkv, unnormed = F.linear(normed, layer.qkv, layer.qkv_bias), None
        if layer.query_norm is not None:
            qkv, unnormed = qkv.clone(), qkv
            for heads, weight in self._normed_heads(layer, qkv):
                rows = heads.reshape(-1, shape.head_size)
                heads.copy_(ops.add_norm(rows, None, weight, shape.norm_eps)[1].view(heads.shape))
        ops.rotate_(qkv, self._ropes[layer], shape.query_heads + shape.kv_heads)
        attended, log_totals = ops.attend(qkv, *self._layout)
        change = F.linear(attended, layer.out)
        middle, again = ops.add_norm(x, change, layer.mlp_norm, shape.norm_eps)
        gate_up, hidden = ops.gated(again, layer.gate_up)
        return Kept(x, normed, unnormed, qkv, attended, log_totals, middle, again, gate_up, hidden)

    def _layer_back(self, layer: Layer, kept: Kept, dx: Tensor) -> Tensor:
        assert self._weights is not None
        ops, shape, add_product = self._ops, self._shape, self._weights.add_product
        add_product(layer.down, dx, kept.hidden)
        ops.gated_backward_(dx, layer.down, kept.gate_up)
        d_gate_up = kept.gate_up
        add_product(layer.gate_up, d_gate_up, kept.middle_normed)
        dx = self._norm_back(d_gate_up @ layer.gate_up, dx, kept.middle, layer.mlp_norm)

        add_product(layer.out, dx, kept.attended)
        forward = kept.qkv, kept.attended, kept.log_totals, self._ropes[layer]
        d_qkv = ops.attend_backward(dx @ layer.out, *forward, *self._layout)
        if kept.unnormed_qkv is not None:
            both = self._normed_heads(layer, d_qkv), self._normed_heads(layer, kept.unnormed_qkv)
            for (d_heads, weight), (heads, _) in zip(*both, strict=True):
                d_rows, rows = (each.reshape(-1, shape.head_size) for each in (d_heads, heads))
                d_heads.copy_(self._norm_back(d_rows, None, rows, weight).view(heads.shape))
        if layer.qkv_bias is not None and layer.qkv_bias.requires_grad:
            add_product(layer.qkv_bias, self._ones, d_qkv)  # twice as fast as a sum
        add_product(layer.qkv, d_qkv, kept.normed)
        return self._norm_back(d_qkv @ layer.qkv, dx, kept.x, layer.attention_norm)

    def _norm_back(self, d_normed: Tensor, dx: Tensor | None, x: Tensor, weight: Tensor) -> Tensor:
        dx, d_weight = self._ops.add_norm_backward(d_normed, dx, x, weight, self._shape.norm_eps)
        if weight.requires_grad:
            self._norm_parts.setdefault(d_weight.shape, {})[weight] = d_weight
        return dx

    def _normed_heads(self, layer: Layer, qkv: Tensor) -> list[tuple[Tensor, Any]]:
        """Qwen3's queries and keys, each with its norm's weight."""
        q, k, _ = qkv.tensor_split(
            [self._shape.attention_width, -self._shape.kv_heads * self._shape.head_size], 1
        )
        return [(q, layer.query_norm), (k, layer.key_norm)]
