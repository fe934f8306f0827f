"""One decode step of a transformers model, with its attention done by the fused kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutputWithPast

Attend = Callable[..., Tensor]  # takes the arguments of drgrpo_kernels.attention.decode_attention


def projections(layer: Any) -> list[torch.nn.Linear]:
    return [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]


class FusedDecode:
    """Runs the model's own norms, MLPs and output projections around the kernel.

    The kernel takes q, k and v side by side, so this holds a joined copy of their weights.
    """

    def __init__(self, backbone: Any, attend: Attend) -> None:
        self.backbone, self.attend = backbone, attend
        query, key, value = projections(backbone.layers[0])
        layers = len(backbone.layers)
        outputs = query.out_features + key.out_features + value.out_features
        with torch.inference_mode(False):
            self.weight = query.weight.new_empty(layers, outputs, query.in_features)
            self.bias = None if query.bias is None else query.bias.new_empty(layers, outputs)
        for tensor in (self.weight, self.bias):
            if tensor is not None:
                # Otherwise a CUDA graph copies the tensor before every replay.
                torch._dynamo.mark_static_address(tensor)

    @torch.no_grad()
    def refresh(self) -> None:
        for index, layer in enumerate(self.backbone.layers):
            torch.cat([linear.weight for linear in projections(layer)], out=self.weight[index])
            if self.bias is not None:
                torch.cat([linear.bias for linear in projections(layer)], out=self.bias[index])

    def step(self, tokens: Tensor, positions: Tensor, cache: Any, padding: Tensor) -> Any:
        """tokens[N, 1], positions[N or 1, 1], and padding[N], each row's count of pad tokens."""
        count = len(tokens)
        # The rotary module answers in the dtype of its first argument, with each half repeated.
        cos, sin = self.backbone.rotary_emb(padding.float(), positions)
        half = cos.shape[-1] // 2
        rope = torch.cat([cos[:, 0, :half], sin[:, 0, :half]], -1).expand(count, -1).contiguous()

        lengths = [stored.cumulative_length for stored in cache.layers]
        zero = torch.zeros_like(padding)
        slot = torch.arange(count, device=tokens.device)
        columns = (zero, zero, slot, padding, lengths[0].expand(count))
        # A static cache is one long page for each row, and its rows share no prompt.
        tables = torch.stack([column.int() for column in columns], 1), slot.int()[:, None]
        torch._foreach_add_(lengths, 1)  # one launch for all layers

        hidden = self.backbone.embed_tokens(tokens)
        for index, layer in enumerate(self.backbone.layers):
            bias = None if self.bias is None else self.bias[index]
            qkv = functional.linear(layer.input_layernorm(hidden)[:, 0], self.weight[index], bias)
            hidden = self._finish_layer(layer, hidden, qkv, rope, tables, cache.layers[index])
        return BaseModelOutputWithPast(self.backbone.norm(hidden), cache)

    def _finish_layer(
        self, layer: Any, hidden: Tensor, qkv: Tensor, rope: Tensor, tables: Any, stored: Any
    ) -> Tensor:
        attended = self.attend(qkv, rope, *tables, stored.keys, stored.values)
        hidden = hidden + layer.self_attn.o_proj(attended[:, None])
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))
