"""Computes the prompts' keys and values into the cache, once for each group."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from drgrpo.model.attention import packed_attention, uses_flash
from drgrpo.model.decoder import Decoder
from drgrpo.model.packing import Packed, pack
from drgrpo.rollout.cache import PROMPT_SLACK, Cache, power_of_two
from drgrpo.rollout.graphs import Graphs
from drgrpo.rollout.products import Products
from drgrpo_kernels.attention import rotate

TOKENS_AT_ONCE = 8192


class Prefill:
    def __init__(
        self, decoder: Decoder, products: Products, cache: Cache, graphs: Graphs | None
    ) -> None:
        self._decoder, self._products, self._cache = decoder, products, cache
        self._graphs = graphs if uses_flash(cache.keys) else None
        self._inputs: dict[tuple[int, ...], tuple[Packed, Tensor]] = {}

    def __call__(self, prompts: list[list[int]]) -> None:
        """Lays the prompts end to end from the start of the cache."""
        start, device = 0, self._cache.keys.device
        for run in runs_within(prompts, TOKENS_AT_ONCE):
            batch = prompts[run] if self._graphs is None else _rounded_up(prompts[run])
            packed = pack(batch, [[]] * len(batch), device)
            places = torch.arange(start, start + len(packed.tokens), device=device)
            if self._graphs is None:
                self._compute(packed, places)
            else:
                self._replay(self._graphs, packed, places)
            start += sum(map(len, prompts[run]))

    def _compute(self, packed: Packed, places: Tensor) -> None:
        decoder, cache, shape = self._decoder, self._cache, self._decoder.shape
        x, rope = decoder.embedding[packed.tokens], decoder.rope(packed.positions)
        caches = zip(cache.prompt_keys, cache.prompt_values, strict=True)
        for layer, (keys, values) in zip(decoder.layers, caches, strict=True):
            qkv = layer.normalise_heads(self._products.before_attention(x, layer))
            heads = qkv.unflatten(1, (-1, shape.head_size))
            turning, v = heads.tensor_split([-shape.kv_heads], 1)
            q, k = rotate(turning, rope).to(x.dtype).tensor_split([shape.query_heads], 1)
            keys.index_copy_(1, places, k.transpose(0, 1))
            values.index_copy_(1, places, v.transpose(0, 1))
            if layer is not decoder.layers[-1]:
                attended = packed_attention(q, k, v, packed).flatten(1)
                x = self._products.after_attention(x, attended, layer)

    def _replay(self, graphs: Graphs, packed: Packed, places: Tensor) -> None:
        """Launched one by one, these kernels would keep the GPU waiting for the host."""
        # FlashAttention uses the lengths only for their maximum, which may be too high.
        longest = [power_of_two(max(PROMPT_SLACK, *packed.query_lengths))]
        key = len(places), len(packed.query_lengths), *longest
        first_use = replace(packed, query_lengths=longest, key_lengths=longest), places
        static, static_places = self._inputs.setdefault(key, first_use)
        for name in ("tokens", "positions", "query_bounds", "key_bounds"):
            getattr(static, name).copy_(getattr(packed, name))
        static_places.copy_(places)
        graphs.run(key, partial(self._compute, static, static_places))


def _rounded_up(prompts: list[list[int]]) -> list[list[int]]:
    """Adds a filler prompt and empty ones, so that batches of similar size share a graph."""
    filler = [0] * (-sum(map(len, prompts)) % PROMPT_SLACK)
    return [*prompts, filler, *[[]] * (-len(prompts) % 8)]


def runs_within(prompts: list[list[int]], tokens: int) -> Iterator[slice]:
    """Cuts the prompts into runs of at most `tokens` tokens, or of one longer prompt."""
    start = total = 0
    for index, prompt in enumerate(prompts):
        if total and total + len(prompt) > tokens:
            yield slice(start, index)
            start, total = index, 0
        total += len(prompt)
    if total:
        yield slice(start, len(prompts))
