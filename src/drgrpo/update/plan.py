"""The one memory plan, for training, validation, evaluation and `doctor`.

The weights stay. What they leave is one stretch, which holds the cache during a rollout and the
gradient and activations during an update.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch

from drgrpo import ranks
from drgrpo.config import Config
from drgrpo.config.update import UpdateConfig
from drgrpo.errors import NoRoomError
from drgrpo.rollout.backend import compute_dtype
from drgrpo.rollout.cache import MAX_LANES, Capacity, pages_of_one_row
from drgrpo.rollout.memory import GIB, unused_bytes
from drgrpo.update.footprint import Footprint

CPU_TOKENS = 1024  # enough to keep a CPU busy
FEWEST_TOKENS = 512
RECOMPUTE_UNDER_TOKENS = 3072  # shorter passes leave the products too narrow for the GPU
MOST_TOKENS = 24576  # longer passes are no faster
CHUNK_TOKENS = (256, 1024, 2048, 8192)  # of the head: the most that take CHUNK_SHARE of the room
CHUNK_SHARE = 0.2
WEIGHTS_SLACK, PASS_SLACK = 1.02, 1.15  # tensors leave gaps between them
CPU_CACHE_SHARE = 0.25  # a CPU's memory is shared with other programs
SUGGESTED_RANK = 16
SHORTEST_SUGGESTED_CAP = 256


class Demand(NamedTuple):
    """The largest request that a stage makes. With no `update`, it only samples."""

    prompts: int
    rows: int
    prompt_tokens: int  # of the longest
    cap: int
    update: UpdateConfig | None = None
    kernels: str = "cute"

    @classmethod
    def of_training(cls, config: Config, prompt_tokens: int, validation: int) -> Self:
        """One rank's. `validation` counts problems."""
        rollout, held_out = config.rollout, -(-validation // ranks.count())
        prompts = rollout.prompts // ranks.count() or 1
        rows = max(prompts * rollout.group_size, held_out * (config.train.pass_at or 1))
        sizes = max(prompts, held_out), rows, prompt_tokens, rollout.max_new_tokens
        return cls(*sizes, config.update, config.kernels)


class Passes(NamedTuple):
    tokens: int = CPU_TOKENS  # the most in a micro-batch, unless one row has more
    kept_tokens: int = 2**31  # a longer pass keeps each layer's input alone, and runs it again
    chunk_tokens: int = CHUNK_TOKENS[0]
    key_share: float = 0.0  # of a token: what a prompt's token costs again for each completion


class Plan(NamedTuple):
    available: int  # bytes, as are the next three
    weights: int
    working: int
    stretch: int
    cache: Capacity
    passes: Passes


def plan_memory(architecture: Any, demand: Demand, device: torch.device) -> Plan:
    """Call it before loading the weights. What cannot fit is refused, naming what would."""
    available, on_gpu = unused_bytes(device), device.type == "cuda"
    fused = on_gpu and demand.kernels == "cute"
    footprint = Footprint.of(architecture, compute_dtype(device).itemsize, fused)
    if plan := _fit(footprint, demand, available, on_gpu):
        return plan
    fitting = [
        " and ".join(settings)
        for settings, smaller in _smaller(demand)
        if _fit(footprint, smaller, available, on_gpu)
    ]
    weights = footprint.weights(demand.update) + 4 * _trained(footprint, demand)
    raise NoRoomError(
        f"{'Training' if demand.update else 'Sampling from'} this model on rows of up to "
        f"{demand.prompt_tokens + demand.cap:,} tokens does not fit the {available / GIB:.1f} GiB "
        f"that are free, of which its weights take {weights / GIB:.1f}: "
        + (f"set {fitting[0]}." if fitting else "choose a smaller `model`.")
    )


def _fit(footprint: Footprint, demand: Demand, available: int, on_gpu: bool) -> Plan | None:
    weights = int(WEIGHTS_SLACK * footprint.weights(demand.update))
    working = footprint.working(demand.rows, demand.cap, demand.prompt_tokens + demand.cap)
    room, sizes = available - weights - working, (footprint.shape, footprint.value_bytes)
    prompts = [demand.prompt_tokens] * min(demand.prompts, MAX_LANES)
    cache = Capacity.wanted(prompts, demand.rows, demand.cap).within(
        room if on_gpu else min(room, int(CPU_CACHE_SHARE * available)), *sizes
    )
    gradient = 4 * _trained(footprint, demand)
    found = _passes(footprint, demand, room - gradient, on_gpu) if demand.update else (Passes(), 0)
    if found is None or cache.pages < pages_of_one_row(demand.prompt_tokens, demand.cap):
        return None
    stretch = min(room, max(cache.size(*sizes), gradient + found[1]))
    return Plan(available, weights, working, stretch, cache, found[0])


def _passes(
    footprint: Footprint, demand: Demand, room: int, on_gpu: bool
) -> tuple[Passes, int] | None:
    """With the bytes that they can use."""
    assert demand.update
    longest = demand.prompt_tokens + demand.cap
    fitting = (n for n in CHUNK_TOKENS if footprint.logits(n) <= CHUNK_SHARE * room)
    chunk = max(fitting, default=CHUNK_TOKENS[0]) if footprint.fused else CHUNK_TOKENS[0]
    scores = longest if on_gpu and footprint.value_bytes == 4 else 0
    keeping, recomputing = (PASS_SLACK * footprint.token(each, scores) for each in (False, True))
    kept, most = (int((room - footprint.logits(chunk)) / each) for each in (keeping, recomputing))
    recompute = kept < (RECOMPUTE_UNDER_TOKENS if on_gpu else CPU_TOKENS)
    key_share = footprint.key(recompute) / (recomputing if recompute else keeping)
    row = longest + demand.prompt_tokens * key_share
    if most < max(row, FEWEST_TOKENS):
        return None
    tokens = min(
        most if recompute else kept,
        demand.update.micro_batch_tokens or (MOST_TOKENS if on_gpu else CPU_TOKENS),
        2**31 // footprint.shape.qkv_width,  # attention's offsets are 32 bits
    )
    step = demand.prompts * demand.prompt_tokens + demand.rows * (row - demand.prompt_tokens)
    wanted = footprint.logits(chunk) + int(keeping * max(min(tokens, step), row))
    return Passes(tokens, kept, chunk, key_share), wanted


def _trained(footprint: Footprint, demand: Demand) -> int:
    return footprint.trained(demand.update) if demand.update else 0


def _smaller(demand: Demand) -> Iterator[tuple[list[str], Demand]]:
    """Settings that need less memory, from the least sacrifice on."""
    updates: list[tuple[list[str], UpdateConfig | None]] = [([], demand.update)]
    if demand.update and (demand.update.lora_rank or SUGGESTED_RANK + 1) > SUGGESTED_RANK:
        lora = demand.update.model_copy(update={"lora_rank": SUGGESTED_RANK})
        updates.append(([f"update.lora_rank={SUGGESTED_RANK}"], lora))
    section, cap = "rollout" if demand.update else "evaluation", demand.cap
    while cap >= min(demand.cap, SHORTEST_SUGGESTED_CAP):
        shorter = [f"{section}.max_new_tokens={cap}"] * (cap < demand.cap)
        for settings, update in updates:
            yield [*settings, *shorter], demand._replace(cap=cap, update=update)
        cap //= 2
