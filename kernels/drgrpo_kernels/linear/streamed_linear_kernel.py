"""A weight-streaming product for few rows, on any card. __init__.py has the contract.

Work: a block owns 16 rows by `tiles` runs of 8 output features, and its warps split the input width
into chunks. A warp keeps the loads of `depth` chunks in flight, straight into the registers of the
product. `resident` blocks must fit a multiprocessor together, which caps their registers.

Hopper adds two things. If `staged`, a block first has all its weights copied to shared memory, and
only then waits for the launch that makes x, so they arrive while earlier kernels compute. For long
inputs, a cluster of `splits` blocks shares its tiles and splits the width further.

Bytes: each weight once from DRAM, and its rows of x once per cluster from L2.

RMSNorm's per-row scale commutes with the product, so it is applied to the result.
Below, g = lane / 4 and t = lane % 4.
"""

from collections.abc import Callable
from functools import cache, reduce
from operator import add
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from drgrpo_kernels.device import inbox, ptx
from drgrpo_kernels.linear.base import LinearKernel
from drgrpo_kernels.linear.tiling import CHUNK, TILE_FEATURES, TILE_ROWS

TILE_SUMS_BYTES = 4 * TILE_ROWS * TILE_FEATURES
DRIVERS_CARVEOUT = -1  # the lean one would not hold two blocks on sm_86
WEIGHT_HINTS = ".L1::no_allocate.L2::128B"  # read once, and the next chunk has the line's rest


