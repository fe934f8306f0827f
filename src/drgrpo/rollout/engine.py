"""Generates groups of completions from a transformers model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from drgrpo.errors import UserError
from drgrpo.model import loading
from drgrpo.model.decoder import Decoder
from drgrpo.rollout.backend import compute_dtype, require_kernels
from drgrpo.rollout.cache import Cache, Capacity, default_budget, plan
from drgrpo.rollout.decoding import Decoding
from drgrpo.rollout.prefill import runs_within
from drgrpo.rollout.sampling import Sampling
from drgrpo.rollout.scheduler import Ended, Scheduler
from drgrpo.rollout.step import Step
from drgrpo_kernels.sampling import row_streams


@dataclass(frozen=True)
class Rollout:
    """N = prompts × group size rows, a prompt's rows adjacent, and C = max_new_tokens columns."""

    tokens: Tensor  # [N, C]; past a row's end, its EOS token again
    logprobs: Tensor  # [N, C] fp32, under the tempered softmax before top-k and top-p; then 0
    lengths: Tensor  # [N], EOS included
    finished: Tensor  # [N], whether the row ended with EOS rather than at the cap


class Engine:
    """Decodes with a model's weights as they are at each call, on the model's device.

    vocab_size  Ids from here on are never sampled, as Qwen has embedding rows that no token uses.
                By default, the length of the tokenizer stored with the model.
    eos_ids     By default, all in the model's config and generation config.
    kernels     "torch" runs a GPU on the kernels' references, as a CPU always does.
    dtype       Of the engine's weights and cache. By default bf16 from sm_80 on, fp32 on an older
                card, and the model's on a CPU.
    memory_gib  The most that the KV cache takes. By default, a quarter of the device's memory.
    _decoder    The trainer's own copy of the weights, which it keeps up to date itself.

    Up to 2,048 rows decode at once, or fewer if the cache is smaller, and the rest take the place
    of finished ones. A prompt and its completion must fit the cache and the model's context. The
    cache is kept between calls; a request that outgrows it gets a new one, and new CUDA graphs.
    """

    def __init__(
        self,
        model: Any,
        *,
        vocab_size: int | None = None,
        eos_ids: Sequence[int] | None = None,
        kernels: Literal["cute", "torch"] = "cute",
        dtype: torch.dtype | None = None,
        memory_gib: float | None = None,
        _decoder: Decoder | None = None,
    ) -> None:
        if kernels not in ("cute", "torch"):
            raise UserError(f"`kernels` must be 'cute' or 'torch', not {kernels!r}.")
        self._model, self._copies = model, _decoder is None
        self._decoder = _decoder or Decoder(
            model, dtype or compute_dtype(model.device, model.dtype)
        )
        self._device, self.dtype = self._decoder.device, self._decoder.head.dtype
        shape = self._decoder.shape
        self._cute = kernels == "cute" and self._device.type == "cuda"
        if self._cute:
            require_kernels(shape, self.dtype, self._device)
        self._vocab_size = min(vocab_size or loading.used_vocab_size(model), shape.vocab_rows)
        self._eos_ids = tuple(loading.eos_ids(model) if eos_ids is None else eos_ids)
        budget = default_budget(self._device) if memory_gib is None else int(memory_gib * 2**30)
        self._budget = budget // (shape.cache_values_per_token * self.dtype.itemsize)
        self._decoding: Decoding | None = None

    @torch.inference_mode(False)
    @torch.no_grad()
    def generate(
        self,
        prompts: list[list[int]],
        group_size: int,
        max_new_tokens: int,
        temperature: float = 1.0,
        seed: int = 0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        ignore_eos: bool = False,
        first_row: int = 0,
        on_progress: Callable[[int], None] | None = None,
        on_finished: Callable[[list[int], Rollout], None] | None = None,
    ) -> Rollout:
        """Temperature 0 is greedy, with log-probs at temperature 1. `top_k` applies before
        `top_p`, and both keep ties. `ignore_eos` runs every row to the cap.

        A token's randomness depends on the seed, its position and `first_row` plus its row. So the
        same call repeats on the same card, but in another batch bf16 rounding can tip a close draw.

        `on_progress` gets the number of rows that have just ended. `on_finished` gets their numbers
        and their part of the result on the CPU, while the GPU decodes the others.
        """
        settings = Sampling(max_new_tokens, float(temperature), top_k, top_p, ignore_eos)
        self._check(prompts, group_size, max_new_tokens, seed)
        sizes = list(map(len, prompts))
        # The plan, not the cache that happens to be there, decides how rows are batched.
        planned = plan(sizes, group_size, max_new_tokens, self._budget)
        decoding = self._reserve(planned)
        if self._copies:
            self._decoder.load(self._model)

        count = len(prompts) * group_size
        streams = row_streams(seed, torch.arange(count) + first_row)
        tokens = torch.empty(count, max_new_tokens, dtype=torch.int64, device=self._device)
        logprobs = torch.empty_like(tokens, dtype=torch.float32)
        lengths = tokens.new_empty(count)

        def report(first: int, ended: Ended) -> None:
            if on_finished:
                part = self._tidy(ended.tokens, ended.logprobs, ended.lengths, ignore_eos)
                on_finished([first + row for row in ended.rows], part)
            if on_progress:
                on_progress(len(ended.rows))

        for wave in runs_within(prompts, planned.prompt_tokens):
            rows = slice(wave.start * group_size, wave.stop * group_size)
            results = tokens[rows], logprobs[rows], lengths[rows]
            scheduler = Scheduler(
                decoding.cache, planned.slots, prompts[wave], streams[rows], *results
            )
            decoding.prefill([prompt[:-1] for prompt in prompts[wave]])
            decoding.decode(scheduler, settings, partial(report, rows.start))
        return self._tidy(tokens, logprobs, lengths, ignore_eos)

    def _reserve(self, needed: Capacity) -> Decoding:
        """Keeps the cache, and the graphs captured on it, unless the request outgrows it."""
        if self._decoding is not None:
            both = needed.union(self._decoding.cache.capacity)
            if both == self._decoding.cache.capacity:
                return self._decoding
            needed = both if both.tokens <= self._budget else needed
        self._decoding = None  # frees the old cache first
        cache = Cache(self._decoder.shape, needed, self.dtype, self._device)
        self._decoding = Decoding(
            Step(self._decoder, cache, self._vocab_size, self._eos_ids, self._cute)
        )
        return self._decoding

    def _check(self, prompts: list[list[int]], group_size: int, new_tokens: int, seed: int) -> None:
        if len(prompts) == 0 or group_size < 1:
            raise UserError("Give at least one prompt, and a `group_size` of at least 1.")
        if not 0 <= seed < 2**63:
            raise UserError(f"`seed` must be from 0 to 2**63 - 1, not {seed}.")
        rows = self._decoder.shape.vocab_rows
        context = self._model.config.max_position_embeddings
        for index, prompt in enumerate(prompts):
            is_ids = isinstance(prompt, list) and prompt and hasattr(prompt[0], "__index__")
            if not (is_ids and 0 <= min(prompt) <= max(prompt) < rows):
                raise UserError(f"Prompt {index} must be a non-empty list of ids below {rows}.")
            if len(prompt) + new_tokens > context:
                raise UserError(
                    f"Prompt {index} has {len(prompt)} tokens, and {new_tokens} more would pass "
                    f"the model's limit of {context}: lower `max_new_tokens`."
                )

    def _tidy(self, tokens: Tensor, logprobs: Tensor, lengths: Tensor, ignore_eos: bool) -> Rollout:
        inside = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        final = tokens.gather(1, lengths[:, None] - 1)
        stop_ids = tokens.new_tensor(() if ignore_eos else self._eos_ids)
        logprobs = logprobs.where(inside, 0)
        if not logprobs.isfinite().all():
            raise UserError("The model's logits are not finite: check its weights for NaN.")
        return Rollout(tokens.where(inside, final), logprobs, lengths, (final == stop_ids).any(1))
