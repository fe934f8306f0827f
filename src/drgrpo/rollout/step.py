"""One decode step: from each row's last token to its next, with nothing read back to the host."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from drgrpo.model.decoder import Decoder, Layer
from drgrpo.rollout.backend import fuses_gate_up, streams_weights
from drgrpo.rollout.cache import Cache
from drgrpo.rollout.sampling import Sampling
from drgrpo_kernels import attention, gate_up, linear, pointwise, sampling
from drgrpo_kernels.attention import LAST, PROMPT_LENGTH
from drgrpo_kernels.sampling import TOKEN

NO_TOKEN = -1


class Step:
    """Advances the first `count` rows of a cache, on our kernels or on their references."""

    def __init__(
        self, decoder: Decoder, cache: Cache, vocab_size: int, eos_ids: tuple[int, ...], cute: bool
    ) -> None:
        self.decoder, self.cache, self.vocab_size = decoder, cache, vocab_size
        device, capacity = cache.rows.device, cache.capacity
        self.eps = decoder.shape.norm_eps
        positions = torch.arange(capacity.longest_prompt + capacity.new_tokens, device=device)
        self.rope = decoder.rope(positions)
        self.stop_ids = torch.tensor([NO_TOKEN, *eos_ids], dtype=torch.int32, device=device)
        self.no_cutoffs = torch.full((capacity.slots,), -torch.inf, device=device)

        self.streams_weights = cute and streams_weights(decoder.shape)
        self.fuses_gate_up = cute and fuses_gate_up(decoder.shape)
        self.norm = pointwise.rms_norm if cute else pointwise.rms_norm_reference
        self.swiglu = pointwise.swiglu if cute else pointwise.swiglu_reference
        self.sample = sampling.sample if cute else sampling.reference
        if cute:
            # Overlap is safe: a step opens with plain launches, which wait for all before them.
            self.attention = partial(attention.decode_attention, overlap=True)
        else:
            bound = capacity.longest_prompt if device.type == "cuda" else None
            self.attention = partial(attention.reference, longest_prompt=bound)

    def __call__(self, count: int, settings: Sampling) -> None:
        cache, decoder = self.cache, self.decoder
        rows, lanes = cache.rows[:count], cache.lanes[:count]
        rope = self.rope[rows[:, PROMPT_LENGTH] + rows[:, LAST].long()]
        x = decoder.embedding[lanes[:, TOKEN]]

        few = self.streams_weights and count <= linear.MAX_ROWS
        run_layer = self._streamed_layer if few else self._cublas_layer
        caches = zip(cache.prompt_keys, cache.prompt_values, cache.keys, cache.values, strict=True)
        for layer, stored in zip(decoder.layers, caches, strict=True):
            x = run_layer(x, layer, (rope, rows, *stored))
        logits = F.linear(self.norm(x, decoder.final_norm, self.eps), decoder.head)

        used = logits[:, : self.vocab_size]
        self.sample(
            logits,
            settings.cutoffs(used) if settings.truncates else self.no_cutoffs[:count],
            self.stop_ids[:1] if settings.ignore_eos else self.stop_ids,
            rows,
            lanes,
            cache.tokens,
            cache.logprobs,
            self.vocab_size,
            settings.temperature,
            settings.max_new_tokens,
        )

    def _streamed_layer(self, x: Tensor, layer: Layer, context: tuple[Tensor, ...]) -> Tensor:
        """Five launches, each fetching its weights while those before it compute."""
        product = partial(linear.fused_linear, eps=self.eps, overlap=True)
        qkv = product(x, layer.qkv, norm=layer.attention_norm, bias=layer.qkv_bias)
        x = product(self.attention(layer.normalise_heads(qkv), *context), layer.out, residual=x)
        hidden = product(x, layer.gate_up, norm=layer.mlp_norm, gated=True)
        return product(hidden, layer.down, residual=x)

    def _cublas_layer(self, x: Tensor, layer: Layer, context: tuple[Tensor, ...]) -> Tensor:
        qkv = F.linear(self.norm(x, layer.attention_norm, self.eps), layer.qkv, layer.qkv_bias)
        x.addmm_(self.attention(layer.normalise_heads(qkv), *context), layer.out.T)
        normed = self.norm(x, layer.mlp_norm, self.eps)
        if self.fuses_gate_up and len(x) >= gate_up.MIN_ROWS:
            hidden = gate_up.gate_up(normed, layer.gate_up, overlap=True)
        else:
            hidden = self.swiglu(F.linear(normed, layer.gate_up))
        return x.addmm_(hidden, layer.down.T)
