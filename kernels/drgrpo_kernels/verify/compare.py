"""What an op must return and leave in its arguments, and how far a run of it is from that.

Whatever the reference does not write, and every integer, must match bit for bit. What it writes is
judged against fp64 in blocks of a row, since a wrong head would vanish in a whole tensor's norm.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from drgrpo_kernels.verify.case import Case, Draw

BLOCK = 64  # features: a head, or half of one. With fewer, rounding errors would not average out.
TIMES_PYTORCH_ERROR = 3
FP32_SLACK = 1e-5


@dataclass(frozen=True)
class Deviation:
    """A block's error and its limit, as shares of the block's norm, or of 1 if that is larger."""

    error: float
    limit: float
    description: str

    @property
    def times_limit(self) -> float:
        """NaN fails, and so does a limit that any result would meet."""
        return self.error / self.limit if self.error >= 0 and 0 < self.limit < 1 else math.inf


class Expected:
    """Runs a case's reference once in fp64 and once as it is, to judge any number of runs by."""

    def __init__(self, case: Case, device: str, seed: int = 0) -> None:
        self.arguments = case.arguments(Draw(seed, device))
        with sdpa_kernel(SDPBackend.MATH):  # the same yardstick on every card, and on a CPU
            exact, usual = self.run(case.reference, wide=True), self.run(case.reference)
        names = ["output", *inspect.signature(case.reference).parameters]
        self._tensors = {
            i: _ExpectedTensor(names[i], before, usual[i], exact[i])
            for i, before in enumerate([None, *self.arguments])
            if isinstance(usual[i], Tensor)
        }

    def run(self, op: Callable[..., Any], wide: bool = False) -> list[Any]:
        """The op's output, and then copies of the arguments as it left them."""
        arguments = [_copy(x, wide) if isinstance(x, Tensor) else x for x in self.arguments]
        return [op(*arguments), *arguments]

    def worst(self, results: list[Any]) -> Deviation:
        found = (x for i, tensor in self._tensors.items() for x in tensor.deviations(results[i]))
        return max(found, key=lambda deviation: deviation.times_limit)


class _ExpectedTensor:
    def __init__(self, name: str, before: Tensor | None, usual: Tensor, truth: Tensor) -> None:
        self.name, self.fixed = name, usual if usual.is_floating_point() else truth
        self.written = (
            torch.ones_like(usual, dtype=torch.bool)
            if before is None
            else _bits(usual) != _bits(before)
        )
        self.rounded = usual.is_floating_point() and bool(self.written.any())
        if self.rounded:
            self._set_limits(usual, truth)

    def _set_limits(self, usual: Tensor, truth: Tensor) -> None:
        self.truth = truth
        size, self.pytorch = self._norms(truth), self._norms(usual - truth)
        # By luck PyTorch is nearly exact in some blocks, so its median error is the least counted.
        typical = (self.pytorch / size)[size > 0].median()
        self.scale = size.clamp(min=1)
        self.limit = TIMES_PYTORCH_ERROR * self.pytorch.maximum(typical * size)
        self.limit += FP32_SLACK * self.scale

    def deviations(self, got: Tensor) -> Iterator[Deviation]:
        wrong = _bits(got) != _bits(self.fixed)
        if self.rounded:
            wrong &= ~self.written
            yield self._worst_block(got)
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            found = f"is {got[first].item()} and must be exactly {self.fixed[first].item()}"
            count = f"values that differ: {int(wrong.sum())}"
            yield Deviation(math.inf, 0, f"{self.name}{list(first)} {found}; {count}")

    def _worst_block(self, got: Tensor) -> Deviation:
        errors = self._norms(got - self.truth)
        ratios = (errors / self.limit).where(self.limit < self.scale, math.inf).nan_to_num(math.inf)
        figures = torch.stack([errors, self.limit, self.pytorch]) / self.scale
        index, over = int(ratios.argmax()), int((ratios > 1).sum())
        error, limit, pytorch = figures.flatten(1)[:, index].tolist()
        *row, block = np.unravel_index(index, errors.shape)
        width = got.shape[-1] // errors.shape[-1]
        place = ", ".join([*map(str, row), f"{block * width}:{(block + 1) * width}"])
        description = (
            f"{self.name}[{place}] has an error against fp64 of {error:.3g}, PyTorch's is "
            f"{pytorch:.3g}, and the limit is {limit:.3g}; blocks over theirs: {over}"
        )
        return Deviation(error, limit, description)

    def _norms(self, values: Tensor) -> Tensor:
        """Of what is written in each block. The blocks of a row are equal, and at least BLOCK."""
        width = values.shape[-1]
        block = next(n for n in range(min(BLOCK, width), width + 1) if width % n == 0)
        return values.where(self.written, 0).unflatten(-1, (-1, block)).norm(dim=-1)


def _copy(tensor: Tensor, wide: bool) -> Tensor:
    return tensor.double() if wide and tensor.is_floating_point() else tensor.clone()


def _bits(tensor: Tensor) -> Tensor:
    """Unlike floats, these tell one NaN from another, and 0 from -0."""
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])
