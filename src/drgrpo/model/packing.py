"""Lays prompts and their completions end to end: each prompt once, and no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from drgrpo_kernels.training.reference import Segments

Ids = Sequence[int] | np.ndarray


@dataclass(frozen=True)
class Packed:
    """T tokens in segments. A prompt attends to itself; a completion to its prompt and itself."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    key_index: Tensor  # segment after segment, the tokens that it attends to
    query_bounds: Tensor  # int32 [segments + 1], into tokens
    key_bounds: Tensor  # int32 [segments + 1], into key_index
    followers: Tensor  # int32 [segments]: of a prompt, how many completions have a segment
    query_lengths: list[int]
    key_lengths: list[int]
    targets: Tensor  # [S], every completion token in order
    predictors: Tensor  # [S], the token whose hidden state scores each target

    @cached_property
    def segments(self) -> Segments:
        tables = self.query_bounds, self.key_bounds, self.key_index, self.followers
        return Segments(*tables, max(self.query_lengths), max(self.key_lengths))


def pack(
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[Ids]],
    device: torch.device | str,
) -> Packed:
    """`completions[b]` are those of `prompts[b]`."""
    tokens: list[Ids] = []
    keys: list[Ids] = []
    targets, positions, predictors, followers = [], [], [], []
    count = 0
    for prompt, group in zip(prompts, completions, strict=True):
        shared, place = np.arange(count, count + len(prompt)), len(keys)
        count += len(prompt)
        tokens.append(prompt)
        positions.append(np.arange(len(prompt)))
        keys.append(shared)
        for completion in filter(len, group):
            # A completion's last token predicts nothing, so it is never an input.
            own = np.arange(count, count + len(completion) - 1)
            count += len(own)
            tokens.append(completion[:-1])
            targets.append(completion)
            predictors += [shared[-1:], own]
            if len(own):
                positions.append(np.arange(len(prompt), len(prompt) + len(own)))
                keys.append(np.concatenate([shared, own]))
        followers += [len(keys) - place - 1] + [0] * (len(keys) - place - 1)

    query_lengths, key_lengths = list(map(len, positions)), list(map(len, keys))
    return Packed(
        tokens=upload(tokens, device),
        positions=upload(positions, device),
        key_index=upload(keys, device),
        query_bounds=upload([np.cumsum([0, *query_lengths])], device, np.int32),
        key_bounds=upload([np.cumsum([0, *key_lengths])], device, np.int32),
        followers=upload([followers], device, np.int32),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        targets=upload(targets, device),
        predictors=upload(predictors, device),
    )


def upload(parts: Sequence[Ids], device: torch.device | str, dtype: type = np.int64) -> Tensor:
    """The parts, end to end."""
    host = torch.from_numpy(np.concatenate([np.asarray(part, dtype) for part in ((), *parts)]))
    # From pageable memory the copy would wait for all queued GPU work.
    pinned = host.pin_memory() if torch.device(device).type == "cuda" else host
    return pinned.to(device, non_blocking=True)
