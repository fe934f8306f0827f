"""The baseline to beat: a rollout in plain PyTorch, with one CUDA graph per decode step.

It shares no code with the engine. QKV and gate/up are one product each, one compiled function
serves every layer, a KV head's queries are folded into one masked SDPA call, sampling is compiled,
and each prompt is prefilled once and copied to its group.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from drgrpo.bench.timing import Sample, Task, left_padded
from drgrpo_kernels.capture import capture, side_stream

STOP_CHECK_EVERY = 16  # steps; each check makes the host wait for the GPU


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    query_norm: Tensor | None
    key_norm: Tensor | None
    output: Tensor
    output_bias: Tensor | None
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    keys: Tensor  # [N, KV heads, slots, head size]
    values: Tensor


def _layer(source: Any, cache_shape: tuple[int, ...]) -> Layer:
    attention, mlp = source.self_attn, source.mlp
    parts = (attention.q_proj, attention.k_proj, attention.v_proj)
    qkv = torch.cat([part.weight for part in parts])
    normed = hasattr(attention, "q_norm")
    return Layer(
        attention_norm=source.input_layernorm.weight,
        qkv=qkv,
        qkv_bias=None if parts[0].bias is None else torch.cat([part.bias for part in parts]),
        query_norm=attention.q_norm.weight if normed else None,
        key_norm=attention.k_norm.weight if normed else None,
        output=attention.o_proj.weight,
        output_bias=attention.o_proj.bias,
        mlp_norm=source.post_attention_layernorm.weight,
        gate_up=torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
        down=mlp.down_proj.weight,
        keys=qkv.new_zeros(cache_shape),
        values=qkv.new_zeros(cache_shape),
    )


def _norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else torch.rms_norm(x, x.shape[-1:], weight, eps)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)


def _project(layer: Layer, x: Tensor, cos: Tensor, sin: Tensor, eps: float) -> list[Tensor]:
    """x[..., width] to rotated queries, rotated keys and values, each [..., heads, head size]."""
    _, kv_heads, _, size = layer.keys.shape
    qkv = linear(_norm(x, layer.attention_norm, eps), layer.qkv, layer.qkv_bias)
    heads = qkv.unflatten(-1, (-1, size))
    q, k, v = heads.split([heads.shape[-2] - 2 * kv_heads, kv_heads, kv_heads], -2)
    q, k = _norm(q, layer.query_norm, eps), _norm(k, layer.key_norm, eps)
    return [_rotate(q, cos, sin), _rotate(k, cos, sin), v]


def _finish(layer: Layer, x: Tensor, attended: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The stream and the MLP's output. The next layer adds them, fused into its norm."""
    x = x + linear(attended, layer.output, layer.output_bias)
    gate, up = linear(_norm(x, layer.mlp_norm, eps), layer.gate_up).chunk(2, -1)
    return x, linear(silu(gate) * up, layer.down)


def _decode_layer(
    layer: Layer, x: Tensor, delta: Tensor, shared: tuple[Tensor, ...], eps: float
) -> tuple[Tensor, Tensor]:
    cos, sin, mask, slot = shared
    x = x + delta
    q, k, v = _project(layer, x, cos, sin, eps)
    layer.keys.index_copy_(2, slot, k[:, :, None])
    layer.values.index_copy_(2, slot, v[:, :, None])
    folded = q.unflatten(1, (k.shape[1], -1))
    attended = scaled_dot_product_attention(folded, layer.keys, layer.values, mask)
    return _finish(layer, x, attended.flatten(1), eps)


