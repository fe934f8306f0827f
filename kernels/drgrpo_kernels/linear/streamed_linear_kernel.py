"""A weight-streaming product for at most 16 rows, on Hopper. __init__.py has the contract.

Work: a block owns `tiles` runs of 8 output features, and its warps split the input width. For long
inputs, a cluster of `splits` blocks shares its tiles and splits the width further. A block first
asks for all its weights, and only then waits for the launch that makes x, so the weights arrive
while earlier kernels compute.

Bytes: each weight once from DRAM, and x once per cluster from L2.

RMSNorm's per-row scale commutes with the product, so it is applied to the result.
Below, g = lane / 4 and t = lane % 4.
"""

from functools import reduce
from operator import add
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from drgrpo_kernels.device import inbox, ptx
from drgrpo_kernels.linear.base import LinearKernel
from drgrpo_kernels.linear.tiling import CHUNK, STREAMED_ROWS, TILE_FEATURES

CHUNKS_IN_FLIGHT = 8
TILE_SUMS_BYTES = 4 * STREAMED_ROWS * TILE_FEATURES


class Kernel(LinearKernel):
    def __init__(self, hopper: bool, tiles: int, warps: int, splits: int, **product: int) -> None:
        super().__init__(**product)
        self.hopper, self.tiles, self.warps, self.splits = hopper, tiles, warps, splits
        self.weight_tiles = tiles * self.halves
        self.span = self.inputs // splits  # the columns of one block
        self.chunks = -(-self.span // CHUNK // warps)  # per warp
        self.pitch = 2 * self.span | 64  # bytes; an odd multiple of 64 keeps the banks apart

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
        self.streamed_linear(gX, gW, gNorm, gBias, gResidual, gOut, eps).launch(
            grid=[self.splits, -(-self.outputs // TILE_FEATURES // self.tiles), 1],
            block=[32 * self.warps, 1, 1],
            cluster=[self.splits, 1, 1] if self.splits > 1 else None,
            min_blocks_per_mp=2,  # leaves registers for the launches that overlap with this one
            use_pdl=overlap,
            preferred_smem_carveout=ptx.CARVEOUT,
            stream=stream,
        )

    @cute.kernel
    def streamed_linear(
        self,
        gX: cute.Tensor,
        gW: cute.Tensor,
        gNorm: Any,
        gBias: Any,
        gResidual: Any,
        gOut: cute.Tensor,
        eps: Float32,
    ) -> None:
        ptx.release_next_launch(self.hopper)
        thread, (rank, block, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
        warp, g, t = thread // 32, thread % 32 // 4, thread % 4
        weight_rows = self.weight_tiles * TILE_FEATURES
        smem = SmemAllocator()
        sW = Int32(smem.allocate(weight_rows * self.pitch, 128).toint())
        sSums, sSquares = self.allocate_sums(smem)
        weights_in, sums_in = inbox.create(smem, thread), inbox.create(smem, thread)
        self.synchronise()
        inbox.expect(weights_in, weight_rows * 2 * self.span, thread)
        inbox.expect(sums_in, TILE_SUMS_BYTES * self.splits, thread)

        first_feature = block * self.tiles * TILE_FEATURES
        for row in cutlass.range(cute.arch.make_warp_uniform(warp), weight_rows, self.warps):
            source = ptx.address(gW, self.weight_row(first_feature, row), rank * self.span)
            with cute.arch.elect_one():
                inbox.fetch(weights_in, sW + row * self.pitch, source, 2 * self.span)

        # Warp i finishes tile i: features `feature` and the next, of rows g and g + 8.
        feature = first_feature + warp * TILE_FEATURES + 2 * t
        finishes = (warp < self.tiles) & (warp % self.splits == rank) & (feature < self.outputs)
        rows = [(g + 8 * i, finishes & (g + 8 * i < gX.shape[0])) for i in range(2)]
        columns = self.columns(warp, t)
        norm, bias = self.load_vectors(gNorm, gBias, columns, feature, finishes)

        ptx.await_previous_launch(self.hopper)
        addends = self.load_addends(gResidual, bias, rows, feature)
        totals, squares = self.multiply(gX, rank * self.span, norm, sW, weights_in, columns, g)
        self.share_partials(sW, sSquares, totals, squares, thread)
        rSums = cute.make_rmem_tensor(4 * self.halves, Float32)
        if warp < self.tiles:
            self.sum_over_warps(sW, thread, rSums)
        if cutlass.const_expr(self.splits > 1):
            self.sum_over_cluster(sSums, sums_in, rank, thread, rSums)
        if finishes:
            self.finish(rSums, sSquares, rows, addends, eps, gOut, feature)

    def allocate_sums(self, smem: SmemAllocator) -> tuple[Any, Any]:
        """Only what is used: Qwen's gate_up and down just fit one multiprocessor together."""
        sSums = sSquares = None
        if self.splits > 1:
            sSums = Int32(smem.allocate(TILE_SUMS_BYTES * self.splits, 16).toint())
        if self.normed:
            sSquares = smem.allocate_tensor(Float32, cute.make_layout((STREAMED_ROWS, self.warps)))
        return sSums, sSquares

    def synchronise(self) -> None:
        cute.arch.sync_threads()
        if self.splits > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    def weight_row(self, first_feature: Int32, row: Int32) -> Int32:
        """Which row of the weights a row of shared memory holds."""
        tile = row // TILE_FEATURES
        feature = first_feature + tile // self.halves * TILE_FEATURES + row % TILE_FEATURES
        return cutlass.min(feature, self.outputs - 1) + tile % self.halves * self.outputs

    def columns(self, warp: Int32, t: Int32) -> list[tuple[Int32, Any]]:
        """Where in the span each of this lane's pieces starts, and whether it counts."""
        starts = [(warp * self.chunks + i) * CHUNK + 8 * t for i in range(self.chunks)]
        if self.warps * self.chunks * CHUNK == self.span:
            return [(start, True) for start in starts]
        return [(cutlass.min(start, self.span - 8), start < self.span) for start in starts]

    def load_vectors(self, gNorm: Any, gBias: Any, columns: Any, feature: Int32, when: Any) -> Any:
        norm, bias = [], [Float32(0)] * 2
        if self.normed:
            norm = [ptx.load(ptx.address(gNorm, column)) for column, _ in columns]
        if self.biased:
            bias = ptx.unpack(ptx.load(ptx.address(gBias, feature), 1, when))
        return norm, bias

    def load_addends(self, gResidual: Any, bias: Any, rows: Any, feature: Int32) -> list[Float32]:
        if not self.residual:
            return bias * 2
        words = [ptx.load(ptx.address(gResidual, row, feature), 1, when)[0] for row, when in rows]
        return list(map(add, ptx.unpack(words), bias * 2))

    def multiply(
        self, gX: Any, offset: Int32, norm: Any, sW: Int32, weights_in: Any, columns: Any, g: Int32
    ) -> tuple[list[Any], list[Float32]]:
        """This warp's part of each tile, and this lane's of the squares of rows g and g + 8."""

        def load_x(column: Int32, counts: Any) -> list[Any]:
            return [
                ptx.load(ptx.address(gX, row, offset + column), when=(row < gX.shape[0]) & counts)
                for row in (g, g + 8)
            ]

        waiting = [load_x(*column) for column in columns[:CHUNKS_IN_FLIGHT]]
        inbox.wait(weights_in)
        totals = [[Float32(0)] * 4] * self.weight_tiles
        squares = [Float32(0)] * 2
        for chunk, (column, _) in enumerate(columns):
            x = waiting.pop(0)
            if self.normed:
                for i in range(2):
                    squares[i] += reduce(add, [value * value for value in ptx.unpack(x[i])])
                    x[i] = list(map(ptx.multiply_pairs, x[i], norm[chunk]))
            for tile in range(self.weight_tiles):
                w = ptx.load_shared(sW + (tile * TILE_FEATURES + g) * self.pitch + 2 * column)
                for i in (0, 2):
                    a = [x[0][i], x[1][i], x[0][i + 1], x[1][i + 1]]
                    totals[tile] = ptx.mma(a, w[i : i + 2], totals[tile])
            waiting += [load_x(*later) for later in columns[chunk + CHUNKS_IN_FLIGHT :][:1]]
        return totals, squares

    def partial(self, sW: Int32, tile: Any, thread: Int32) -> Int32:
        return sW + 16 * (tile * 32 * self.warps + thread)

    @cute.jit
    def share_partials(
        self, sW: Int32, sSquares: Any, totals: Any, squares: Any, thread: Int32
    ) -> None:
        """They take the place of the weights, once every warp is done with those."""
        if cutlass.const_expr(self.normed):
            for i in cutlass.range_constexpr(2):
                total = ptx.across_lanes(add, squares[i], 4)
                if thread % 4 == 0:
                    sSquares[thread % 32 // 4 + 8 * i, thread // 32] = total
        cute.arch.sync_threads()
        for tile in cutlass.range_constexpr(self.weight_tiles):
            ptx.store_shared(self.partial(sW, tile, thread), totals[tile])
        cute.arch.sync_threads()

    def sum_over_warps(self, sW: Int32, thread: Int32, rSums: cute.Tensor) -> None:
        for half in range(self.halves):
            tile = thread // 32 * self.halves + half
            places = [self.partial(sW, tile, 32 * i + thread % 32) for i in range(self.warps)]
            _sum_into(rSums, 4 * half, places)

    @cute.jit
    def sum_over_cluster(
        self, sSums: Int32, sums_in: Int32, rank: Int32, thread: Int32, rSums: cute.Tensor
    ) -> None:
        """There are as many tiles as blocks, and block i gets the sums of tile i."""
        warp, own = thread // 32, sSums + 16 * (thread % 32)
        if warp < self.tiles:
            inbox.send(sums_in, warp, own + TILE_SUMS_BYTES * rank, [rSums[i] for i in range(4)])
        if warp == rank:
            inbox.wait(sums_in)
            _sum_into(rSums, 0, [own + TILE_SUMS_BYTES * i for i in range(self.splits)])

    def finish(
        self, rSums: Any, sSquares: Any, rows: Any, addends: Any, eps: Any, gOut: Any, feature: Any
    ) -> None:
        scales = [Float32(1)] * 2
        if self.normed:
            sums = [reduce(add, [sSquares[row, i] for i in range(self.warps)]) for row, _ in rows]
            scales = [cute.math.rsqrt(x * (1 / self.inputs) + eps, fastmath=True) for x in sums]
        halves = [[rSums[4 * h + i] * scales[i // 2] for i in range(4)] for h in range(self.halves)]
        values = map(ptx.swiglu, *halves) if self.gated else halves[0]
        words = ptx.pack(list(map(add, values, addends)))
        for word, (row, when) in zip(words, rows, strict=True):
            ptx.store(ptx.address(gOut, row, feature), [word], when)


def _sum_into(registers: cute.Tensor, first: int, places: list[Int32]) -> None:
    parts = zip(*(ptx.load_shared(place, Float32) for place in places), strict=True)
    for i, part in enumerate(parts):
        registers[first + i] = reduce(add, part)
