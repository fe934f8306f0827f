"""A model's weights in the fused layout that we compute with, and the forward pass over them."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from drgrpo.errors import UserError
from drgrpo.model.attention import packed_attention
from drgrpo.model.families import FAMILIES
from drgrpo.model.packing import Packed
from drgrpo.model.shape import Shape
from drgrpo_kernels.attention import rotate


class Layer(nn.Module):
    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    query_norm: Tensor | None
    key_norm: Tensor | None
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor, rope: Tensor, packed: Packed) -> Tensor:
        before, after = _layer_halves(compiled=x.is_cuda and torch.is_grad_enabled())
        q, k, v = before(self, *_varying(x, rope, packed.key_index))
        return after(self, *_varying(x, packed_attention(q, k, v, packed)))

    def normalise_heads(self, qkv: Tensor) -> Tensor:
        """Qwen3's RMSNorm on each query and key head of qkv[T, (Hq + 2 Hkv) D]."""
        if self.query_norm is None:
            return qkv
        q, k, v = self._heads(qkv)
        size, eps = (self.shape.head_size,), self.shape.norm_eps
        q, k = F.rms_norm(q, size, self.query_norm, eps), F.rms_norm(k, size, self.key_norm, eps)
        return torch.cat([q, k, v], 1).flatten(1)

    def before_attention(self, x: Tensor, rope: Tensor, key_index: Tensor) -> tuple[Tensor, ...]:
        qkv = F.linear(self._norm(x, self.attention_norm), self.qkv, self.qkv_bias)
        q, k, v = self._heads(self.normalise_heads(qkv))
        # Gathered in fp32, so that a prompt's gradient is summed over its group in fp32.
        k, v = (h.index_select(0, key_index).to(x.dtype) for h in (rotate(k, rope), v.float()))
        return rotate(q, rope).to(x.dtype), k, v

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + F.linear(attended.flatten(1), self.out)
        normed = self._norm(x, self.mlp_norm)
        # Two products: joining their gradients into one tensor would slow the SwiGLU's by half.
        gate, up = (F.linear(normed, weight) for weight in self.gate_up.chunk(2))
        if torch.compiler.is_compiling():
            # Recomputing the SwiGLU, fused into its own gradient, saves a quarter of the memory.
            return x + checkpoint(_project_down, gate, up, self.down, use_reentrant=False)
        return x + _project_down(gate, up, self.down)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, self.shape.norm_eps)

    def _heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        heads = [self.shape.query_heads, self.shape.kv_heads, self.shape.kv_heads]
        return qkv.unflatten(1, (-1, self.shape.head_size)).split_with_sizes(heads, 1)


