"""Tokens and positions in random order, for many rows and for one."""

from functools import partial
from typing import Any

import torch

from drgrpo_kernels import lookup
from drgrpo_kernels.library import Variant
from drgrpo_kernels.verify.case import Case, Draw


def cases(variant: Variant, multiprocessors: int) -> list[Case]:
    return _lookup_cases(**dict(variant.parameters))


def _lookup_cases(width: int, head_size: int) -> list[Case]:
    def arguments(draw: Draw, count: int) -> tuple[Any, ...]:
        rows = torch.stack([draw.order(count) for _ in range(5)], 1).int()
        lanes = torch.stack([draw.order(count) for _ in range(3)], 1)
        table, rope = (draw.normal(n, head_size).float() for n in (2 * count - 1, count))
        return draw.normal(count, width), table, rows, lanes, rope

    op, reference = lookup.look_up, lookup.reference
    return [Case(f"{n} rows", op, reference, partial(arguments, count=n)) for n in (67, 1)]
