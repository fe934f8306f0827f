"""Stop tokens, limits, ties, stopped rows, unused logits, a cutoff, and greedy decoding."""

from typing import Any

import torch

from drgrpo_kernels import sampling
from drgrpo_kernels.library import Variant
from drgrpo_kernels.verify.case import Case, Draw


def cases(variant: Variant, multiprocessors: int) -> list[Case]:
    settings = ((1.0, -torch.inf), (0.0, -torch.inf), (1.5, 2.0))
    return [case(33, *setting, **dict(variant.parameters)) for setting in settings]


def case(count: int, temperature: float, cutoff: float, vocab_rows: int) -> Case:
    columns, vocab = 4, vocab_rows - vocab_rows // 50 - 1

    def arguments(draw: Draw) -> tuple[Any, ...]:
        logits = draw.normal(count, vocab_rows, scale=2)
        logits[:, vocab:] = 100  # rows that no token uses
        logits[::4, 7] = 30  # a stop token
        logits[1::4, 11] = logits[1::4, vocab - 1] = 12  # a tie across segments
        last = draw.spread(tuple(range(7)), count)
        rows = torch.stack([last + 9, last + 3, draw.order(count), last * 0, last], 1).int()
        live, streams = draw.spread((1, 1, 1, 0), count), sampling.splitmix(draw.order(count), 1)
        lanes = torch.stack([last, live, streams, last + draw.spread((1, 2, 9), count)], 1)
        tokens = last.new_full((count, columns), -1)
        cutoffs = torch.full((count,), cutoff, device=draw.device)
        stop_ids = rows.new_tensor([-1, 7])
        state = (rows, lanes, tokens, torch.full_like(tokens, torch.nan, dtype=torch.float32))
        return logits, cutoffs, stop_ids, *state, vocab, temperature

    name = f"temperature {temperature}, cutoff {cutoff}"
    return Case(name, sampling.sample, sampling.reference, arguments)
