"""Tokens and positions in random order, for many rows and for one."""

from typing import Any

import torch

from drgrpo_kernels import lookup
from drgrpo_kernels.library import Variant
from drgrpo_kernels.verify.case import Case, Draw


def cases(variant: Variant, multiprocessors: int) -> list[Case]:
    return [case(count, **dict(variant.parameters)) for count in (67, 1)]


def case(count: int, width: int, head_size: int) -> Case:
    def arguments(draw: Draw) -> tuple[Any, ...]:
        rows = torch.stack([draw.order(count) for _ in range(5)], 1).int()
        lanes = torch.stack([draw.order(count) for _ in range(4)], 1)
        table = draw.normal(2 * count - 1, head_size).float()
        rope = table.new_full((count, head_size), torch.nan)
        return draw.normal(count, width), table, rows, lanes, rope

    return Case(f"{count} rows", lookup.look_up, lookup.reference, arguments)
