"""Decides which rows decode: retires finished ones, admits waiting ones, keeps live ones first."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drgrpo.rollout.cache import Cache
from drgrpo_kernels.attention import LAST, PROMPT_LENGTH, PROMPT_START, SLOT
from drgrpo_kernels.sampling import LIVE, STREAM, TOKEN

FREE = -1


class Ended(NamedTuple):
    """Rows that have just finished, on the CPU."""

    rows: list[int]
    tokens: Tensor
    logprobs: Tensor
    lengths: Tensor


class Scheduler:
    """Runs the groups of prompts that are already in the cache.

    A lane is a place in the batch, and a slot a place in the cache. Lanes are reordered so that
    the live ones come first; each carries its slot along, so no keys or values ever move.
    """

    def __init__(
        self,
        cache: Cache,
        slots: int,
        prompts: list[list[int]],
        streams: Tensor,
        tokens: Tensor,
        logprobs: Tensor,
        lengths: Tensor,
    ) -> None:
        """Fills `tokens`, `logprobs` and `lengths`, which have one row for each of `streams`.

        Uses the cache's first `slots` slots.
        """
        self._cache, self._results = cache, (tokens, logprobs, lengths)
        group_size = len(streams) // len(prompts)
        # A prompt's last token is the first input of each row, so one step draws every token.
        shared = np.array([len(prompt) - 1 for prompt in prompts])
        self._new_rows = np.zeros((len(streams), 5), np.int32)
        self._new_rows[:, PROMPT_START] = np.repeat(shared.cumsum() - shared, group_size)
        self._new_rows[:, PROMPT_LENGTH] = np.repeat(shared, group_size)
        self._new_lanes = np.ones((len(streams), 3), np.int64)
        self._new_lanes[:, TOKEN] = np.repeat([prompt[-1] for prompt in prompts], group_size)
        self._new_lanes[:, STREAM] = streams.numpy()
        self._admitted = 0

        self.slots = slots
        self._owners = np.full(slots, FREE)
        rows = np.zeros((slots, 5), np.int32)
        rows[:, SLOT] = np.arange(slots)
        self._refill(rows, np.zeros((slots, 3), np.int64))

    @property
    def live(self) -> int:
        return int((self._owners != FREE).sum())

    @property
    def waiting(self) -> int:
        return len(self._new_rows) - self._admitted

    def regroup(self) -> Ended | None:
        """Waits for the device, and returns the rows that have finished since the last call."""
        lanes, ended = self._cache.lanes[: self.slots].cpu().numpy(), None
        done = (lanes[:, LIVE] == 0) & (self._owners != FREE)
        if done.any():
            rows = self._cache.rows[: self.slots].cpu().numpy()
            ended = self._retire(self._owners[done], rows[done])
            self._owners[done] = FREE
            self._refill(rows, lanes)
        return ended

    def _retire(self, owners: np.ndarray, rows: np.ndarray) -> Ended:
        tokens, logprobs, lengths = self._results
        columns = np.stack([owners, rows[:, SLOT], rows[:, LAST] + 1])
        owner, slot, length = torch.from_numpy(columns).to(tokens.device)
        found = [
            each[slot, : tokens.shape[1]] for each in (self._cache.tokens, self._cache.logprobs)
        ]
        tokens[owner], logprobs[owner], lengths[owner] = *found, length
        return Ended(owners.tolist(), found[0].cpu(), found[1].cpu(), torch.from_numpy(columns[2]))

    def _refill(self, rows: np.ndarray, lanes: np.ndarray) -> None:
        free = np.flatnonzero(self._owners == FREE)[: self.waiting]
        new = self._admitted + np.arange(len(free))
        self._admitted += len(free)
        self._new_rows[new, SLOT] = rows[free, SLOT]
        rows[free], lanes[free], self._owners[free] = self._new_rows[new], self._new_lanes[new], new

        # In order of request, so that a group's rows are neighbours and share their prompt's reads.
        order = np.lexsort((self._owners, self._owners == FREE))
        self._owners, rows, lanes = self._owners[order], rows[order], lanes[order]
        self._cache.rows[: self.slots].copy_(torch.from_numpy(rows))
        self._cache.lanes[: self.slots].copy_(torch.from_numpy(lanes))
        self.fewest_tokens = int(rows[: self.live, LAST].min()) if self.live else 0