class Decoder(nn.Module):
    """Holds its own copy of a transformers model's weights, at addresses that never change."""

    embedding: Tensor
    final_norm: Tensor
    untied_head: Tensor | None
    frequencies: Tensor

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device | None = None) -> None:
        super().__init__()
        self.device = device or model.device
        self.shape, family = Shape.of(model.config), FAMILIES[model.config.model_type]
        self.recompute = False  # run each layer again in the backward pass, to keep less
        self.layers = [Layer(self.shape) for _ in range(self.shape.layers)]
        # By transformers' names: the weight of ours that holds each, and its rows there.
        self.places: dict[str, tuple[Tensor, slice]] = {}
        source = dict(model.named_parameters())
        self._allocate(self, "embedding", ["model.embed_tokens.weight"], source, dtype)
        self._allocate(self, "final_norm", ["model.norm.weight"], source, dtype)
        self._allocate(self, "untied_head", ["lm_head.weight"], source, dtype)
        for index, layer in enumerate(self.layers):
            self.add_module(f"layer{index}", layer)
            for name, parts in family.parts.items():
                names = [f"model.layers.{index}.{part}" for part in parts]
                self._allocate(layer, name, names, source, dtype)
        _check_covered(source, self.places)

        # Built anew, since model.to(bfloat16) rounds the model's own frequencies.
        rotary = type(model.model.rotary_emb)(model.config)
        self.register_buffer("frequencies", rotary.inv_freq.to(self.device, torch.float32))
        self._has_rope = family.has_rope(model.config)
        # No kernel knows of multipliers: they move to the angles, and to a pass's two ends.
        embedding, scores, residual, self._logits_scale = family.multipliers(model.config)
        self._embedding_scale = embedding / residual
        self._head_scale = (scores * self.shape.head_size**0.5) ** 0.5 if scores else 1.0
        self.rope_scale = float(rotary.attention_scaling) * self._head_scale
        self.load(model)

    @property
    def head(self) -> Tensor:
        return self.embedding if self.untied_head is None else self.untied_head

    @torch.no_grad()
    def load(self, model: Any) -> None:
        source = dict(model.named_parameters())
        torch._foreach_copy_(list(self.views.values()), [source[name] for name in self.views])

    @cached_property
    def views(self) -> dict[str, Tensor]:
        """Our weights, by transformers' names."""
        return {name: weight.detach()[rows] for name, (weight, rows) in self.places.items()}

    def rope(self, positions: Tensor) -> Tensor:
        """fp32 [T, D]: D/2 cosines, then D/2 sines."""
        angles = positions[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], -1) * self.rope_scale

    def by_layer(self, rope: Tensor) -> list[Tensor]:
        """Each layer's angles. Those of a layer without RoPE are 0."""
        if all(self._has_rope):
            return [rope] * len(self.layers)
        still = torch.zeros_like(rope)
        still[:, : self.shape.head_size // 2] = self._head_scale
        return [rope if self._has_rope[index] else still for index in range(len(self.layers))]

    def entering(self, x: Tensor) -> Tensor:
        """From embeddings to the first layer's input, and likewise back for their gradients."""
        return x if self._embedding_scale == 1 else x * self._embedding_scale

    def leaving(self, normed: Tensor) -> Tensor:
        """From the last norm's output to the head's input, and likewise back."""
        return normed if self._logits_scale == 1 else normed * self._logits_scale

    def forward(self, packed: Packed) -> Tensor:
        """The head's input, [T, width]."""
        x = self.entering(F.embedding(packed.tokens, self.embedding))
        ropes = self.by_layer(self.rope(packed.positions))
        for layer, rope in zip(self.layers, ropes, strict=True):
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(
                    layer, x, rope, packed, use_reentrant=False, preserve_rng_state=False
                )
            else:
                x = layer(x, rope, packed)
        return self.leaving(F.rms_norm(x, x.shape[1:], self.final_norm, self.shape.norm_eps))

    def _allocate(
        self,
        owner: nn.Module,
        name: str,
        parts: list[str],
        source: dict[str, Tensor],
        dtype: torch.dtype,
    ) -> None:
        if parts[0] not in source:
            owner.register_parameter(name, None)
            return
        first, sizes = source[parts[0]], [len(source[part]) for part in parts]
        weight = nn.Parameter(
            torch.empty(sum(sizes), *first.shape[1:], dtype=dtype, device=self.device)
        )
        owner.register_parameter(name, weight)
        for index, part in enumerate(parts):
            self.places[part] = weight, slice(sum(sizes[:index]), sum(sizes[: index + 1]))


def _project_down(gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(gate) * up, down)


def _check_covered(source: dict[str, Tensor], places: dict[str, Any]) -> None:
    if unknown := sorted(source.keys() - places.keys()):
        raise UserError(
            f"The model has a weight that its family does not, {unknown[0]}: "
            "pass a plain causal language model, with any adapters merged."
        )


@cache
def _layer_halves(compiled: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Compiled once for all layers: Dynamo treats a layer's weights as inputs."""
    before, after = Layer.before_attention, Layer.after_attention
    if compiled:
        return torch.compile(before, fullgraph=True), torch.compile(after, fullgraph=True)
    return before, after


def _varying(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Marks the token count as dynamic, so that a new batch never compiles again."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensors
