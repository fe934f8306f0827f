"""A ring of shared-memory stages that TMA fills with tiles of x and of the weights. Hopper only.

A stage holds DEPTH columns of both. Its `full` barrier counts the bytes that have come in, and its
`empty` barrier the warps that are done with it.
"""

from collections.abc import Callable
from typing import Any, Self

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Int32, Int64
from cutlass.cute.nvgpu import cpasync, warpgroup
from cutlass.memory import SmemAllocator

from drgrpo_kernels.device import ptx
from drgrpo_kernels.linear.tiling import DEPTH


def tma(source: cute.Tensor, rows: int) -> tuple[cute.CopyAtom, cute.Tensor]:
    """What a kernel needs to fetch tiles of `rows` rows. Beyond the tensor it reads zeros."""
    op = cpasync.CopyBulkTensorTileG2SOp()
    atom, tensor = cpasync.make_tiled_tma_atom(op, source, _layout(rows), (rows, DEPTH))
    return atom, tensor


class Ring:
    def __init__(
        self, smem: SmemAllocator, rows: int, features: int, halves: int, stages: int, steps: int
    ) -> None:
        """A stage has `halves` tiles of weights, one after the other."""
        self.rows, self.stages, self.steps = rows, stages, steps
        self.stage_bytes = 2 * DEPTH * (rows + halves * features)
        self.sW, self.sX = (
            smem.allocate_tensor(BFloat16, layout.outer, 1024, swizzle=layout.inner)
            for layout in (_layout(features, halves * stages), _layout(rows, stages))
        )
        self.full = smem.allocate_array(Int64, 2 * stages)
        self.empty = self.full + stages
        self.memory = Int32(self.sW.iterator.toint())  # free once every warp has finished

    def __extract_mlir_values__(self) -> list[Any]:
        """With the next method, tells the DSL that no branch or loop changes this object."""
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> Self:
        return self

    @cute.jit
    def open(self, warp: Int32, readers: int, x_atom: Any, w_atom: Any) -> None:
        """For the whole block. `readers` is the number of warps that will release each stage."""
        if warp == 1:
            cpasync.prefetch_descriptor(w_atom)
            cpasync.prefetch_descriptor(x_atom)
        if warp // 2 == 1:  # lanes that each start a barrier would take turns, with a fence each
            first, count = self.full + warp % 2 * self.stages, 1 + warp % 2 * (readers - 1)
            with cute.arch.elect_one():
                for stage in cutlass.range_constexpr(self.stages):
                    cute.arch.mbarrier_init(first + stage, count)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

    @cute.jit
    def feed(self, x: Any, w: Any, first_step: Int32) -> None:
        """For one warp. `x` and `w` are each a TMA atom, its tensor, and its tiles' first rows."""
        fetch_x, fetch_w = _fetcher(first_step, self.sX, *x), _fetcher(first_step, self.sW, *w)
        for step in cutlass.range(self.stages, unroll=1):
            fetch_w(step, step, self.expect(step))
        ptx.await_previous_launch(hopper=True)
        for step in cutlass.range(self.stages, unroll=1):
            fetch_x(step, step, self.full + step)
        for step in cutlass.range(self.stages, self.steps, unroll=1):
            stage = step % self.stages
            cute.arch.mbarrier_wait(self.empty + stage, (step // self.stages - 1) % 2)
            fetch_w(step, stage, self.expect(stage))
            fetch_x(step, stage, self.full + stage)

    def expect(self, stage: Int32) -> Any:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self.full + stage, self.stage_bytes)
        return self.full + stage

    def wait(self, step: Int32) -> Int32:
        """Returns the step's stage, once it is full."""
        cute.arch.mbarrier_wait(self.full + step % self.stages, step // self.stages % 2)
        return step % self.stages

    @cute.jit
    def release(self, step: Int32, lane: Int32) -> None:
        """For every warp that reads. A step before the first is ignored."""
        if (lane == 0) & (step >= 0):
            cute.arch.mbarrier_arrive(self.empty + step % self.stages)

    def x_address(self, stage: Int32, row: Int32, piece: Int32) -> Int32:
        """Of eight columns. The swizzle permutes such pieces within a row."""
        start = Int32(self.sX.iterator.toint())
        return start + 2 * DEPTH * (stage * self.rows + row) + 16 * (piece ^ row & 7)


def _fetcher(
    first_step: Int32, shared: cute.Tensor, atom: Any, source: cute.Tensor, first_rows: list[Int32]
) -> Callable[[Int32, Int32, Any], None]:
    copies, box = [], (cute.size(shared, [0]), DEPTH)
    for first_row in first_rows:
        tiles = cute.local_tile(
            cute.domain_offset((first_row, first_step * DEPTH), source), box, (0, None)
        )
        grouped = cute.group_modes(shared, 0, 2), cute.group_modes(tiles, 0, 2)
        copies.append(cpasync.tma_partition(atom, 0, cute.make_layout(1), *grouped))

    def fetch(step: Int32, stage: Int32, barrier: Any) -> None:
        for tile, (targets, sources) in enumerate(copies):
            target = targets[None, stage * len(copies) + tile]
            cute.copy(atom, sources[None, step], target, tma_bar_ptr=barrier)

    return fetch


def _layout(rows: int, *stages: int) -> cute.ComposedLayout:
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, BFloat16)
    shape = (rows, DEPTH, *stages)
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))
