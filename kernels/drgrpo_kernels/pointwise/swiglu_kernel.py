"""SiLU(gate) · up. A thread makes 8 outputs; each value is read once and written once."""

from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16

from drgrpo_kernels.device import ptx

THREADS = 256


class Kernel:
    def __init__(self, hopper: bool, width: int) -> None:
        self.hopper, self.width = hopper, width

    def arguments(self) -> tuple[Any, ...]:
        count = cute.sym_int()
        return tuple(ptx.argument(BFloat16, count, parts * self.width) for parts in (2, 1))

    @cute.jit
    def __call__(self, gGateUp: cute.Tensor, gOut: cute.Tensor, stream: Any) -> None:
        self.swiglu(gGateUp, gOut).launch(
            grid=[cute.ceil_div(gOut.shape[0] * (self.width // 8), THREADS), 1, 1],
            block=[THREADS, 1, 1],
            use_pdl=self.hopper,
            stream=stream,
        )

    @cute.kernel
    def swiglu(self, gGateUp: cute.Tensor, gOut: cute.Tensor) -> None:
        ptx.release_next_launch(self.hopper)
        ptx.await_previous_launch(self.hopper)
        index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        row, column = index // (self.width // 8), index % (self.width // 8) * 8
        inside = row < gOut.shape[0]
        gate = ptx.load(ptx.address(gGateUp, row, column), when=inside)
        up = ptx.load(ptx.address(gGateUp, row, self.width + column), when=inside)
        values = list(map(ptx.swiglu, ptx.unpack(gate), ptx.unpack(up)))
        ptx.store(ptx.address(gOut, row, column), ptx.pack(values), inside)
