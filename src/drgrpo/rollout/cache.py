"""The device's memory that a rollout runs in, and how much of it a request needs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from drgrpo.model.shape import Shape
from drgrpo.rollout.pages import PAGE, pages_for

MAX_LANES = 2048  # the products then keep the tensor cores busy
MOST_STEPS = 16  # between two readings of what was drawn
LOGITS_SHARE = 0.25  # the most that they take of memory which they share with the pages


class Capacity(NamedTuple):
    lanes: int  # rows that decode at once
    pages: int
    tokens: int  # of the longest prompt with its completion

    @classmethod
    def wanted(cls, prompt_lengths: Sequence[int], rows: int, cap: int) -> "Capacity":
        """With this, no row waits for pages. Rounded up, so that the next request often fits."""
        lanes = min(rows, MAX_LANES)
        prompts = sum(sorted(map(pages_for, prompt_lengths))[-lanes:])
        pages = power_of_two(prompts) + lanes * pages_for(cap)
        return cls(lanes, pages, power_of_two(max(prompt_lengths) + cap))

    def within(self, size: int, shape: Shape, value_bytes: int) -> "Capacity":
        """As much of this as `size` bytes hold."""
        logits = shape.vocab_rows * value_bytes
        lanes = min(self.lanes, max(1, int(size * LOGITS_SHARE) // logits))
        pages = (size - lanes * logits) // page_bytes(shape, value_bytes) - 1
        return Capacity(lanes, min(self.pages, pages), self.tokens)

    def size(self, shape: Shape, value_bytes: int) -> int:
        """In bytes, of the pages and the logits."""
        pages = (self.pages + 1) * page_bytes(shape, value_bytes)
        return pages + self.lanes * shape.vocab_rows * value_bytes


class Cache:
    """Every tensor that a decode step reads or writes, laid out as the kernels expect."""

    def __init__(
        self, shape: Shape, capacity: Capacity, dtype: torch.dtype, memory: Tensor
    ) -> None:
        """`memory` is bytes, at least the capacity's size."""
        self.capacity, self.address = capacity, memory.data_ptr()
        lanes, device = capacity.lanes, memory.device
        values = memory[: capacity.size(shape, dtype.itemsize)].view(dtype)
        pages, logits = values.tensor_split([-lanes * shape.vocab_rows])
        self.keys, self.values = pages.view(
            2, shape.layers, -1, shape.kv_heads, PAGE, shape.head_size
        )
        self.logits = logits.view(lanes, -1)
        slots = 2 * lanes + 1  # each row may have a prompt of its own
        self.table = torch.zeros(
            slots, pages_for(capacity.tokens), dtype=torch.int32, device=device
        )
        self.rows = torch.zeros(lanes, 5, dtype=torch.int32, device=device)
        self.lanes = torch.zeros(lanes, 4, dtype=torch.int64, device=device)
        self.tokens = torch.zeros(lanes, MOST_STEPS, dtype=torch.int64, device=device)
        self.logprobs = torch.zeros(lanes, MOST_STEPS, device=device)
        self.pieces = torch.zeros(8 * MAX_LANES, dtype=torch.int32, device=device)


def page_bytes(shape: Shape, value_bytes: int) -> int:
    return PAGE * shape.cache_values_per_token * value_bytes


def pages_of_one_row(prompt_tokens: int, cap: int) -> int:
    return pages_for(prompt_tokens - 1) + pages_for(cap)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
