"""RMSNorm. One warp holds a row in registers, so each value is read once and written once."""

from functools import reduce
from operator import add
from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32

from drgrpo_kernels.device import ptx

BLOCK_ROWS = 4


class Kernel:
    def __init__(self, hopper: bool, width: int) -> None:
        self.hopper, self.width = hopper, width

    def arguments(self) -> tuple[Any, ...]:
        rows = (cute.sym_int(), self.width)
        tensors = (ptx.argument(BFloat16, *shape) for shape in (rows, (self.width,), rows))
        return (*tensors, Float32(0))

    @cute.jit
    def __call__(
        self, gX: cute.Tensor, gWeight: cute.Tensor, gOut: cute.Tensor, eps: Float32, stream: Any
    ) -> None:
        self.rms_norm(gX, gWeight, gOut, eps).launch(
            grid=[cute.ceil_div(gX.shape[0], BLOCK_ROWS), 1, 1],
            block=[32 * BLOCK_ROWS, 1, 1],
            use_pdl=self.hopper,
            stream=stream,
        )

    @cute.kernel
    def rms_norm(
        self, gX: cute.Tensor, gWeight: cute.Tensor, gOut: cute.Tensor, eps: Float32
    ) -> None:
        ptx.release_next_launch(self.hopper)
        ptx.await_previous_launch(self.hopper)
        thread = cute.arch.thread_idx()[0]
        row = cute.arch.block_idx()[0] * BLOCK_ROWS + thread // 32
        if row < gX.shape[0]:
            self.normalise(gX, gWeight, gOut, eps, row, thread % 32)

    def normalise(
        self, gX: Any, gWeight: Any, gOut: Any, eps: Any, row: Int32, lane: Int32
    ) -> None:
        columns = [begin + 8 * lane for begin in range(0, self.width, 256)]
        x = [ptx.load(ptx.address(gX, row, c), when=c < self.width) for c in columns]
        weight = [ptx.load(ptx.address(gWeight, c), when=c < self.width) for c in columns]
        squares = reduce(add, [value * value for words in x for value in ptx.unpack(words)])
        mean = ptx.across_lanes(add, squares) * (1 / self.width)
        scale = cute.math.rsqrt(mean + eps, fastmath=True)
        for column, *words in zip(columns, x, weight, strict=True):
            values = [a * scale * b for a, b in zip(*map(ptx.unpack, words), strict=True)]
            ptx.store(ptx.address(gOut, row, column), ptx.pack(values), column < self.width)
