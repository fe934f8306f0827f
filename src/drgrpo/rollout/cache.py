"""The memory that a rollout runs in, and how much of it a request gets."""

import os
from dataclasses import dataclass

import torch

from drgrpo.errors import UserError
from drgrpo.model.shape import Shape

MAX_SLOTS = 2048  # the products then keep the tensor cores busy
DEFAULT_MEMORY_SHARE = 0.25
PROMPT_SLACK = 256  # prefill rounds its token count up to a multiple of this


@dataclass(frozen=True)
class Capacity:
    slots: int  # rows that decode at once
    new_tokens: int
    prompt_tokens: int  # of all prompts held at once
    longest_prompt: int

    @property
    def tokens(self) -> int:
        return self.slots * self.new_tokens + self.prompt_tokens

    def union(self, other: "Capacity") -> "Capacity":
        return Capacity(*map(max, vars(self).values(), vars(other).values()))


class Cache:
    """Every tensor that a decode step reads or writes, laid out as the kernels expect."""

    def __init__(
        self, shape: Shape, capacity: Capacity, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.capacity = capacity
        slots, columns = capacity.slots, capacity.new_tokens
        prompt_tokens = capacity.prompt_tokens + PROMPT_SLACK
        shared = (2, shape.layers, shape.kv_heads, prompt_tokens, shape.head_size)
        own = (2, shape.layers, slots, shape.kv_heads, columns, shape.head_size)
        self.prompt_keys, self.prompt_values = torch.empty(shared, dtype=dtype, device=device)
        self.keys, self.values = torch.empty(own, dtype=dtype, device=device)
        self.rows = torch.zeros(slots, 5, dtype=torch.int32, device=device)
        self.lanes = torch.zeros(slots, 3, dtype=torch.int64, device=device)
        self.tokens = torch.zeros(slots, columns, dtype=torch.int64, device=device)
        self.logprobs = torch.zeros(slots, columns, device=device)


def memory_bytes(device: torch.device) -> int:
    """All that this process may use, not what is free now, so that a rerun batches alike."""
    if device.type != "cuda":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    total = torch.cuda.get_device_properties(device).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(device.index))


def default_budget(device: torch.device) -> int:
    return int(memory_bytes(device) * DEFAULT_MEMORY_SHARE)


def plan(prompt_lengths: list[int], group_size: int, new_tokens: int, budget: int) -> Capacity:
    """Splits a budget of cached tokens between prompts and rows. The rest of a request queues."""
    longest = max(prompt_lengths)
    if longest + new_tokens > budget:
        raise UserError(
            f"A prompt of {longest} tokens with {new_tokens} new ones cannot fit: the cache's "
            f"memory budget holds {budget} tokens. Lower `max_new_tokens` or shorten the prompt."
        )
    wanted = min(len(prompt_lengths) * group_size, MAX_SLOTS)
    spare = max(budget - wanted * new_tokens, min(budget // 4, budget - new_tokens), longest)
    # Rounded up, so that the next batch of prompts seldom needs a new cache and new graphs.
    prompt_tokens = min(power_of_two(sum(prompt_lengths)), spare)
    slots = min(wanted, (budget - prompt_tokens) // new_tokens)
    return Capacity(slots, new_tokens, prompt_tokens, power_of_two(longest))


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
