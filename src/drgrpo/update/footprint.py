"""The bytes that each part of training takes, from a model's shape alone."""

from dataclasses import dataclass
from typing import Any, Self

from drgrpo.config.update import UpdateConfig
from drgrpo.model.shape import Shape
from drgrpo.rollout.prefill import KEYS_AT_ONCE, TOKENS_AT_ONCE
from drgrpo.rollout.step import PLAIN_LOGITS

LIBRARY_BYTES = 256 << 20  # cuBLAS's workspaces, the graphs and small tables
TABLE_BYTES = 64  # for each of a step's rows × its cap


@dataclass(frozen=True)
class Footprint:
    shape: Shape
    parameters: int  # of the matrices; norms and biases are a rounding error
    value_bytes: int
    fused: bool  # on our kernels, which keep half of what autograd does

    @classmethod
    def of(cls, architecture: Any, value_bytes: int, fused: bool) -> Self:
        shape = Shape.of(architecture)
        embeddings = shape.vocab_rows * (1 if architecture.tie_word_embeddings else 2)
        parameters = shape.width * (shape.layers * _linear_rows(shape) + embeddings)
        return cls(shape, parameters, value_bytes, fused)

    def trained(self, update: UpdateConfig) -> int:
        """A count of parameters."""
        sides = _linear_rows(self.shape) + 7 * self.shape.width
        return self.shape.layers * update.lora_rank * sides if update.lora_rank else self.parameters

    def weights(self, update: UpdateConfig | None) -> int:
        """Those that run, and in fp32 the masters and Adam's two moments."""
        if update is None:
            return self.parameters * self.value_bytes
        copied = self.parameters * bool(update.kl)
        if update.lora_rank:  # the base, and the merged copy of its linear layers
            merged = self.shape.layers * self.shape.width * _linear_rows(self.shape)
            copied = self.parameters + merged
        return self.trained(update) * (12 + self.value_bytes) + copied * self.value_bytes

    def working(self, rows: int, cap: int, longest: int) -> int:
        """What a rollout needs beside its cache. Work runs once before its graph is captured."""
        shape = self.shape
        prefill = TOKENS_AT_ONCE * (3 * shape.mlp_width + 6 * shape.qkv_width + 2 * shape.width)
        prefill += max(KEYS_AT_ONCE, 2 * longest) * shape.cache_values_per_token // shape.layers
        most = max(self.value_bytes * prefill, 32 * PLAIN_LOGITS)
        return 2 * most + LIBRARY_BYTES + TABLE_BYTES * rows * cap

    def logits(self, tokens: int) -> int:
        """Without our kernel they have several copies in fp32."""
        return tokens * self.shape.vocab_rows * (self.value_bytes + 20 * (not self.fused))

    def token(self, recompute: bool, scores: int = 0) -> int:
        """What a pass keeps for going back, and one layer's working space.

        `scores` is how many attention scores of a head are kept, where FlashAttention is missing.
        """
        shape = self.shape
        layer = 4 * shape.width + shape.attention_width + 3 * shape.mlp_width
        layer += shape.qkv_width * (1 + shape.head_norms)
        layer = layer * (2 - self.fused) + 2 * shape.query_heads * scores
        kept = shape.layers * shape.width + layer if recompute else shape.layers * layer
        working = max(2 * shape.mlp_width, 4 * shape.qkv_width) + 4 * shape.width
        return self.value_bytes * (kept + working) + self.key(recompute)

    def key(self, recompute: bool) -> int:
        """What each completion adds for each token of its prompt."""
        values = self.shape.cache_values_per_token // self.shape.layers
        copies = 0 if self.fused else 2 + (1 if recompute else self.shape.layers)
        return values * (4 + copies * self.value_bytes)


def _linear_rows(shape: Shape) -> int:
    """Each of a layer's seven matrices has the model's width on one side. These are the others."""
    return shape.qkv_width + shape.attention_width + 3 * shape.mlp_width
