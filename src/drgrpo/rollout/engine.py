"""Generates groups of completions from a transformers model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from drgrpo.errors import NoRoomError, UserError
from drgrpo.model import loading
from drgrpo.model.decoder import Decoder
from drgrpo.model.packing import upload
from drgrpo.rollout.backend import compute_dtype, require_kernels
from drgrpo.rollout.cache import MAX_LANES, Cache, Capacity, page_bytes, pages_of_one_row
from drgrpo.rollout.decoding import Decoding
from drgrpo.rollout.episode import Episode
from drgrpo.rollout.memory import GIB, Stretch, memory_bytes
from drgrpo.rollout.pages import PAGE
from drgrpo.rollout.sampling import Sampling
from drgrpo.rollout.step import Step
from drgrpo.rollout.stops import StopStrings

DEFAULT_MEMORY_SHARE = 0.25


@dataclass(frozen=True)
class Rollout:
    """N = prompts × group size rows, a prompt's rows adjacent, and C = max_new_tokens columns."""

    tokens: Tensor  # [N, C]; past a row's end, its last token again
    logprobs: Tensor  # [N, C] fp32, under the tempered softmax before top-k and top-p; then 0
    lengths: Tensor  # [N], EOS included
    finished: Tensor  # [N], whether the row ended by itself rather than at the cap
    stopped: Tensor  # [N], whether it did so with a stop string, and so has no EOS
    given: Tensor | None = None  # [N, C], true on tokens that were appended rather than sampled

    @property
    def sampled(self) -> Tensor:
        """[N, C], true on the tokens that the model drew."""
        columns = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        inside = columns < self.lengths[:, None]
        return inside if self.given is None else inside & ~self.given

    @classmethod
    def of(
        cls,
        rows: Sequence[Episode],
        columns: int,
        device: torch.device | str,
        extended: bool = False,
    ) -> Self:
        lengths = upload([[len(row.tokens) for row in rows]], device)
        tokens = upload([row.tokens for row in rows], device)
        logprobs = upload([row.logprobs for row in rows], device, np.float32)
        column, last = torch.arange(columns, device=device), lengths[:, None] - 1
        at = (lengths.cumsum(0) - lengths)[:, None] + column.minimum(last)
        ends = [[row.finished for row in rows], [row.stopped for row in rows]]
        finished, stopped = upload(ends, device, np.bool_).view(2, -1)
        tables = tokens.take(at), logprobs.take(at).where(column <= last, 0)
        sampled = upload([row.sampled for row in rows], device, np.bool_) if extended else None
        given = None if sampled is None else ~sampled.take(at)
        return cls(*tables, lengths, finished, stopped, given)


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
    _planned    The memory that a stage has set aside for the cache, and what that is to hold.

    Up to 2,048 rows decode at once, or as many as the cache holds, and the rest take the place of
    finished ones. A row takes pages as it grows, so a high cap costs nothing by itself. A prompt
    and its completion must fit the cache and the model's context. The cache is kept between calls;
    a request that outgrows it gets a new one, and new CUDA graphs.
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
        _planned: tuple[Stretch, Capacity] | None = None,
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
        size = memory_gib * GIB if memory_gib else memory_bytes(self._device) * DEFAULT_MEMORY_SHARE
        pages = int(size) // page_bytes(shape, self.dtype.itemsize)
        self._stretch = _planned[0] if _planned else None
        self._most = _planned[1] if _planned else Capacity(MAX_LANES, pages, 0)
        self._step: Step | None = None

    @torch.inference_mode(False)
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
        stop: StopStrings | None = None,
        limits: Sequence[int] | None = None,
        on_progress: Callable[[int], None] | None = None,
        on_finished: Callable[[list[int], Rollout], None] | None = None,
    ) -> Rollout:
        """Temperature 0 is greedy, with log-probs at temperature 1. `top_k` applies before
        `top_p`, and both keep ties. `ignore_eos` runs every row to the cap, or to its own one
        of `limits`. `stop` also ends a row with the token that completes one of its strings.

        A token's randomness depends on the seed, its position and `first_row` plus its row. So the
        same call repeats on the same card, but in another batch bf16 rounding can tip a close draw.

        `on_progress` gets the number of rows that have just ended. `on_finished` gets their numbers
        and their part of the result on the CPU, while the GPU decodes the others.
        """
        settings = Sampling(float(temperature), top_k, top_p, ignore_eos)
        decoding = self.start(prompts, group_size, max_new_tokens, settings, seed, first_row, stop)
        count = len(prompts) * group_size
        limits = [max_new_tokens] * count if limits is None else list(limits)
        if len(limits) != count or not 1 <= min(limits) <= max(limits) <= max_new_tokens:
            raise UserError(f"`limits` must be {count} numbers from 1 to {max_new_tokens}.")
        rows = [
            row
            for index, prompt in enumerate(prompts)
            for row in decoding.add(prompt, limits[index * group_size : (index + 1) * group_size])
        ]
        for ended in filter(None, decoding.run()):
            for row in ended:
                decoding.release(row)
            if on_finished:
                part = Rollout.of(ended, max(len(row.tokens) for row in ended), "cpu")
                on_finished([row.id - first_row for row in ended], part)
            if on_progress:
                on_progress(len(ended))
        return Rollout.of(rows, max_new_tokens, self._device)

    @torch.inference_mode(False)
    @torch.no_grad()
    def start(
        self,
        prompts: list[list[int]],
        group_size: int,
        max_new_tokens: int,
        settings: Sampling,
        seed: int = 0,
        first_row: int = 0,
        stop: StopStrings | None = None,
    ) -> Decoding:
        """An empty rollout, with room for these groups to be added."""
        self._check(prompts, group_size, max_new_tokens, seed)
        sizes, shape = list(map(len, prompts)), self._decoder.shape
        # This, not the cache that happens to be there, decides how rows are batched.
        planned = self._limited(Capacity.wanted(sizes, len(sizes) * group_size, max_new_tokens))
        if planned.pages < pages_of_one_row(max(sizes), max_new_tokens):
            raise NoRoomError(
                f"A prompt of {max(sizes)} tokens with {max_new_tokens} new ones cannot fit: the "
                f"cache holds {planned.pages * PAGE} tokens. Lower `max_new_tokens`."
            )
        # The cache, and the graphs captured on it, stay unless the request outgrows them.
        known = (
            self._step.cache.capacity if self._step else self._most if self._stretch else planned
        )
        both = self._limited(Capacity(*map(max, planned, known)))
        memory = self._stretch.take() if self._stretch else None
        moved = self._step and memory is not None and memory.data_ptr() != self._step.cache.address
        if self._step is None or both != known or moved:
            self._step = None  # frees the old cache first
            if memory is None:
                size = both.size(shape, self.dtype.itemsize)
                memory = torch.empty(size, dtype=torch.uint8, device=self._device)
            cache = Cache(shape, both, self.dtype, memory)
            self._step = Step(self._decoder, cache, self._vocab_size, self._eos_ids, self._cute)
        if self._copies:
            self._decoder.load(self._model)
        return Decoding(self._step, planned, settings, stop, max_new_tokens, seed, first_row)

    @property
    def device(self) -> torch.device:
        return self._device

    def _limited(self, wanted: Capacity) -> Capacity:
        return wanted._replace(
            lanes=min(wanted.lanes, self._most.lanes), pages=min(wanted.pages, self._most.pages)
        )

    def _check(self, prompts: list[list[int]], group_size: int, new_tokens: int, seed: int) -> None:
        if len(prompts) == 0 or group_size < 1:
            raise UserError("Give at least one prompt, and a `group_size` of at least 1.")
        if new_tokens < 1:
            raise UserError(f"`max_new_tokens` must be at least 1, not {new_tokens}.")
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
