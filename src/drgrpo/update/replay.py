"""Short passes as CUDA graphs, because the GPU would finish each launch before the next arrives.

A pass is padded to round sizes, so that similar ones share their graphs. The padding has no
gradient and follows from the pass alone, so a resumed run still repeats bit for bit.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drgrpo.model.decoder import Decoder
from drgrpo.model.packing import Packed
from drgrpo.rollout.cache import power_of_two
from drgrpo.rollout.graphs import Graphs
from drgrpo.update.budget import bytes_per_token
from drgrpo.update.layers import Layers
from drgrpo.update.weights import Weights

ROUND_TOKENS, ROUND_SEGMENTS = 256, 32
INPUTS = "tokens", "positions", "key_index", "query_bounds", "key_bounds", "followers"


class Replay(NamedTuple):
    """Stands in for Layers, until the next one is made."""

    graphs: list[torch.cuda.CUDAGraph]
    rows: Tensor  # [padded tokens, width]: what each graph gives
    d_rows: Tensor  # the same shape: what the second takes

    def forward(self) -> Tensor:
        self.graphs[0].replay()
        return self.rows

    def backward(self, d_normed: Tensor) -> Tensor:
        self.d_rows[: len(d_normed)] = d_normed
        self.graphs[1].replay()
        return self.rows[: len(d_normed)]


class Replays:
    """Makes a pass's Layers or, if it has at most `tokens` tokens, their Replay."""

    def __init__(self, ops: Any, policy: Decoder, tokens: int) -> None:
        self._ops, self._tokens = ops, tokens + -tokens % ROUND_TOKENS
        per_token = bytes_per_token(policy.shape, policy.head.itemsize, policy.recompute)
        self._bytes = self._tokens * per_token
        self._rows = policy.head.new_empty(2, self._tokens, policy.shape.width)
        self._known: dict[Hashable, tuple[Packed, list[torch.cuda.CUDAGraph]]] = {}

    def __call__(
        self, decoder: Decoder, packed: Packed, weights: Weights | None
    ) -> Layers | Replay:
        if len(packed.tokens) > self._tokens:
            return Layers(self._ops, decoder, packed, weights)
        packed = padded(packed)
        rows, d_rows = self._rows[:, : len(packed.tokens)]
        d_rows.zero_()  # for the padding, and so that the run before a capture adds no gradient
        key = decoder, weights, *packed.key_lengths, *(len(getattr(packed, x)) for x in INPUTS)
        if key not in self._known:
            self._known[key] = packed, self._capture(decoder, packed, weights, rows, d_rows)
        static, graphs = self._known[key]
        for name in INPUTS:
            getattr(static, name).copy_(getattr(packed, name))
        return Replay(graphs, rows, d_rows)

    def _capture(
        self,
        decoder: Decoder,
        packed: Packed,
        weights: Weights | None,
        rows: Tensor,
        d_rows: Tensor,
    ) -> list[torch.cuda.CUDAGraph]:
        layers = Layers(self._ops, decoder, packed, weights)

        def forward() -> None:
            rows.copy_(layers.forward())

        def backward() -> None:
            rows.copy_(layers.backward(d_rows))

        return self._graphs.capture(forward, backward) if weights else self._graphs.capture(forward)

    @cached_property
    def _graphs(self) -> Graphs:
        graphs = Graphs()
        graphs.reserve(self._bytes)
        return graphs


def padded(packed: Packed) -> Packed:
    """Adds a filler prompt and empty segments. Only the lengths' maximum is kept, rounded up."""
    tokens, keys = len(packed.tokens), len(packed.key_index)
    filler, segments = -tokens % ROUND_TOKENS, -(len(packed.followers) + 1) % ROUND_SEGMENTS + 1
    longest = [power_of_two(max(ROUND_TOKENS, *packed.key_lengths))]
    # An empty segment still reads its first key's index, so one more is needed.
    unused = power_of_two(keys + filler + 1) - keys
    past = torch.arange(tokens, tokens + unused, device=packed.tokens.device)
    return replace(
        packed,
        tokens=F.pad(packed.tokens, (0, filler)),
        positions=F.pad(packed.positions, (0, filler)),
        key_index=torch.cat([packed.key_index, past]),
        query_bounds=F.pad(packed.query_bounds, (0, segments), value=tokens + filler),
        key_bounds=F.pad(packed.key_bounds, (0, segments), value=keys + filler),
        followers=F.pad(packed.followers, (0, segments)),
        query_lengths=longest,
        key_lengths=longest,
    )
