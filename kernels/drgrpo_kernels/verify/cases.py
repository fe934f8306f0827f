"""Awkward inputs for each kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from drgrpo_kernels import attention, linear, lookup, pointwise, sampling
from drgrpo_kernels.library import Variant

TILE_EDGES = (0, 1, 15, 16, 17, 31, 32, 33, 63, 64, 65)


class Draw:
    """Seeded random tensors that leave the global generator alone."""

    def __init__(self, seed: int, device: str) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator, device=self.device) * scale).bfloat16()

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=self.device)

    def spread(self, options: tuple[int, ...], count: int) -> Tensor:
        """Each option about equally often, in random order."""
        return torch.tensor(options, device=self.device)[self.order(count) % len(options)]


@dataclass(frozen=True)
class Case:
    name: str
    op: Callable[..., Tensor | None]
    reference: Callable[..., Tensor | None]
    arguments: Callable[[Draw], tuple[Any, ...]]


def cases(variant: Variant, multiprocessors: int) -> list[Case]:
    parameters = dict(variant.parameters)
    if variant.kernel == "attention":
        return _attention_cases(multiprocessors, **parameters)
    if variant.kernel.endswith("linear"):
        return _linear_cases(variant, **parameters)
    makers: dict[str, Callable[..., list[Case]]] = {
        "lookup": _lookup_cases,
        "rms_norm": _rms_norm_cases,
        "sampling": _sampling_cases,
        "swiglu": _swiglu_cases,
    }
    return makers[variant.kernel](**parameters)


def _attention_cases(
    multiprocessors: int, query_heads: int, kv_heads: int, head_size: int, warps: int
) -> list[Case]:
    # Few enough rows to select this variant, and an odd count, which leaves a block part empty.
    count = max(attention.most_rows(warps, kv_heads, multiprocessors) - 1, 0) | 1
    capacity = 40 * warps + 70  # gives each warp more than one tile

    def arguments(draw: Draw, key_offset: float) -> tuple[Any, ...]:
        lengths = torch.tensor((*TILE_EDGES, 200), device=draw.device)
        starts = (lengths + 1).cumsum(0) - lengths  # an unused position before each prompt
        prompt = draw.spread(tuple(range(len(lengths))), count)
        last = draw.spread((capacity - 1, *TILE_EDGES), count)
        first = draw.spread((0, 0, 3, 40), count).minimum(last)
        slot = draw.order(count + 1)[:count]
        rows = torch.stack([starts[prompt], lengths[prompt], slot, first, last], 1).int()

        pool = draw.normal(2, kv_heads, int((lengths + 1).sum()), head_size)
        pool[:, :, starts - 1] = torch.nan
        cache = draw.normal(2, count + 1, kv_heads, capacity, head_size)
        position = torch.arange(capacity, device=draw.device)
        unused = torch.ones(count + 1, capacity, dtype=torch.bool, device=draw.device)
        unused[slot] = (position < first[:, None]) | (position >= last[:, None])
        cache.masked_fill_(unused[:, None, :, None], torch.nan)
        qkv = draw.normal(count, query_heads + 2 * kv_heads, head_size)
        angles = draw.normal(count, head_size // 2, scale=3).float()
        # As in Qwen's first layer: a huge bias on a dimension that RoPE hardly turns.
        angles[:, -1] *= 1e-4
        for keys in (pool[0], cache[0], qkv[:, query_heads : query_heads + kv_heads]):
            keys[..., -1] += key_offset
        rope = torch.cat([angles.cos(), angles.sin()], 1)
        return qkv.flatten(1), rope, rows, *(x.clone() for x in (*pool, *cache))

    op, reference = attention.decode_attention, attention.reference
    return [
        Case(f"{count} rows, keys near {size}", op, reference, partial(arguments, key_offset=size))
        for size in (0, 400)
    ]


def _linear_cases(
    variant: Variant,
    inputs: int,
    outputs: int,
    normed: int,
    biased: int,
    gated: int,
    residual: int,
    **_: int,
) -> list[Case]:
    def arguments(draw: Draw, count: int) -> tuple[Any, ...]:
        return (
            draw.normal(count, inputs, scale=3),
            draw.normal(outputs * (1 + gated), inputs, scale=inputs**-0.5),
            draw.normal(inputs) if normed else None,
            draw.normal(outputs) if biased else None,
            draw.normal(count, outputs) if residual else None,
            0.5,  # an epsilon large enough to be missed
            gated,
        )

    # The most and the fewest rows that select this variant, and more than any was tuned for.
    edges = [rows + past for rows in linear.TUNED_ROWS for past in (0, 1)]
    product = inputs, outputs, normed, biased, gated, residual
    counts = [n for n in (*edges, 9, 1, 1000) if linear.variant(n, *product) == variant]
    op, name = linear.fused_linear, f"{inputs} to {outputs}"
    return [
        Case(f"{name}, {count} rows", op, linear.reference, partial(arguments, count=count))
        for count in counts
    ]


def _lookup_cases(width: int, head_size: int) -> list[Case]:
    def arguments(draw: Draw, count: int) -> tuple[Any, ...]:
        rows = torch.stack([draw.order(count) for _ in range(5)], 1).int()
        lanes = torch.stack([draw.order(count) for _ in range(3)], 1)
        table, rope = (draw.normal(n, head_size).float() for n in (2 * count - 1, count))
        return draw.normal(count, width), table, rows, lanes, rope

    op, reference = lookup.look_up, lookup.reference
    return [Case(f"{n} rows", op, reference, partial(arguments, count=n)) for n in (67, 1)]


def _rms_norm_cases(width: int) -> list[Case]:
    def arguments(draw: Draw, count: int) -> tuple[Any, ...]:
        return draw.normal(count, width, scale=3), draw.normal(width), 0.5

    op, reference = pointwise.rms_norm, pointwise.rms_norm_reference
    return [Case(f"{n} rows", op, reference, partial(arguments, count=n)) for n in (67, 1)]


def _swiglu_cases(width: int) -> list[Case]:
    def arguments(draw: Draw, count: int) -> tuple[Any, ...]:
        return (draw.normal(count, 2 * width, scale=30 / count),)

    op, reference = pointwise.swiglu, pointwise.swiglu_reference
    return [Case(f"{n} rows", op, reference, partial(arguments, count=n)) for n in (19, 1)]


def _sampling_cases(vocab_rows: int) -> list[Case]:
    count, limit, vocab = 33, 5, vocab_rows - vocab_rows // 50 - 1

    def arguments(draw: Draw, temperature: float, cutoff: float) -> tuple[Any, ...]:
        logits = draw.normal(count, vocab_rows, scale=2)
        logits[:, vocab:] = 100  # rows that no token uses
        logits[::4, 7] = 30  # a stop token
        logits[1::4, 11] = logits[1::4, vocab - 1] = 12  # a tie across segments
        last = draw.spread(tuple(range(limit)), count)
        rows = torch.stack([last + 9, last + 3, draw.order(count), last * 0, last], 1).int()
        streams = sampling.splitmix(draw.order(count), 1)
        lanes = torch.stack([last, draw.spread((1, 1, 1, 0), count), streams], 1)
        tokens = last.new_full((count, limit), -1)
        cutoffs = torch.full((count,), cutoff, device=draw.device)
        stop_ids = rows.new_tensor([-1, 7])
        state = (rows, lanes, tokens, torch.full_like(tokens, torch.nan, dtype=torch.float32))
        return logits, cutoffs, stop_ids, *state, vocab, temperature, limit

    settings = ((1.0, -torch.inf), (0.0, -torch.inf), (1.5, 2.0))
    return [
        Case(
            f"temperature {temperature}, cutoff {cutoff}",
            sampling.sample,
            sampling.reference,
            partial(arguments, temperature=temperature, cutoff=cutoff),
        )
        for temperature, cutoff in settings
    ]