class StockGraph:
    """Sized for one task. Call it with a number of new tokens and a seed."""

    @torch.no_grad()
    def __init__(self, model: Any, task: Task, greedy: bool = False) -> None:
        self.task, self.greedy, self.eps = task, greedy, model.config.rms_norm_eps
        backbone, device = model.base_model, model.device
        self.embedding, self.norm = backbone.embed_tokens.weight, backbone.norm.weight
        self.head = model.lm_head.weight
        self.prompts, real = (part.to(device) for part in left_padded(task.prompts))
        self.padding = (real == 0).sum(1)
        self.row_padding = self.padding.repeat_interleave(task.group_size)
        self.eos = torch.tensor(task.eos_ids or [-1], device=device)

        # SDPA pads a mask whose length is not a multiple of 16, in every layer.
        slots = -(-(self.prompts.shape[1] + task.new_tokens) // 16) * 16
        self.slots = torch.arange(slots, device=device)
        cos, sin = backbone.rotary_emb(self.slots.float(), self.slots[None])
        self.cos, self.sin = cos[0, :, None].clone(), sin[0, :, None].clone()
        cache_shape = (task.rows, model.config.num_key_value_heads, slots, cos.shape[-1])
        self.layers = [_layer(source, cache_shape) for source in backbone.layers]

        self.column = self.slots.new_zeros(1)  # of the next token
        self.token = self.slots.new_zeros(task.rows)
        self.lengths = self.slots.new_zeros(task.rows)
        self.done = self.slots.new_zeros(task.rows, dtype=torch.bool)
        self.tokens = self.slots.new_zeros(task.rows, task.new_tokens)
        self.logprobs = self.cos.new_zeros(task.rows, task.new_tokens)

        self.begin, self.decode_layer, self.sample = self._begin, _decode_layer, self._sample
        self.advance = self._step
        if device.type == "cuda":
            # The pattern matcher would turn a residual add into a copy and an addmm.
            self.compile(options={"pattern_matcher": False})
            self._capture()

    def compile(self, **options: Any) -> None:
        options |= {"fullgraph": True, "dynamic": False}
        self.begin = torch.compile(self._begin, **options)
        self.decode_layer = torch.compile(_decode_layer, **options)
        self.sample = torch.compile(self._sample, **options)

    @torch.no_grad()
    def __call__(self, new_tokens: int, seed: int) -> Sample:
        torch.manual_seed(seed)
        self._prefill()
        for step in range(1, new_tokens):
            if self.task.eos_ids and step % STOP_CHECK_EVERY == 0 and self.done.all():
                break
            self.advance()
        kept = slice(new_tokens)
        return Sample(
            self.tokens[:, kept].clone(), self.lengths.clone(), self.logprobs[:, kept].clone()
        )

    def _capture(self) -> None:
        self._prefill()
        with side_stream():
            self._step()  # compiles and tunes, which a capture cannot hold
        self.advance = capture(self._step)[0].replay

    def _prefill(self) -> None:
        (prompts, width), group = self.prompts.shape, self.task.group_size
        slots = self.slots[:width]
        positions = (slots - self.padding[:, None]).clamp(min=0)
        # A pad token sees only itself, which keeps its softmax finite.
        first = torch.minimum(self.padding[:, None], slots)
        mask = ((slots >= first[:, :, None]) & (slots <= slots[:, None]))[:, None]
        cos, sin = self.cos[positions], self.sin[positions]
        x = self.embedding[self.prompts]
        delta = torch.zeros_like(x)
        for layer in self.layers:
            x = x + delta
            q, k, v = (part.transpose(1, 2) for part in _project(layer, x, cos, sin, self.eps))
            for cache, new in ((layer.keys, k), (layer.values, v)):
                cache.unflatten(0, (prompts, group))[:, :, :, :width] = new[:, None]
            k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
            attended = scaled_dot_product_attention(q, k, v, mask)
            x, delta = _finish(layer, x, attended.transpose(1, 2).flatten(2), self.eps)
        for state in (self.column, self.lengths, self.done):
            state.zero_()
        self.sample(*(part[:, -1].repeat_interleave(group, 0) for part in (x, delta)))

    def _step(self) -> None:
        x, delta, shared = self.begin()
        for layer in self.layers:
            x, delta = self.decode_layer(layer, x, delta, shared, self.eps)
        self.sample(x, delta)

    def _begin(self) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        slot = self.column + self.prompts.shape[1] - 1
        position = slot - self.row_padding
        seen = (self.slots >= self.row_padding[:, None]) & (self.slots <= slot)
        x = self.embedding[self.token]
        mask = torch.where(seen, 0.0, -torch.inf).to(x.dtype)[:, None, None]
        return x, torch.zeros_like(x), (self.cos[position], self.sin[position], mask, slot)

    def _sample(self, x: Tensor, delta: Tensor) -> None:
        logits = linear(_norm(x + delta, self.norm, self.eps), self.head)
        scores = logits.float()
        if not self.greedy:
            scores = scores - torch.log(-torch.log(torch.rand_like(scores)))
        token = scores.argmax(1, keepdim=True)
        logprob = logits.gather(1, token).float() - logits.float().logsumexp(1, keepdim=True)
        self.tokens.index_copy_(1, self.column, token)
        self.logprobs.index_copy_(1, self.column, logprob)
        self.token.copy_(token[:, 0])
        self.lengths.add_(~self.done)
        self.done.logical_or_((token == self.eos).any(1))
        self.column.add_(1)
