"""One micro-batch through the decoder and back, up to the hidden states that score its targets.

AutogradPass is the plain form, for a CPU and for kernels=torch. FusedPass is the same mathematics
written out by hand on fused ops, with each weight's gradient added in fp32 by its own product.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drgrpo.model.decoder import Decoder, Layer
from drgrpo.model.packing import Packed
from drgrpo.train.weights import Weights


class AutogradPass:
    def __init__(self, decoder: Decoder, packed: Packed, weights: Weights | None = None) -> None:
        """Without `weights`, which take the gradient, nothing is kept for going back."""
        self._decoder, self._weights = decoder, weights
        with torch.set_grad_enabled(weights is not None):
            # Plain indexing adds its gradient in no fixed order on a CPU; index_select does.
            self.hidden = decoder(packed).index_select(0, packed.predictors)

    def add_product(self, weight: Tensor, d_out: Tensor, x: Tensor) -> None:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad.addmm_(d_out.T, x)

    def backward(self, d_hidden: Tensor) -> None:
        assert self._weights is not None
        self.hidden.backward(d_hidden)
        for weight in self._decoder.parameters():
            if weight.grad is not None:
                self._weights.add(weight, weight.grad)
                weight.grad = None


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


class FusedPass:
    """`ops` is drgrpo_kernels.training.fused, or its reference. Call it under no_grad."""

    def __init__(
        self, ops: Any, decoder: Decoder, packed: Packed, weights: Weights | None = None
    ) -> None:
        self._ops, self._decoder, self._packed, self._weights = ops, decoder, packed, weights
        self._shape, self._rope = decoder.shape, decoder.rope(packed.positions)
        self._layout = packed.segments, self._shape.kv_heads, self._shape.head_size
        self._kept: list[Kept | Tensor] = []
        self._norm_parts: dict[torch.Size, dict[Tensor, Tensor]] = {}  # summed in one launch
        x, change = F.embedding(packed.tokens, decoder.embedding), None
        self._ones = x.new_ones(len(x), 1)
        for layer in decoder.layers:
            kept = self._layer(layer, x, change)
            x, change = kept.middle, F.linear(kept.hidden, layer.down)
            if weights is not None:
                self._kept.append(kept.x if decoder.recompute else kept)
            del kept
        self._last, normed = ops.add_norm(x, change, decoder.final_norm, self._shape.norm_eps)
        self.hidden = normed.index_select(0, packed.predictors)

    def add_product(self, weight: Tensor, d_out: Tensor, x: Tensor) -> None:
        assert self._weights is not None
        self._weights.add_product(weight, d_out, x)

    def backward(self, d_hidden: Tensor) -> None:
        decoder, packed = self._decoder, self._packed
        # A prompt's last token scores the first of every completion.
        d_normed = torch.zeros_like(
            self._last, dtype=torch.promote_types(d_hidden.dtype, torch.float32)
        )
        d_normed.index_put_((packed.predictors,), d_hidden.to(d_normed.dtype), accumulate=True)
        dx = self._norm_back(d_normed.to(d_hidden.dtype), None, self._last, decoder.final_norm)
        del d_normed
        for layer in reversed(decoder.layers):
            kept = self._kept.pop()
            if isinstance(kept, Tensor):
                kept = self._layer(layer, kept, None)
            dx = self._layer_back(layer, kept, dx)
        assert self._weights is not None
        for parts in self._norm_parts.values():
            for weight, total in zip(parts, torch.stack([*parts.values()]).sum(1), strict=True):
                self._weights.add(weight, total)
        if decoder.embedding.requires_grad:
            self._weights.add_rows(decoder.embedding, packed.tokens, dx)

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
        ops.rotate_(qkv, self._rope, shape.query_heads + shape.kv_heads)
        attended, log_totals = ops.attend(qkv, *self._layout)
        change = F.linear(attended, layer.out)
        middle, again = ops.add_norm(x, change, layer.mlp_norm, shape.norm_eps)
        gate_up, hidden = ops.gated(again, layer.gate_up)
        return Kept(x, normed, unnormed, qkv, attended, log_totals, middle, again, gate_up, hidden)

    def _layer_back(self, layer: Layer, kept: Kept, dx: Tensor) -> Tensor:
        ops, shape = self._ops, self._shape
        self.add_product(layer.down, dx, kept.hidden)
        ops.gated_backward_(dx, layer.down, kept.gate_up)
        d_gate_up = kept.gate_up
        self.add_product(layer.gate_up, d_gate_up, kept.middle_normed)
        dx = self._norm_back(d_gate_up @ layer.gate_up, dx, kept.middle, layer.mlp_norm)

        self.add_product(layer.out, dx, kept.attended)
        forward = kept.qkv, kept.attended, kept.log_totals, self._rope
        d_qkv = ops.attend_backward(dx @ layer.out, *forward, *self._layout)
        if kept.unnormed_qkv is not None:
            both = self._normed_heads(layer, d_qkv), self._normed_heads(layer, kept.unnormed_qkv)
            for (d_heads, weight), (heads, _) in zip(*both, strict=True):
                d_rows, rows = (each.reshape(-1, shape.head_size) for each in (d_heads, heads))
                d_heads.copy_(self._norm_back(d_rows, None, rows, weight).view(heads.shape))
        if layer.qkv_bias is not None and layer.qkv_bias.requires_grad:
            self.add_product(layer.qkv_bias, self._ones, d_qkv)  # twice as fast as a sum
        self.add_product(layer.qkv, d_qkv, kept.normed)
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


Pass = AutogradPass | FusedPass
