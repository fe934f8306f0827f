"""A case is an op with awkward inputs. Each op's folder has its own, in cases.py."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drgrpo_kernels.library import Variant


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
    """Floats that the op writes in place must start as NaN: a write is told by the change."""

    name: str
    op: Callable[..., Tensor | None]
    reference: Callable[..., Tensor | None]
    arguments: Callable[[Draw], tuple[Any, ...]]


def cases(variant: Variant, multiprocessors: int) -> list[Case]:
    module = importlib.import_module(f"drgrpo_kernels.{variant.op}.cases")
    return module.cases(variant, multiprocessors)
