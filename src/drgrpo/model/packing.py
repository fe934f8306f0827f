"""Lays prompts and their completions end to end: each prompt once, and no padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Packed:
    """T tokens in segments. A prompt attends to itself; a completion to its prompt and itself."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    key_index: Tensor  # segment after segment, the tokens that it attends to
    query_bounds: Tensor  # int32 [segments + 1], into tokens
    key_bounds: Tensor  # int32 [segments + 1], into key_index
    query_lengths: list[int]
    key_lengths: list[int]
    targets: Tensor  # [S], every completion token in order
    predictors: Tensor  # [S], the token whose hidden state scores each target


def pack(
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[Sequence[int]]],
    device: torch.device | str,
) -> Packed:
    """`completions[b]` are those of `prompts[b]`."""
    tokens: list[int] = []
    targets: list[int] = []
    positions, keys, predictors = [], [], []
    for prompt, group in zip(prompts, completions, strict=True):
        shared = np.arange(len(prompt)) + len(tokens)
        tokens.extend(prompt)
        positions.append(np.arange(len(prompt)))
        keys.append(shared)
        for completion in filter(len, group):
            # A completion's last token predicts nothing, so it is never an input.
            own = np.arange(len(completion) - 1) + len(tokens)
            tokens.extend(completion[:-1])
            targets.extend(completion)
            predictors += [shared[-1:], own]
            if len(own):
                positions.append(np.arange(len(own)) + len(prompt))
                keys.append(np.concatenate([shared, own]))

    def upload(*parts: Sequence[int] | np.ndarray, dtype: type = np.int64) -> Tensor:
        host = torch.from_numpy(np.concatenate([np.asarray(p, dtype) for p in ((), *parts)]))
        # From pageable memory the copy would wait for all queued GPU work.
        pinned = host.pin_memory() if torch.device(device).type == "cuda" else host
        return pinned.to(device, non_blocking=True)

    query_lengths, key_lengths = list(map(len, positions)), list(map(len, keys))
    return Packed(
        tokens=upload(tokens),
        positions=upload(*positions),
        key_index=upload(*keys),
        query_bounds=upload(np.cumsum([0, *query_lengths]), dtype=np.int32),
        key_bounds=upload(np.cumsum([0, *key_lengths]), dtype=np.int32),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        targets=upload(targets),
        predictors=upload(*predictors),
    )
