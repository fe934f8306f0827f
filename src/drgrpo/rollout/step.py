"""One decode step: from each row's last token to its next, with nothing read back to the host."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drgrpo.model.decoder import Decoder
from drgrpo.model.packing import upload
from drgrpo.rollout.cache import Cache, power_of_two
from drgrpo.rollout.graphs import Graphs
from drgrpo.rollout.prefill import Prefill
from drgrpo.rollout.products import Products
from drgrpo.rollout.sampling import Sampling
from drgrpo_kernels import attention, library, lookup, sampling
from drgrpo_kernels.attention import pieces

NO_TOKEN = -1
PLAIN_LOGITS = 1 << 23  # at once, where PyTorch sorts them or copies them in fp32


class Step:
    """Advances the first rows of a cache, on our kernels or on their references."""

    def __init__(
        self, decoder: Decoder, cache: Cache, vocab_size: int, eos_ids: tuple[int, ...], cute: bool
    ) -> None:
        self.decoder, self.cache, self.eos_ids = decoder, cache, eos_ids
        self._vocab_size, self._cute, device = vocab_size, cute, cache.rows.device
        self._rope = decoder.rope(torch.arange(cache.capacity.tokens, device=device))
        self._stop_ids = torch.tensor([NO_TOKEN, *eos_ids], dtype=torch.int32, device=device)
        self._no_cutoffs = torch.full((cache.capacity.lanes,), -torch.inf, device=device)
        self._products = Products(decoder.shape, cute)
        self._graphs = Graphs() if device.type == "cuda" else None
        self.prefill = Prefill(decoder, self._products, cache, self._graphs)

    def repeat(
        self, steps: int, count: int, settings: Sampling, prompts: np.ndarray, own: np.ndarray
    ) -> None:
        """Of `count` lanes. The live ones come first, and will then have these many keys."""
        key, attend = self._attention(count, prompts, own)
        work = partial(self._step, count, settings, attend)
        for _ in range(steps):
            if self._graphs:
                self._graphs.run((count, settings, key), work)
            else:
                work()

    def _attention(self, count: int, prompts: np.ndarray, own: np.ndarray) -> tuple[Hashable, Any]:
        """With what sets its graph apart."""
        if not self._cute:
            longest = power_of_two(int(prompts.max())), power_of_two(max(64, int(own.max())))
            return longest, partial(attention.reference, longest=longest if self._graphs else None)
        # Overlap is safe: a step opens with the look-up, which waits for all before it.
        whole, shape = partial(attention.decode_attention, overlap=True), self.decoder.shape
        sizes = shape.kv_heads, shape.head_size, library.card().multiprocessors
        if (cut := pieces.cut(prompts + own, count, *sizes)) is None:
            return None, whole
        both = self.cache.pieces[: sum(map(len, cut))]
        both.copy_(upload(cut, both.device, np.int32))
        owners, bounds = both.tensor_split([len(cut[0])])
        return len(owners), partial(whole, owners=owners, bounds=bounds)

    def _step(self, count: int, settings: Sampling, attend: Any) -> None:
        cache, decoder, products = self.cache, self.decoder, self._products
        rows, logits = cache.rows[:count], cache.logits[:count]
        rope = self._rope.new_empty(count, self._rope.shape[1])
        look_up = lookup.look_up if self._cute else lookup.reference
        x = decoder.entering(
            look_up(decoder.embedding, self._rope, rows, cache.lanes[:count], rope)
        )
        layers = zip(decoder.layers, decoder.by_layer(rope), cache.keys, cache.values, strict=True)
        for layer, angles, keys, values in layers:
            qkv = products.before_attention(x, layer)
            norms = layer.query_norm, layer.key_norm, decoder.shape.norm_eps
            attended = attend(qkv, angles, rows, cache.table, keys, values, *norms)
            x = products.after_attention(x, attended, layer)
        torch.mm(decoder.leaving(products.norm(x, decoder.final_norm)), decoder.head.T, out=logits)

        plain = settings.truncates or not self._cute
        some = max(4, PLAIN_LOGITS // logits.shape[1] // 4 * 4) if plain else count
        for start in range(0, count, some):
            self._sample(slice(start, min(start + some, count)), settings)

    def _sample(self, lanes: slice, settings: Sampling) -> None:
        cache = self.cache
        used: Tensor = cache.logits[lanes, : self._vocab_size]
        (sampling.sample if self._cute else sampling.reference)(
            cache.logits[lanes],
            settings.cutoffs(used) if settings.truncates else self._no_cutoffs[lanes],
            self._stop_ids[:1] if settings.ignore_eos else self._stop_ids,
            cache.rows[lanes],
            cache.lanes[lanes],
            cache.tokens[lanes],
            cache.logprobs[lanes],
            self._vocab_size,
            settings.temperature,
        )
