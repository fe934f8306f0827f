"""A product for many rows, on Hopper's warpgroup tensor cores. __init__.py has the contract.

Work: a block makes `features` outputs for 64 rows per warpgroup. One more warp feeds a ring of
shared-memory stages by TMA, and starts on the weights before x is ready. For long inputs, a cluster
of `splits` blocks divides the input width and adds its sums through shared memory.

Bytes: each weight once from DRAM. The normalised x and the gate's product never exist in memory.

RMSNorm's weights multiply x in registers, and its per-row scale is applied to the result.
Below, g = lane / 4 and t = lane % 4. A lane has features 2t and 2t + 1 of every 8, of its warp's
rows g and g + 8.
"""

from functools import reduce
from operator import add, and_
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Uint32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.memory import SmemAllocator

from drgrpo_kernels.device import inbox, ptx
from drgrpo_kernels.linear.base import LinearKernel
from drgrpo_kernels.linear.ring import Ring, tma
from drgrpo_kernels.linear.tiling import DEPTH, GROUP_ROWS

MOST_SUMS_UNAIDED = 96  # registers; with more, the feeding warpgroup must give up its own
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 232, 40


class Kernel(LinearKernel):
    def __init__(
        self, hopper: bool, groups: int, features: int, splits: int, stages: int, **product: int
    ) -> None:
        super().__init__(**product)
        self.hopper, self.groups, self.features, self.splits = hopper, groups, features, splits
        self.rows, self.warps = GROUP_ROWS * groups, 4 * groups
        self.stages, self.steps = stages, -(-self.inputs // DEPTH // splits)
        self.sums_bytes = 16 * features * 4  # of one warp
        self.moves_registers = groups > 1 and self.halves * features // 2 > MOST_SUMS_UNAIDED

    @cute.jit
    def __call__(
        self,
        gX: cute.Tensor,
        gW: cute.Tensor,
        gNorm: Any,
        gBias: Any,
        gResidual: Any,
        gOut: cute.Tensor,
        eps: Float32,
        overlap: Int32,
        stream: Any,
    ) -> None:
        x, w = tma(gX, self.rows), tma(gW, self.features)
        tiles = cute.ceil_div(gX.shape[0], self.rows), -(-self.outputs // self.features)
        self.tiled_linear(
            x[0], x[1], w[0], w[1], gNorm, gBias, gResidual, gOut, eps, self.tiled_mma()
        ).launch(
            grid=[*tiles, self.splits],
            block=[32 * self.warps + (128 if self.moves_registers else 32), 1, 1],
            cluster=[1, 1, self.splits] if self.splits > 1 else None,
            min_blocks_per_mp=1,
            use_pdl=overlap,
            preferred_smem_carveout=ptx.CARVEOUT,
            stream=stream,
        )

    def tiled_mma(self) -> cute.TiledMma:
        source = warpgroup.OperandSource.RMEM if self.normed else warpgroup.OperandSource.SMEM
        shape, major = (GROUP_ROWS, self.features, 16), OperandMajorMode.K
        op = warpgroup.MmaF16BF16Op(BFloat16, Float32, shape, source, major, major)
        return cute.make_tiled_mma(cute.make_mma_atom(op), (self.groups, 1, 1))

    @cute.kernel
    def tiled_linear(
        self,
        x_atom: cute.CopyAtom,
        gX: cute.Tensor,
        w_atom: cute.CopyAtom,
        gW: cute.Tensor,
        gNorm: Any,
        gBias: Any,
        gResidual: Any,
        gOut: cute.Tensor,
        eps: Float32,
        mma: cute.TiledMma,
    ) -> None:
        ptx.release_next_launch(self.hopper)
        thread, (row_tile, feature_tile, split) = cute.arch.thread_idx()[0], cute.arch.block_idx()
        warp, lane = cute.arch.make_warp_uniform(thread // 32), thread % 32
        first_row, first_feature = row_tile * self.rows, feature_tile * self.features
        smem = SmemAllocator()
        ring = Ring(smem, self.rows, self.features, self.halves, self.stages, self.steps)
        sNorm = Int32(smem.allocate(2 * self.inputs * self.normed + 16, 16).toint())
        norm_in, sums_in = inbox.create(smem, thread), inbox.create(smem, thread)
        ring.open(warp, self.warps, x_atom, w_atom)

        if warp >= self.warps:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == self.warps:
                halves = [first_feature + half * self.outputs for half in range(self.halves)]
                ring.feed((x_atom, gX, [first_row]), (w_atom, gW, halves), split * self.steps)
            self.synchronise()
        else:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            if cutlass.const_expr(self.normed):
                inbox.expect(norm_in, 2 * self.inputs, thread)
                if thread == 0:
                    inbox.fetch(norm_in, sNorm, ptx.address(gNorm), 2 * self.inputs)
            self.expect_sums(sums_in, thread)
            finishes = warp % self.splits == split
            corner = first_row + 16 * warp, first_feature
            addends = self.load_addends(gBias, gResidual, corner, finishes, lane)

            rSums = self.zeros(mma)
            rScales = cute.make_rmem_tensor(2, Float32)
            if cutlass.const_expr(self.normed):
                inbox.wait(norm_in)
                self.multiply_normed(mma, ring, sNorm, rSums, rScales, eps, warp, lane)
            else:
                self.multiply(mma, ring, rSums, warp, lane)
            self.synchronise()
            if cutlass.const_expr(self.splits > 1):
                self.sum_over_cluster(rSums[0], ring.memory, sums_in, split, warp, lane)
            if finishes:
                words = self.finish(rSums, rScales, addends)
                self.write_out(words, self.landing(ring.memory, warp), gOut, corner, lane)

    def synchronise(self) -> None:
        """Frees the rings. Relaxed, because a fence would stall on all of the GPU's memory."""
        if self.splits > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()

    def zeros(self, mma: cute.TiledMma) -> list[cute.Tensor]:
        shape = mma.partition_shape_C((self.rows, self.features))
        rSums = [cute.make_rmem_tensor(shape, Float32) for _ in range(self.halves)]
        for sums in rSums:
            sums.fill(0)
        return rSums

    def load_addends(
        self, gBias: Any, gResidual: Any, corner: Any, finishes: Any, lane: Int32
    ) -> list[list[Uint32]]:
        """Of the bias and the residual, a word for each of this lane's pairs of sums."""
        rows = [corner[0] + lane // 4 + 8 * i for i in range(2)]
        columns = [corner[1] + begin + 2 * (lane % 4) for begin in range(0, self.features, 8)]

        def word(source: cute.Tensor, *place: Int32) -> Uint32:
            inside = [index < size for index, size in zip(place, source.shape, strict=True)]
            return ptx.load(ptx.address(source, *place), 1, reduce(and_, inside, finishes))[0]

        addends = []
        if self.biased:
            addends.append([w for w in (word(gBias, c) for c in columns) for _ in rows])
        ptx.await_previous_launch(self.hopper)
        if self.residual:
            addends.append([word(gResidual, row, c) for c in columns for row in rows])
        return addends

    @cute.jit
    def multiply(self, mma: Any, ring: Any, rSums: Any, warp: Int32, lane: Int32) -> None:
        own = mma.get_slice(warp // 4 * 128)
        x = mma.make_fragment_A(own.partition_A(ring.sX))
        w = mma.make_fragment_B(own.partition_B(ring.sW))
        mma.set(warpgroup.Field.ACCUMULATE, True)
        # A second warpgroup keeps the tensor cores busy. One alone must stay a step ahead.
        ahead = int(self.groups == 1)
        for step in cutlass.range(self.steps, unroll=1):
            stage = ring.wait(step)
            self.start_products(mma, rSums, x[None, None, None, stage], w, stage)
            warpgroup.wait_group(ahead)
            ring.release(step - ahead, lane)
        warpgroup.wait_group(0)

    @cute.jit
    def multiply_normed(
        self,
        mma: Any,
        ring: Any,
        sNorm: Int32,
        rSums: Any,
        rScales: Any,
        eps: Float32,
        warp: Int32,
        lane: Int32,
    ) -> None:
        w = mma.make_fragment_B(mma.get_slice(warp // 4 * 128).partition_B(ring.sW))
        rA = cute.make_rmem_tensor(mma.partition_shape_A((self.rows, DEPTH)), BFloat16)
        rX, rNorm = cute.make_rmem_tensor(16, Uint32), cute.make_rmem_tensor(8, Uint32)
        rSquares = cute.make_rmem_tensor(4, Float32)
        rSquares.fill(0)
        mma.set(warpgroup.Field.ACCUMULATE, True)
        _load_step(ring, sNorm, Int32(0), rX, rNorm, warp, lane)
        for step in cutlass.range(self.steps, unroll=1):
            _weigh(rX, rNorm, cute.recast_tensor(rA, Uint32))
            self.start_products(mma, rSums, rA, w, step % self.stages)
            _add_squares(rX, rSquares)
            _load_step(ring, sNorm, cutlass.min(step + 1, self.steps - 1), rX, rNorm, warp, lane)
            warpgroup.wait_group(0)
            ring.release(step, lane)
        for i in cutlass.range_constexpr(2):
            total = ptx.across_lanes(add, rSquares[2 * i] + rSquares[2 * i + 1], 4)
            rScales[i] = cute.math.rsqrt(total * (1 / self.inputs) + eps, fastmath=True)

    def start_products(self, mma: Any, rSums: Any, x: Any, w: Any, stage: Int32) -> None:
        warpgroup.fence()
        for k in range(DEPTH // 16):
            for half, sums in enumerate(rSums):
                weights = w[None, None, k, self.halves * stage + half]
                cute.gemm(mma, sums, x[None, None, k], weights, sums)
        warpgroup.commit_group()

    def expect_sums(self, sums_in: Int32, thread: Int32) -> None:
        if self.splits > 1:
            senders = (self.splits - 1) * self.warps // self.splits
            inbox.expect(sums_in, senders * self.sums_bytes, thread)

    @cute.jit
    def sum_over_cluster(
        self, rSums: Any, memory: Int32, sums_in: Int32, split: Int32, warp: Int32, lane: Int32
    ) -> None:
        """Split i finishes the rows of warps i, i + splits and so on."""
        owner, pieces = warp % self.splits, self.features // 8
        first = self.landing(memory, warp) + 16 * lane
        if owner == split:
            inbox.wait(sums_in)
            for other in cutlass.range_constexpr(1, self.splits):
                for piece in cutlass.range_constexpr(pieces):
                    part = ptx.load_shared(first + other * self.sums_bytes + 512 * piece, Float32)
                    for i in cutlass.range_constexpr(4):
                        rSums[4 * piece + i] += part[i]
        else:
            place = first + (split + self.splits - owner) % self.splits * self.sums_bytes
            for piece in cutlass.range_constexpr(pieces):
                values = [rSums[4 * piece + i] for i in range(4)]
                inbox.send(sums_in, owner, place + 512 * piece, values)

    def landing(self, memory: Int32, warp: Int32) -> Int32:
        """In the finishing block: room for the warp's output, then the other splits' sums."""
        size = self.sums_bytes if self.splits > 1 else self.sums_bytes // 2
        return memory + size * (warp - warp % self.splits)

    def finish(self, rSums: Any, rScales: Any, addends: Any) -> list[Uint32]:
        halves = [[sums[i] for i in range(self.features // 2)] for sums in rSums]
        if self.normed:
            halves = [[x * rScales[i // 2 % 2] for i, x in enumerate(half)] for half in halves]
        values = list(map(ptx.swiglu, *halves)) if self.gated else halves[0]
        for words in addends:
            values = list(map(add, values, ptx.unpack(words)))
        return ptx.pack(values)

    def write_out(self, words: Any, staging: Int32, gOut: Any, corner: Any, lane: Int32) -> None:
        """A warp's 16 rows pass through shared memory, to leave in 16-byte pieces."""
        pieces = self.features // 8  # per row
        for i in range(pieces):
            ptx.store_matrices(staging + 16 * (lane % 16 * pieces + i), words[2 * i :][:2])
        cute.arch.sync_warp()
        for begin in range(0, 16 * pieces, 32):
            piece = cutlass.min(begin + lane, 16 * pieces - 1)
            row, column = corner[0] + piece // pieces, corner[1] + 8 * (piece % pieces)
            inside = (piece == begin + lane) & (row < gOut.shape[0]) & (column < self.outputs)
            ptx.store(ptx.address(gOut, row, column), ptx.load_shared(staging + 16 * piece), inside)


def _load_step(
    ring: Ring, sNorm: Int32, step: Int32, rX: Any, rNorm: Any, warp: Int32, lane: Int32
) -> None:
    """This lane's part of x for one step, and the norm's weights of the same columns."""
    stage = ring.wait(step)
    for k in range(4):
        source = ring.x_address(stage, 16 * warp + lane % 16, 2 * k + lane // 16)
        for i, word in enumerate(ptx.load_matrices(source)):
            rX[4 * k + i] = word
    for k in range(2):
        for i, word in enumerate(ptx.load_matrices(sNorm + 128 * step + 64 * k + lane // 8 * 16)):
            rNorm[4 * k + i] = word


def _weigh(rX: cute.Tensor, rNorm: cute.Tensor, rA: cute.Tensor) -> None:
    for i in range(16):
        rA[i] = ptx.multiply_pairs(rX[i], rNorm[i // 2])


def _add_squares(rX: cute.Tensor, rSquares: cute.Tensor) -> None:
    for i, value in enumerate(ptx.unpack([rX[i] for i in range(16)])):
        rSquares[i % 4] += value * value
