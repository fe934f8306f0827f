"""A weight-streaming product for at most 16 rows. linear.py has the contract.

Work: a block owns `tiles` runs of 8 output features, and its warps split the input width. It first
asks for all its weights, and only then waits for the launch that makes x, so that on Hopper the
weights arrive while earlier kernels compute. Shared memory is just their landing place: a thread
reads back exactly the 16-byte pieces that it fetched, already laid out for the tensor cores.

Bytes: each weight once from DRAM, and x once per block from L2.

RMSNorm's per-row scale commutes with the product, so it is applied to the result.
Below, g = lane / 4 and t = lane % 4.
"""

from functools import reduce
from operator import add
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32
from cutlass.memory import SmemAllocator

from drgrpo_kernels import ptx
from drgrpo_kernels.linear import CHUNK, MAX_ROWS, TILE_FEATURES

CHUNKS_IN_FLIGHT = 8


class Kernel:
    def __init__(
        self,
        hopper: bool,
        inputs: int,
        outputs: int,
        tiles: int,
        warps: int,
        normed: bool,
        biased: bool,
        gated: bool,
        residual: bool,
    ) -> None:
        self.hopper, self.inputs, self.outputs = hopper, inputs, outputs
        self.tiles, self.warps = tiles, warps
        self.normed, self.biased, self.gated, self.residual = normed, biased, gated, residual
        self.halves = 1 + gated
        self.weight_tiles = tiles * self.halves  # a gate's tile, then its up's
        self.chunks = -(-inputs // CHUNK // warps)  # per warp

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
        self.fused_linear(gX, gW, gNorm, gBias, gResidual, gOut, eps).launch(
            grid=[-(-self.outputs // TILE_FEATURES // self.tiles), 1, 1],
            block=[32 * self.warps, 1, 1],
            min_blocks_per_mp=2,  # leaves registers for the launches that overlap with this one
            use_pdl=overlap * self.hopper,
            preferred_smem_carveout=ptx.CARVEOUT,
            stream=stream,
        )

    @cute.kernel
    def fused_linear(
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
        thread = cute.arch.thread_idx()[0]
        warp, g, t = thread // 32, thread % 32 // 4, thread % 4
        first_feature = cute.arch.block_idx()[0] * self.tiles * TILE_FEATURES
        columns = [(warp * self.chunks + i) * CHUNK + 8 * t for i in range(self.chunks)]
        smem = SmemAllocator()
        pieces = self.weight_tiles * self.chunks * 32 * self.warps
        sW = Int32(smem.allocate(16 * pieces, 16).toint())
        sSquares = smem.allocate_tensor(Float32, cute.make_layout((MAX_ROWS, self.warps)))

        # Warp i finishes tile i: features `feature` and the next, of rows g and g + 8.
        feature = first_feature + warp * TILE_FEATURES + 2 * t
        finishes = (warp < self.tiles) & (feature < self.outputs)
        rows = [(g + 8 * i, finishes & (g + 8 * i < gX.shape[0])) for i in range(2)]

        self.fetch_weights(gW, sW, thread, first_feature + g, columns)
        norm, bias = self.load_vectors(gNorm, gBias, columns, feature, finishes)
        ptx.await_previous_launch(self.hopper)
        addends = self.load_addends(gResidual, bias, rows, feature)
        squares = self.multiply(gX, norm, sW, thread, columns, g)
        if cutlass.const_expr(self.normed):  # noqa: SIM102 (the first test is at compile time)
            if t == 0:
                sSquares[g, warp] = squares[0]
                sSquares[g + 8, warp] = squares[1]
        cute.arch.sync_threads()
        if finishes:
            self.finish(sW, sSquares, thread, rows, addends, eps, gOut, feature)

    def piece(self, sW: Int32, tile: Any, chunk: int, thread: Int32) -> Int32:
        return sW + 16 * ((tile * self.chunks + chunk) * 32 * self.warps + thread)

    def inside(self, column: Int32) -> Any:
        return self.warps * self.chunks * CHUNK == self.inputs or column < self.inputs

    def fetch_weights(
        self, gW: Any, sW: Int32, thread: Int32, feature: Int32, columns: Any
    ) -> None:
        for tile in range(self.weight_tiles):
            own = cutlass.min(feature + tile // self.halves * TILE_FEATURES, self.outputs - 1)
            for chunk, column in enumerate(columns):
                row = own + tile % self.halves * self.outputs
                source = ptx.address(gW, row, cutlass.min(column, self.inputs - 8))
                ptx.copy_async(self.piece(sW, tile, chunk, thread), source, self.inside(column))
        cute.arch.cp_async_commit_group()

    def load_vectors(self, gNorm: Any, gBias: Any, columns: Any, feature: Int32, when: Any) -> Any:
        norm, bias = [], [Float32(0)] * 2
        if self.normed:
            norm = [ptx.load(ptx.address(gNorm, c), when=self.inside(c)) for c in columns]
        if self.biased:
            bias = ptx.unpack(ptx.load(ptx.address(gBias, feature), 1, when))
        return norm, bias

    def load_addends(self, gResidual: Any, bias: Any, rows: Any, feature: Int32) -> list[Float32]:
        if not self.residual:
            return bias * 2
        words = [ptx.load(ptx.address(gResidual, row, feature), 1, when)[0] for row, when in rows]
        return list(map(add, ptx.unpack(words), bias * 2))

    def multiply(
        self, gX: Any, norm: Any, sW: Int32, thread: Int32, columns: Any, g: Int32
    ) -> list[Float32]:
        """Leaves this warp's partial results where each tile's first weights were.

        Returns its share of the sums of squares of rows g and g + 8.
        """

        def load_x(column: Int32) -> list[Any]:
            return [
                ptx.load(
                    ptx.address(gX, row, column), when=(row < gX.shape[0]) & self.inside(column)
                )
                for row in (g, g + 8)
            ]

        waiting = [load_x(column) for column in columns[:CHUNKS_IN_FLIGHT]]
        cute.arch.cp_async_wait_group(0)
        totals = [[Float32(0)] * 4] * self.weight_tiles
        squares = [Float32(0)] * 2
        for chunk in range(self.chunks):
            x = waiting.pop(0)
            if self.normed:
                for i in range(2):
                    squares[i] += reduce(add, [value * value for value in ptx.unpack(x[i])])
                    x[i] = list(map(ptx.multiply_pairs, x[i], norm[chunk]))
            for tile in range(self.weight_tiles):
                w = ptx.load_shared(self.piece(sW, tile, chunk, thread))
                for i in (0, 2):
                    a = [x[0][i], x[1][i], x[0][i + 1], x[1][i + 1]]
                    totals[tile] = ptx.mma(a, w[i : i + 2], totals[tile])
            waiting += [load_x(column) for column in columns[chunk + CHUNKS_IN_FLIGHT :][:1]]
        for tile, total in enumerate(totals):
            ptx.store_shared(self.piece(sW, tile, 0, thread), total)
        return [ptx.across_lanes(add, square, 4) for square in squares] if self.normed else []

    def finish(
        self,
        sW: Int32,
        sSquares: Any,
        thread: Int32,
        rows: Any,
        addends: Any,
        eps: Float32,
        gOut: Any,
        feature: Int32,
    ) -> None:
        scales = [Float32(1)] * 2
        if self.normed:
            sums = [reduce(add, [sSquares[row, i] for i in range(self.warps)]) for row, _ in rows]
            scales = [cute.math.rsqrt(x * (1 / self.inputs) + eps, fastmath=True) for x in sums]
        halves = []
        for half in range(self.halves):
            tile = thread // 32 * self.halves + half
            places = [self.piece(sW, tile, 0, 32 * i + thread % 32) for i in range(self.warps)]
            parts = zip(*(ptx.load_shared(place, Float32) for place in places), strict=True)
            halves.append([reduce(add, part) * scales[i // 2] for i, part in enumerate(parts)])
        values = map(ptx.swiglu, *halves) if self.gated else halves[0]
        words = ptx.pack(list(map(add, values, addends)))
        for word, (row, when) in zip(words, rows, strict=True):
            ptx.store(ptx.address(gOut, row, feature), [word], when)
