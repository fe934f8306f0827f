"""The gate and up products with their SwiGLU, on warpgroup tensor cores. Contract: gate_up.py.

Work: a block makes 128 rows of `features` outputs. One warp feeds a ring of shared-memory stages by
TMA, and two warpgroups multiply 64 rows each, holding the gate's and the up's sums side by side.
Two blocks with the same features form a cluster: one fetches the gate's weights for both, the
other the up's, because L2 could not feed every block on its own.

Bytes: each weight once from DRAM. The [N, 2 M] intermediate never exists.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup
from cutlass.memory import SmemAllocator

from drgrpo_kernels import ptx
from drgrpo_kernels.gate_up import TILE_ROWS

DEPTH = 64  # columns per stage: one 128-byte swizzle
CLUSTER = 2
CONSUMERS = 2  # warpgroups
RING_BYTES = 220 << 10
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 232, 40


class Kernel:
    def __init__(self, hopper: bool, inputs: int, outputs: int, features: int) -> None:
        self.hopper, self.inputs, self.outputs, self.features = hopper, inputs, outputs, features
        self.steps = -(-inputs // DEPTH)
        self.stage_bytes = 2 * DEPTH * (TILE_ROWS + 2 * features)
        self.stages = min(self.steps, RING_BYTES // self.stage_bytes)

    def arguments(self) -> tuple[Any, ...]:
        count = cute.sym_int()
        shapes = (count, self.inputs), (2, self.outputs, self.inputs), (count, self.outputs)
        return (*(ptx.argument(BFloat16, *shape) for shape in shapes), Int32(0))

    @cute.jit
    def __call__(
        self, gX: cute.Tensor, gW: cute.Tensor, gOut: cute.Tensor, overlap: Int32, stream: Any
    ) -> None:
        halves_last = cute.make_tensor(gW.iterator, cute.select(gW.layout, [1, 2, 0]))
        x = _tma(cpasync.CopyBulkTensorTileG2SOp(), gX, TILE_ROWS)
        w = _tma(cpasync.CopyBulkTensorTileG2SMulticastOp(), halves_last, self.features)
        row_tiles = cute.ceil_div(gX.shape[0], CLUSTER * TILE_ROWS) * CLUSTER
        self.gate_up(x[0], x[1], w[0], w[1], gOut, self.tiled_mma()).launch(
            grid=[row_tiles, -(-self.outputs // self.features), 1],
            block=[128 * (CONSUMERS + 1), 1, 1],
            cluster=[CLUSTER, 1, 1],
            min_blocks_per_mp=1,
            use_pdl=overlap,
            stream=stream,
        )

    def tiled_mma(self) -> cute.TiledMma:
        major = OperandMajorMode.K
        shape, source = (64, self.features, 16), warpgroup.OperandSource.SMEM
        op = warpgroup.MmaF16BF16Op(BFloat16, Float32, shape, source, major, major)
        return cute.make_tiled_mma(cute.make_mma_atom(op), (CONSUMERS, 1, 1))

    @cute.kernel
    def gate_up(
        self,
        x_atom: cute.CopyAtom,
        gX: cute.Tensor,
        w_atom: cute.CopyAtom,
        gW: cute.Tensor,
        gOut: cute.Tensor,
        mma: cute.TiledMma,
    ) -> None:
        ptx.release_next_launch(self.hopper)
        thread, (row_tile, feature_tile, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
        warp, rank = cute.arch.make_warp_uniform(thread // 32), row_tile % CLUSTER
        smem = SmemAllocator()
        sW = _stages(smem, self.features, 2 * self.stages)  # a stage's gate, then its up
        sX = _stages(smem, TILE_ROWS, self.stages)
        full = smem.allocate_array(Int64, 2 * self.stages)
        empty = full + self.stages
        if thread < self.stages:
            cute.arch.mbarrier_init(full + thread, 1)
            cute.arch.mbarrier_init(empty + thread, CLUSTER * CONSUMERS)
        cute.arch.mbarrier_init_fence()
        _sync_cluster()

        if warp >= 4 * CONSUMERS:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == 4 * CONSUMERS:
                x = _copies(x_atom, sX, cute.local_tile(gX, (TILE_ROWS, DEPTH), (row_tile, None)))
                weights = cute.local_tile(gW, (self.features, DEPTH), (feature_tile, None, rank))
                self.produce(x, _copies(w_atom, sW, weights), rank, full, empty)
            _sync_cluster()
        else:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            rGate, rUp = self.consume(mma, sX, sW, thread, warp // 4, full, empty)
            _sync_cluster()  # after this, nothing reads or writes the ring
            corner = row_tile * TILE_ROWS + 16 * warp, feature_tile * self.features
            staging = Int32(sW.iterator.toint()) + warp * 32 * self.features
            self.write_out(rGate, rUp, staging, gOut, corner, thread % 32)

    @cute.jit
    def produce(self, x: Any, w: Any, rank: Int32, full: Any, empty: Any) -> None:
        for step in cutlass.range_constexpr(self.stages):
            self.fetch_weights(w, step, step, rank, full)
        ptx.await_previous_launch(self.hopper)
        for step in cutlass.range(self.steps, unroll=1):
            stage = step % self.stages
            if step >= self.stages:
                cute.arch.mbarrier_wait(empty + stage, (step // self.stages - 1) % 2)
                self.fetch_weights(w, step, stage, rank, full)
            cute.copy(x[0], x[2][None, step], x[1][None, stage], tma_bar_ptr=full + stage)

    def fetch_weights(self, w: Any, step: Any, stage: Any, rank: Int32, full: Any) -> None:
        atom, shared, source = w
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full + stage, self.stage_bytes)
        both = cutlass.Int16((1 << CLUSTER) - 1)
        target = shared[None, 2 * stage + rank]
        cute.copy(atom, source[None, step], target, tma_bar_ptr=full + stage, mcast_mask=both)

    @cute.jit
    def consume(
        self, mma: Any, sX: Any, sW: Any, thread: Int32, group: Int32, full: Any, empty: Any
    ) -> tuple[cute.Tensor, cute.Tensor]:
        own = mma.get_slice(128 * group)
        x, w = mma.make_fragment_A(own.partition_A(sX)), mma.make_fragment_B(own.partition_B(sW))
        shape = mma.partition_shape_C((TILE_ROWS, self.features))
        rGate, rUp = cute.make_rmem_tensor(shape, Float32), cute.make_rmem_tensor(shape, Float32)
        rGate.fill(0)
        rUp.fill(0)
        mma.set(warpgroup.Field.ACCUMULATE, True)
        for step in cutlass.range(self.steps, unroll=1):
            stage = step % self.stages
            cute.arch.mbarrier_wait(full + stage, step // self.stages % 2)
            warpgroup.fence()
            for k in cutlass.range_constexpr(DEPTH // 16):
                a = x[None, None, k, stage]
                cute.gemm(mma, rGate, a, w[None, None, k, 2 * stage], rGate)
                cute.gemm(mma, rUp, a, w[None, None, k, 2 * stage + 1], rUp)
            warpgroup.commit_group()
            # The other warpgroup keeps the tensor cores busy while this one waits.
            warpgroup.wait_group(0)
            if (thread % 128 < CLUSTER) & (step + self.stages < self.steps):
                cute.arch.mbarrier_arrive(empty + stage, thread % 128)
        return rGate, rUp

    def write_out(
        self, rGate: Any, rUp: Any, staging: Int32, gOut: Any, corner: Any, lane: Int32
    ) -> None:
        """A warp's 16 rows pass through shared memory, to leave in 16-byte pieces."""
        pieces = self.features // 8  # per row
        for i in range(0, 4 * pieces, 2):
            word = ptx.pack([ptx.swiglu(rGate[i + j], rUp[i + j]) for j in range(2)])
            row = lane // 4 + 8 * (i // 2 % 2)
            ptx.store_shared(staging + 16 * (row * pieces + i // 4) + 4 * (lane % 4), word)
        cute.arch.sync_warp()
        for begin in range(0, 16 * pieces, 32):
            piece = cutlass.min(begin + lane, 16 * pieces - 1)
            row, column = corner[0] + piece // pieces, corner[1] + 8 * (piece % pieces)
            inside = (piece == begin + lane) & (row < gOut.shape[0]) & (column < self.outputs)
            ptx.store(ptx.address(gOut, row, column), ptx.load_shared(staging + 16 * piece), inside)


def _layout(rows: int, *stages: int) -> cute.ComposedLayout:
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, BFloat16)
    shape = (rows, DEPTH, *stages)
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def _stages(smem: SmemAllocator, rows: int, stages: int) -> cute.Tensor:
    layout = _layout(rows, stages)
    return smem.allocate_tensor(BFloat16, layout.outer, 1024, swizzle=layout.inner)


def _tma(op: Any, source: cute.Tensor, rows: int) -> tuple[cute.CopyAtom, cute.Tensor]:
    stage = _layout(rows)
    atom, tensor = cpasync.make_tiled_tma_atom(op, source, stage, (rows, DEPTH))
    return atom, tensor


def _copies(atom: cute.CopyAtom, shared: cute.Tensor, tiles: cute.Tensor) -> tuple[Any, ...]:
    """The atom, its targets by stage, and its sources by step."""
    cpasync.prefetch_descriptor(atom)
    grouped = cute.group_modes(shared, 0, 2), cute.group_modes(tiles, 0, 2)
    return atom, *cpasync.tma_partition(atom, 0, cute.make_layout(1), *grouped)


def _sync_cluster() -> None:
    """Relaxed: TMA and the barriers order the data, and a fence would stall on all memory."""
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()
