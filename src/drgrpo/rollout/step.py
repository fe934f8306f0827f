"""One decode step: from each row's last token to its next, with nothing read back to the host."""

from functools import partial

import torch
import torch.nn.functional as F

from drgrpo.model.decoder import Decoder
from drgrpo.rollout.cache import Cache
from drgrpo.rollout.products import Products
from drgrpo.rollout.sampling import Sampling
from drgrpo_kernels import attention, lookup, sampling

NO_TOKEN = -1


class Step:
    """Advances the first `count` rows of a cache, on our kernels or on their references."""

    def __init__(
        self, decoder: Decoder, cache: Cache, vocab_size: int, eos_ids: tuple[int, ...], cute: bool
    ) -> None:
        self.decoder, self.cache, self.vocab_size = decoder, cache, vocab_size
        device, capacity = cache.rows.device, cache.capacity
        positions = torch.arange(capacity.longest_prompt + capacity.new_tokens, device=device)
        self.rope = decoder.rope(positions)
        self.stop_ids = torch.tensor([NO_TOKEN, *eos_ids], dtype=torch.int32, device=device)
        self.no_cutoffs = torch.full((capacity.slots,), -torch.inf, device=device)

        self.products = Products(decoder.shape, cute)
        self.look_up = lookup.look_up if cute else lookup.reference
        self.sample = sampling.sample if cute else sampling.reference
        if cute:
            # Overlap is safe: a step opens with the look-up, which waits for all before it.
            self.attention = partial(attention.decode_attention, overlap=True)
        else:
            bound = capacity.longest_prompt if device.type == "cuda" else None
            self.attention = partial(attention.reference, longest_prompt=bound)

    def __call__(self, count: int, settings: Sampling) -> None:
        cache, decoder, products = self.cache, self.decoder, self.products
        rows, lanes = cache.rows[:count], cache.lanes[:count]
        rope = self.rope.new_empty(count, self.rope.shape[1])
        x = self.look_up(decoder.embedding, self.rope, rows, lanes, rope)

        caches = zip(cache.prompt_keys, cache.prompt_values, cache.keys, cache.values, strict=True)
        for layer, stored in zip(decoder.layers, caches, strict=True):
            qkv = products.before_attention(x, layer)
            norms = layer.query_norm, layer.key_norm, decoder.shape.norm_eps
            attended = self.attention(qkv, rope, rows, *stored, *norms)
            x = products.after_attention(x, attended, layer)
        logits = F.linear(products.norm(x, decoder.final_norm), decoder.head)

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
