"""What the two linear kernels share: the product's description, and its arguments."""

from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32

from drgrpo_kernels.device import ptx


class LinearKernel:
    def __init__(
        self, inputs: int, outputs: int, normed: int, biased: int, gated: int, residual: int
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.normed, self.biased, self.gated, self.residual = normed, biased, gated, residual
        self.halves = 1 + gated  # a gate's weights, then its up's

    def arguments(self) -> tuple[Any, ...]:
        count = cute.sym_int()
        return (
            ptx.argument(BFloat16, count, self.inputs),
            ptx.argument(BFloat16, self.outputs * self.halves, self.inputs),
            ptx.argument(BFloat16, self.inputs) if self.normed else None,
            ptx.argument(BFloat16, self.outputs) if self.biased else None,
            ptx.argument(BFloat16, count, self.outputs) if self.residual else None,
            ptx.argument(BFloat16, count, self.outputs),
            Float32(0),
            Int32(0),
        )