class Kernel(LinearKernel):
    def __init__(
        self,
        hopper: bool,
        tiles: int,
        warps: int,
        splits: int,
        staged: int,
        depth: int,
        resident: int,
        **product: int,
    ) -> None:
        super().__init__(**product)
        self.hopper, self.tiles, self.warps, self.resident = hopper, tiles, warps, resident
        self.splits, self.staged, self.depth = splits, staged, depth
        self.features, self.weight_tiles = tiles * TILE_FEATURES, tiles * self.halves
        self.span = self.inputs // splits  # the columns of one block
        self.chunks = -(-self.span // CHUNK // warps)  # per warp
        self.pitch = 2 * self.span | 64  # bytes; an odd multiple of 64 keeps the banks apart
        self.staged_bytes = staged * self.weight_tiles * TILE_FEATURES * self.pitch
        lean = ptx.LEAN_CARVEOUT if resident == 1 else DRIVERS_CARVEOUT
        self.carveout = ptx.CARVEOUT if hopper else lean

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
        blocks = cute.ceil_div(gX.shape[0], TILE_ROWS), -(-self.outputs // self.features)
        self.streamed_linear(gX, gW, gNorm, gBias, gResidual, gOut, eps).launch(
            grid=[self.splits, *blocks],
            block=[32 * self.warps, 1, 1],
            cluster=[self.splits, 1, 1] if self.splits > 1 else None,
            min_blocks_per_mp=self.resident,
            use_pdl=overlap if cutlass.const_expr(self.hopper) else False,
            preferred_smem_carveout=self.carveout,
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
        thread, (rank, row_block, block) = cute.arch.thread_idx()[0], cute.arch.block_idx()
        warp, g, t = thread // 32, thread % 32 // 4, thread % 4
        # The last block may repeat some of its neighbour's features, with the same results.
        first_feature = cutlass.min(block * self.features, self.outputs - self.features)
        first_row, offset = row_block * TILE_ROWS + g, rank * self.span
        smem = SmemAllocator()
        sW, sSums, sSquares = self.allocate(smem)
        weights_in, sums_in = self.open_inboxes(smem, thread)
        if cutlass.const_expr(self.staged):
            self.stage_weights(gW, first_feature, offset, sW, weights_in, warp)

        # Warp i finishes tile i: features `feature` and the next, of rows g and g + 8.
        feature = first_feature + warp % self.tiles * TILE_FEATURES + 2 * t
        finishes = (warp < self.tiles) & (warp % self.splits == rank)
        rows = [(row, finishes & (row < gX.shape[0])) for row in (first_row, first_row + 8)]
        columns = self.columns(warp, t)
        load_weights = self.weight_loader(gW, gNorm, first_feature + g, offset, columns)
        bias = self.load_bias(gBias, feature, finishes)

        ptx.await_previous_launch(self.hopper)
        addends = self.load_addends(gResidual, bias, rows, feature)
        load_x = self.x_loader(gX, first_row, offset, columns)
        totals, squares = self.multiply(
            load_weights, load_x, sW + g * self.pitch, weights_in, columns
        )
        self.share_partials(sW, sSquares, totals, squares, thread)
        rSums = cute.make_rmem_tensor(4 * self.halves, Float32)
        if warp < self.tiles:
            self.sum_over_warps(sW, thread, rSums)
        if cutlass.const_expr(self.splits > 1):
            self.sum_over_cluster(sSums, sums_in, rank, thread, finishes, rSums)
        if finishes:
            self.finish(rSums, self.scales(sSquares, g, eps), rows, addends, gOut, feature)

    def allocate(self, smem: SmemAllocator) -> tuple[Int32, Any, Any]:
        """Only what is used: Qwen's gate_up and down just fit one multiprocessor together."""
        partials = TILE_SUMS_BYTES * self.tiles * self.halves * self.warps
        sW = Int32(smem.allocate(max(self.staged_bytes, partials), 128).toint())
        sSums = sSquares = None
        if self.splits > 1:
            sSums = Int32(smem.allocate(TILE_SUMS_BYTES * self.tiles, 16).toint())
        if self.normed:
            sSquares = smem.allocate_tensor(Float32, cute.make_layout((TILE_ROWS, self.warps)))
        return sW, sSums, sSquares

    def open_inboxes(self, smem: SmemAllocator, thread: Int32) -> tuple[Any, Any]:
        if not (self.staged or self.splits > 1):
            return None, None
        weights_in, sums_in = inbox.create(smem, thread), inbox.create(smem, thread)
        cute.arch.sync_threads()
        if self.splits > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        inbox.expect(weights_in, self.weight_tiles * TILE_FEATURES * 2 * self.span, thread)
        inbox.expect(sums_in, TILE_SUMS_BYTES * self.tiles, thread)
        return weights_in, sums_in

    def weight_row(self, feature: Int32, tile: Any) -> Int32:
        """A tile's counterpart of a feature of the first. Gates' and ups' tiles alternate."""
        return feature + (tile // self.halves * TILE_FEATURES + tile % self.halves * self.outputs)

    @cute.jit
    def stage_weights(
        self, gW: Any, first_feature: Int32, offset: Int32, sW: Int32, weights_in: Any, warp: Int32
    ) -> None:
        count = self.weight_tiles * TILE_FEATURES
        for row in cutlass.range(cute.arch.make_warp_uniform(warp), count, self.warps):
            feature = self.weight_row(first_feature + row % TILE_FEATURES, row // TILE_FEATURES)
            source = ptx.address(gW, feature, offset)
            with cute.arch.elect_one():
                inbox.fetch(weights_in, sW + row * self.pitch, source, 2 * self.span)

    def columns(self, warp: Int32, t: Int32) -> list[tuple[Int32, Any]]:
        """Where in the span each of this lane's pieces starts, and whether it counts."""
        starts = [(warp * self.chunks + i) * CHUNK + 8 * t for i in range(self.chunks)]
        last_warps = self.span // CHUNK - (self.warps - 1) * self.chunks
        return [
            (start, True)
            if i < last_warps
            else (cutlass.min(start, self.span - 8), start < self.span)
            for i, start in enumerate(starts)
        ]

    def weight_loader(
        self, gW: Any, gNorm: Any, feature: Int32, offset: Int32, columns: Any
    ) -> Callable[[int], Any]:
        """Of a chunk, the norm's weights and any that are not staged. Hopper starts at once."""

        @cache
        def load(chunk: int) -> tuple[Any, list[Any]]:
            column = offset + columns[chunk][0]
            tiles = () if self.staged else range(self.weight_tiles)
            sources = [ptx.address(gW, self.weight_row(feature, tile), column) for tile in tiles]
            weights = [ptx.load(source, hints=WEIGHT_HINTS) for source in sources]
            return ptx.load(ptx.address(gNorm, column)) if self.normed else None, weights

        for chunk in range(min(self.depth, self.chunks) if self.hopper else 0):
            load(chunk)
        return load

    def x_loader(
        self, gX: Any, first_row: Int32, offset: Int32, columns: Any
    ) -> Callable[[int], Any]:
        """Of a chunk, rows g and g + 8. Past the last row, that is read again."""
        rows = [cutlass.min(first_row + i, gX.shape[0] - 1) for i in (0, 8)]

        def load(chunk: int) -> list[Any]:
            column, counts = columns[chunk]
            return [ptx.load(ptx.address(gX, row, offset + column), when=counts) for row in rows]

        return load

    def load_bias(self, gBias: Any, feature: Int32, when: Any) -> list[Float32]:
        if not self.biased:
            return [Float32(0)] * 2
        return ptx.unpack(ptx.load(ptx.address(gBias, feature), 1, when))

    def load_addends(self, gResidual: Any, bias: Any, rows: Any, feature: Int32) -> list[Float32]:
        if not self.residual:
            return bias * 2
        words = [ptx.load(ptx.address(gResidual, row, feature), 1, when)[0] for row, when in rows]
        return list(map(add, ptx.unpack(words), bias * 2))

    def multiply(
        self, load_weights: Any, load_x: Any, sW: Int32, weights_in: Any, columns: Any
    ) -> tuple[list[Any], list[Float32]]:
        """This warp's part of each tile, and this lane's of the squares of its two rows."""

        def load(chunk: int) -> tuple[Any, ...]:
            return *load_weights(chunk), load_x(chunk)

        waiting = [load(chunk) for chunk in range(min(self.depth, self.chunks))]
        if self.staged:
            inbox.wait(weights_in)
        totals = [[Float32(0)] * 4] * self.weight_tiles
        squares = [Float32(0)] * 2
        for chunk, (column, _) in enumerate(columns):
            norm, weights, x = waiting.pop(0)
            for i in range(len(x) if self.normed else 0):
                squares[i] += reduce(add, [value * value for value in ptx.unpack(x[i])])
                x[i] = list(map(ptx.multiply_pairs, x[i], norm))
            for tile in range(self.weight_tiles):
                place = sW + tile * TILE_FEATURES * self.pitch + 2 * column
                w = ptx.load_shared(place) if self.staged else weights[tile]
                for i in (0, 2):
                    a = [x[0][i], x[1][i], x[0][i + 1], x[1][i + 1]]
                    totals[tile] = ptx.mma(a, w[i : i + 2], totals[tile])
            if chunk + self.depth < self.chunks:
                waiting.append(load(chunk + self.depth))
        return totals, squares

    def partial(self, sW: Int32, tile: Any, thread: Int32) -> Int32:
        return sW + 16 * (tile * 32 * self.warps + thread)

    @cute.jit
    def share_partials(
        self, sW: Int32, sSquares: Any, totals: Any, squares: Any, thread: Int32
    ) -> None:
        """They take the place of staged weights, once every warp is done with those."""
        if cutlass.const_expr(self.normed):
            for i in cutlass.range_constexpr(len(squares)):
                total = ptx.across_lanes(add, squares[i], 4)
                if thread % 4 == 0:
                    sSquares[thread % 32 // 4 + 8 * i, thread // 32] = total
        if cutlass.const_expr(self.staged):
            cute.arch.sync_threads()
        for tile in cutlass.range_constexpr(len(totals)):
            ptx.store_shared(self.partial(sW, tile, thread), totals[tile])
        cute.arch.sync_threads()

    def sum_over_warps(self, sW: Int32, thread: Int32, rSums: cute.Tensor) -> None:
        for half in range(self.halves):
            tile = thread // 32 * self.halves + half
            places = [self.partial(sW, tile, 32 * i + thread % 32) for i in range(self.warps)]
            _sum_into(rSums, 4 * half, places)

    @cute.jit
    def sum_over_cluster(
        self, sSums: Int32, sums_in: Int32, rank: Int32, thread: Int32, finishes: Any, rSums: Any
    ) -> None:
        """The tiles are a multiple of the blocks, which get their sums in turn."""
        warp = thread // 32
        own = sSums + TILE_SUMS_BYTES * (warp - warp % self.splits) + 16 * (thread % 32)
        if warp < self.tiles:
            values = [rSums[i] for i in range(4)]
            inbox.send(sums_in, warp % self.splits, own + TILE_SUMS_BYTES * rank, values)
        if finishes:
            inbox.wait(sums_in)
            _sum_into(rSums, 0, [own + TILE_SUMS_BYTES * i for i in range(self.splits)])

    def scales(self, sSquares: Any, row: Int32, eps: Float32) -> list[Float32]:
        """RMSNorm's, for a row of the block and the eighth below it."""
        if not self.normed:
            return [Float32(1)] * 2
        sums = [reduce(add, [sSquares[row + i, w] for w in range(self.warps)]) for i in (0, 8)]
        return [cute.math.rsqrt(x * (1 / self.inputs) + eps, fastmath=True) for x in sums]

    def finish(
        self, rSums: Any, scales: Any, rows: Any, addends: Any, gOut: Any, feature: Int32
    ) -> None:
        halves = [[rSums[4 * h + i] * scales[i // 2] for i in range(4)] for h in range(self.halves)]
        values = map(ptx.swiglu, *halves) if self.gated else halves[0]
        words = ptx.pack(list(map(add, values, addends)))
        for word, (row, when) in zip(words, rows, strict=True):
            ptx.store(ptx.address(gOut, row, feature), [word], when)


def _sum_into(registers: cute.Tensor, first: int, places: list[Int32]) -> None:
    parts = zip(*(ptx.load_shared(place, Float32) for place in places), strict=True)
    for i, part in enumerate(parts):
        registers[first + i] = reduce(add, part)
