"""Computes tokens' keys and values into their pages: prompts, refills and appended tokens alike."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drgrpo.model.attention import packed_attention, uses_flash
from drgrpo.model.decoder import Decoder
from drgrpo.model.packing import upload
from drgrpo.rollout.cache import Cache, power_of_two
from drgrpo.rollout.graphs import Graphs
from drgrpo.rollout.pages import PAGE, Pages
from drgrpo.rollout.products import Products
from drgrpo.rollout.scheduler import Segment
from drgrpo_kernels.attention import rotate

TOKENS_AT_ONCE = 4096
PLAIN_TOKENS_AT_ONCE = 512  # without FlashAttention, every score is held in memory
KEYS_AT_ONCE = 16_384  # unless one row has more
ROUND_TOKENS = 256


class Chunk(NamedTuple):
    """T tokens in S segments. Places are as `Pages.places` gives them."""

    tokens: Tensor  # [T], as are the next two
    positions: Tensor
    places: Tensor
    key_places: Tensor  # segment after segment, all that it attends to
    query_bounds: Tensor  # [S + 1], as is the next
    key_bounds: Tensor
    query_lengths: list[int]
    key_lengths: list[int]


class Prefill:
    def __init__(
        self, decoder: Decoder, products: Products, cache: Cache, graphs: Graphs | None
    ) -> None:
        self._decoder, self._products, self._cache = decoder, products, cache
        self._graphs = graphs if uses_flash(cache.keys) else None
        keys = max(KEYS_AT_ONCE, cache.capacity.tokens)
        self._inputs = cache.rows.new_empty(8 * TOKENS_AT_ONCE + keys)

    def __call__(self, segments: list[Segment], pages: Pages) -> None:
        """A prompt must come before the rows that attend to it."""
        for part in _chunks(segments, TOKENS_AT_ONCE if self._graphs else PLAIN_TOKENS_AT_ONCE):
            columns = [*zip(*(_describe(segment, pages) for segment in part), strict=True)]
            lengths = [[*map(len, column)] for column in (columns[0], columns[3])]
            arrays = [*map(np.concatenate, columns), *(np.cumsum([0, *each]) for each in lengths)]
            if self._graphs:
                arrays, lengths = _rounded_up(arrays, lengths)
            sizes = [*map(len, arrays)]
            inputs = self._inputs[: sum(sizes)]
            inputs.copy_(upload(arrays, inputs.device, np.int32))
            work = partial(self._compute, Chunk(*inputs.split(sizes), *lengths))
            if self._graphs:  # launched one by one, its kernels would keep the GPU waiting
                self._graphs.run((*sizes, *lengths[0], *lengths[1]), work)
            else:
                work()

    def _compute(self, chunk: Chunk) -> None:
        decoder, cache, shape = self._decoder, self._cache, self._decoder.shape
        x = decoder.entering(decoder.embedding[chunk.tokens])
        ropes = decoder.by_layer(decoder.rope(chunk.positions))
        head = torch.arange(shape.kv_heads, device=x.device)
        own, seen = (
            ((places // PAGE * shape.kv_heads)[:, None] + head) * PAGE + (places % PAGE)[:, None]
            for places in (chunk.places, chunk.key_places)
        )
        for layer, rope, *stored in zip(
            decoder.layers, ropes, cache.keys, cache.values, strict=True
        ):
            qkv = layer.normalise_heads(self._products.before_attention(x, layer))
            turning, v = qkv.unflatten(1, (-1, shape.head_size)).tensor_split([-shape.kv_heads], 1)
            q, k = rotate(turning, rope).to(x.dtype).tensor_split([shape.query_heads], 1)
            keys, values = (each.view(-1, shape.head_size) for each in stored)
            keys[own], values[own] = k, v
            if layer is not decoder.layers[-1]:
                attended = packed_attention(q, keys[seen], values[seen], chunk).flatten(1)
                x = self._products.after_attention(x, attended, layer)


def _chunks(segments: list[Segment], most_tokens: int) -> Iterator[list[Segment]]:
    """A segment that does not fit is cut, and its rest attends to the start through the cache."""
    part: list[Segment] = []
    tokens = keys = 0
    for segment in segments:
        while len(segment.tokens):
            taken = segment.tokens[: most_tokens - tokens]
            seen = segment.prompt_length + segment.start + len(taken)
            if part and (tokens == most_tokens or keys + seen > KEYS_AT_ONCE):
                yield part
                part, tokens, keys = [], 0, 0
                continue
            part.append(segment._replace(tokens=taken))
            tokens, keys, done = tokens + len(taken), keys + seen, len(taken)
            segment = segment._replace(tokens=segment.tokens[done:], start=segment.start + done)
    if part:
        yield part


def _describe(segment: Segment, pages: Pages) -> tuple[np.ndarray, ...]:
    """Its part of a chunk's first four fields."""
    own = np.arange(segment.start + len(segment.tokens))
    seen = places = pages.places(segment.slot, own)
    if segment.prompt_length:
        prompt = pages.places(segment.prompt_slot, np.arange(segment.prompt_length))
        seen = np.concatenate([prompt, places])
    new = slice(segment.start, None)
    return segment.tokens, segment.prompt_length + own[new], places[new], seen


def _rounded_up(
    arrays: list[np.ndarray], lengths: list[list[int]]
) -> tuple[list[np.ndarray], list[list[int]]]:
    """So that similar chunks share a graph. The added tokens belong to no segment."""
    tokens = len(arrays[0]) + -len(arrays[0]) % ROUND_TOKENS
    keys = power_of_two(max(tokens, len(arrays[3])))
    bounds = 1 + max(8, power_of_two(len(lengths[0])))
    arrays = [
        np.concatenate([array, np.full(size - len(array), array[-1] if index > 3 else 0)])
        for index, (array, size) in enumerate(
            zip(arrays, (tokens, tokens, tokens, keys, bounds, bounds), strict=True)
        )
    ]
    # FlashAttention uses the lengths only for their maximum, which may be too high.
    return arrays, [[power_of_two(max(ROUND_TOKENS, *lengths[0]))], [keys]]
