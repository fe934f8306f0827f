"""Two table look-ups in one launch. A block copies one row, and a thread 16 bytes at a time."""

from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64

from drgrpo_kernels.device import ptx
from drgrpo_kernels.device.columns import LAST, PROMPT_LENGTH, TOKEN

THREADS = 128


class Kernel:
    def __init__(self, hopper: bool, width: int, head_size: int) -> None:
        self.hopper, self.width, self.head_size = hopper, width, head_size

    def arguments(self) -> tuple[Any, ...]:
        count = cute.sym_int()
        return (
            ptx.argument(BFloat16, cute.sym_int(), self.width),
            ptx.argument(Float32, cute.sym_int(), self.head_size),
            ptx.argument(Int32, count, 5, align=4),
            ptx.argument(Int64, count, 4, align=8),
            ptx.argument(Float32, count, self.head_size),
            ptx.argument(BFloat16, count, self.width),
        )

    @cute.jit
    def __call__(
        self,
        gEmbedding: cute.Tensor,
        gTable: cute.Tensor,
        gRows: cute.Tensor,
        gLanes: cute.Tensor,
        gRope: cute.Tensor,
        gOut: cute.Tensor,
        stream: Any,
    ) -> None:
        self.look_up(gEmbedding, gTable, gRows, gLanes, gRope, gOut).launch(
            grid=[gOut.shape[0], 1, 1],
            block=[THREADS, 1, 1],
            preferred_smem_carveout=ptx.CARVEOUT,
            stream=stream,
        )

    @cute.kernel
    def look_up(
        self,
        gEmbedding: cute.Tensor,
        gTable: cute.Tensor,
        gRows: cute.Tensor,
        gLanes: cute.Tensor,
        gRope: cute.Tensor,
        gOut: cute.Tensor,
    ) -> None:
        ptx.release_next_launch(self.hopper)
        thread, row = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        token, position = gLanes[row, TOKEN], gRows[row, PROMPT_LENGTH] + gRows[row, LAST]
        ptx.trap((token >= gEmbedding.shape[0]) | (position >= gTable.shape[0]))
        _copy_rows([(gEmbedding, token, gOut), (gTable, position, gRope)], row, thread)


def _copy_rows(lookups: list[Any], row: Int32, thread: Int32) -> None:
    """Every load comes before the first store, so that they wait together."""
    stores = []
    for table, index, target in lookups:
        width, piece = target.shape[1], 128 // target.element_type.width
        for begin in range(0, width, THREADS * piece):
            column = begin + thread * piece
            words = ptx.load(ptx.address(table, index, column), when=column < width)
            stores.append((ptx.address(target, row, column), words, column < width))
    for store in stores:
        ptx.store(*store)
