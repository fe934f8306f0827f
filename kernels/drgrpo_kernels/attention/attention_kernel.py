"""Head norms, RoPE, cache write and attention in one launch. __init__.py has the contract.

Work: `warps` warps share one (row, KV head). They take its keys tile by tile in turn, each with
its own online softmax, and merge through shared memory. A KV head's queries are the rows of one
tensor-core product. With many rows, a block holds neighbouring ones, and a prompt that they share
comes from L1 or L2 after its first use. With few rows on Hopper, a row is split over a cluster.
With `split`, a block has one piece of a row instead, and a second launch merges the pieces.

Bytes: each key and value once, 4 D bytes a token, in 16-byte loads straight into the registers of
the product. That works because a dot product does not care in which order the dimensions come, so
a lane may hold any of them as long as queries and keys agree. Values are loaded like keys and then
transposed, because loading them as the product wants them takes twice the requests to L2.

Below, g = lane / 4 and t = lane % 4.
"""

from functools import reduce
from operator import add, mul
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint32
from cutlass.memory import SmemAllocator

from drgrpo_kernels.attention import FEW_ROWS_WARPS, MAX_QUERIES_PER_KV_HEAD, resident_warps
from drgrpo_kernels.attention.merging import MERGE_THREADS, merge, merge_pieces, store_output
from drgrpo_kernels.device import inbox, ptx

BLOCK_WARPS = 4
NEG_INF = float("-inf")


class Kernel:
    def __init__(
        self,
        hopper: bool,
        query_heads: int,
        kv_heads: int,
        head_size: int,
        normed: int,
        warps: int,
        split: int,
    ) -> None:
        if not hopper:  # one block has all of a row's warps
            warps = min(warps, FEW_ROWS_WARPS)
        resident = resident_warps(warps, head_size)
        self.hopper, self.normed, self.warps, self.split = hopper, normed, warps, split
        self.query_heads, self.kv_heads, self.size = query_heads, kv_heads, head_size
        self.queries = query_heads // kv_heads
        self.blocks = warps // BLOCK_WARPS if hopper and warps >= FEW_ROWS_WARPS else 1  # per row
        self.block_warps = max(warps // self.blocks, BLOCK_WARPS)
        self.cluster_warps = self.blocks * self.block_warps
        self.block_queries = MAX_QUERIES_PER_KV_HEAD // self.blocks  # that a block merges
        self.quads = -(-self.queries // self.blocks) * head_size // 4  # outputs to merge, in fours
        self.resident_blocks = max(1, resident // self.block_warps)  # caps the registers
        self.carveout = ptx.CARVEOUT if self.blocks > 1 else ptx.LEAN_CARVEOUT
        self.tile = 2048 // head_size  # keys; with their values, 64 registers a lane

    def arguments(self) -> tuple[Any, ...]:
        count, pieces = cute.sym_int(), cute.sym_int()
        split = (
            ptx.argument(Int32, pieces, align=4),
            ptx.argument(Int32, cute.sym_int(), align=4),
            ptx.argument(Float32, pieces, self.query_heads, self.size + 4),
        )
        cache = (cute.sym_int(), self.kv_heads, cute.sym_int(), self.size)
        return (
            ptx.argument(BFloat16, count, (self.query_heads + 2 * self.kv_heads) * self.size),
            ptx.argument(Float32, count, self.size),
            ptx.argument(Int32, count, 5, align=4),
            ptx.argument(Int32, cute.sym_int(), cute.sym_int(), align=4),
            *(ptx.argument(BFloat16, *cache) for _ in range(2)),
            *(ptx.argument(BFloat16, self.size) if self.normed else None for _ in range(2)),
            *(each if self.split else None for each in split),
            ptx.argument(BFloat16, count, self.query_heads * self.size),
            Float32(0),
            Int32(0),
            Int32(0),
        )

    @cute.jit
    def __call__(
        self,
        gQkv: cute.Tensor,
        gRope: cute.Tensor,
        gRows: cute.Tensor,
        gTable: cute.Tensor,
        gK: cute.Tensor,
        gV: cute.Tensor,
        gQueryNorm: Any,
        gKeyNorm: Any,
        gOwners: Any,
        gBounds: Any,
        gPartials: Any,
        gOut: cute.Tensor,
        eps: Float32,
        page_bits: Int32,
        overlap: Int32,
        stream: Any,
    ) -> None:
        clusters = cute.ceil_div(gQkv.shape[0], self.cluster_warps // self.warps)
        grid = [clusters * self.blocks, self.kv_heads, 1]
        if cutlass.const_expr(
            self.split
        ):  # a piece's heads read the same pages, so they are neighbours
            grid = [self.kv_heads, gOwners.shape[0], 1]
        early = overlap if cutlass.const_expr(self.hopper) else False
        tensors = gQkv, gRope, gRows, gTable, gK, gV, gQueryNorm, gKeyNorm
        self.decode_attention(*tensors, gOwners, gBounds, gPartials, gOut, eps, page_bits).launch(
            grid=grid,
            cluster=[self.blocks, 1, 1] if self.blocks > 1 else None,
            block=[32 * self.block_warps, 1, 1],
            min_blocks_per_mp=self.resident_blocks,
            use_pdl=early,
            preferred_smem_carveout=self.carveout,
            stream=stream,
        )
        if cutlass.const_expr(self.split):
            merge_pieces(gPartials, gBounds, gOut, self.hopper).launch(
                grid=[self.query_heads, gQkv.shape[0], 1],
                block=[MERGE_THREADS, 1, 1],
                use_pdl=early,
                preferred_smem_carveout=self.carveout,
                stream=stream,
            )

    @cute.kernel
    def decode_attention(
        self,
        gQkv: cute.Tensor,
        gRope: cute.Tensor,
        gRows: cute.Tensor,
        gTable: cute.Tensor,
        gK: cute.Tensor,
        gV: cute.Tensor,
        gQueryNorm: Any,
        gKeyNorm: Any,
        gOwners: Any,
        gBounds: Any,
        gPartials: Any,
        gOut: cute.Tensor,
        eps: Float32,
        page_bits: Int32,
    ) -> None:
        ptx.release_next_launch(self.hopper)
        thread, (block, head, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
        if cutlass.const_expr(self.split):
            block, head = head, block
        rank, g, t = block % self.blocks, thread % 32 // 4, thread % 4
        warp = rank * self.block_warps + cute.arch.make_warp_uniform(thread // 32)
        row, real, turn, turns = self.find_work(gOwners, gBounds, gQkv.shape[0], block, warp)

        prompt_slot, length, slot, first, last = [gRows[row, i] for i in range(5)]
        ptx.trap((last >= gTable.shape[1] * gK.shape[2]) | (slot >= gTable.shape[0]))
        runs = (prompt_slot, Int32(0), length), (slot, first, last)
        tiles = cute.ceil_div(length, self.tile) + cute.ceil_div(last - first, self.tile)
        opening = self.find_tile(gTable, page_bits, runs, turn, tiles)
        new_page, new_place = _look_up(gTable, page_bits, slot, last, True)

        rK = cute.make_rmem_tensor((self.tile // 8, self.size // 8), Uint32)
        rV = cute.make_rmem_tensor((self.tile // 8, self.size // 8), Uint32)
        rO = cute.make_rmem_tensor((self.size // 16, 4), Float32)
        rSoftmax = cute.make_rmem_tensor(2, Float32)  # query g's maximum; our part of its sum
        valid = Int32(0)
        if turn < tiles:
            valid = self.load_tile(gK, gV, head, opening, rK, rV, g, t)
        ptx.trap(new_page >= gK.shape[0])
        shape = (self.cluster_warps, self.block_queries, self.size + 4)
        smem = SmemAllocator()
        sO = smem.allocate_tensor(Float32, cute.make_ordered_layout(shape, (2, 1, 0)), 16)
        partials_in = self.open_inbox(smem, thread)
        norms = self.load_norms(gQueryNorm, gKeyNorm, t)

        ptx.await_previous_launch(self.hopper)
        q, k, v, rope = self.load_new_token(gQkv, gRope, row, head, g, t)
        if cutlass.const_expr(self.normed):
            q, k = _normalise(q, norms[0], eps), _normalise(k, norms[1], eps)
        q, k = _rotate(q, rope), _rotate(k, rope)
        self.write_cache(gK, gV, (new_page, head, new_place), k, v, real & (turn == 0), g, t)
        self.start_from_new_token(q, k, v, turn == 0, rO, rSoftmax, t)
        for tile in cutlass.range(turn, tiles, turns, unroll=1):
            coming = self.find_tile(gTable, page_bits, runs, tile + turns, tiles)
            self.attend_tile(q, rK, rV, valid, rO, rSoftmax, t)
            if tile + turns < tiles:
                valid = self.load_tile(gK, gV, head, coming, rK, rV, g, t)

        self.share_partial(sO, partials_in, warp, rO, rSoftmax, g, t)
        out = ptx.address(gOut, row, head * self.queries * self.size)
        if cutlass.const_expr(self.split):
            out = ptx.address(gPartials, block, head * self.queries)
        if thread % (32 * self.warps // self.blocks) // 32 * 32 < self.quads:
            self.merge_partials(sO, warp - warp % self.warps, rank, thread, out, real)

    def find_work(self, gOwners: Any, gBounds: Any, rows: Int32, block: Int32, warp: Int32) -> Any:
        """The warp's row, whether it may store, its first tile, and how many warps share it."""
        if self.split:
            row = gOwners[block]
            begin, end = gBounds[row], gBounds[row + 1]
            return row, row < rows, (block - begin) * self.warps + warp, (end - begin) * self.warps
        wanted = block // self.blocks * (self.cluster_warps // self.warps) + warp // self.warps
        row = cutlass.min(wanted, rows - 1)  # spare warps repeat a row
        return row, wanted == row, warp % self.warps, self.warps

    def open_inbox(self, smem: SmemAllocator, thread: Int32) -> Int32 | None:
        if self.blocks == 1:
            return None
        partials_in = inbox.create(smem, thread)
        cute.arch.cluster_arrive_relaxed()
        return partials_in

    def find_tile(
        self, gTable: cute.Tensor, page_bits: Int32, runs: Any, tile: Int32, tiles: Int32
    ) -> tuple[Int32, Int32, Int32]:
        """Its page, its place there, and how many keys its run has left from there on."""
        exists, prompt_tiles = tile < tiles, cute.ceil_div(runs[0][2], self.tile)
        if self.warps < FEW_ROWS_WARPS and not self.split:
            # Odd warps go backwards, so DRAM stays busy while the others read the prompt from L2.
            turn = tile % self.warps
            final = (tiles - 1 - turn) // self.warps * self.warps + turn
            tile = ptx.select(turn % 2 == 1, final - tile + turn, tile)
        shared = tile < prompt_tiles
        slot, first, end = (ptx.select(shared, a, b) for a, b in zip(*runs, strict=True))
        begin = first + ptx.select(shared, tile, tile - prompt_tiles) * self.tile
        return *_look_up(gTable, page_bits, slot, begin, exists), end - begin

    def load_tile(
        self, gK: Any, gV: Any, head: Int32, found: Any, rK: Any, rV: Any, g: Int32, t: Int32
    ) -> Int32:
        """Returns how many keys are left from this tile on. Past them, the last one is reread."""
        page, place, left = found
        tokens = [place + cutlass.min(i + g, left - 1) for i in range(0, self.tile, 8)]
        offset = ptx.address(gK, page, head) - ptx.address(gK)
        for registers, cache in ((rK, gK), (rV, gV)):
            source = ptx.address(cache) + offset
            for i, token in enumerate(tokens):
                _fill(registers, i, self.load_head(source + Int64(2 * (token * self.size + 8 * t))))
        return left

    def load_head(self, source: Int64, when: Any = True) -> list[Uint32]:
        """Dimensions 8t to 8t + 7 of every 32, so RoPE's partners meet in one lane."""
        return [w for i in range(self.size // 32) for w in ptx.load(source + 64 * i, when=when)]

    def load_norms(self, gQueryNorm: Any, gKeyNorm: Any, t: Int32) -> list[Any]:
        norms = (gQueryNorm, gKeyNorm) if self.normed else ()
        return [self.load_head(ptx.address(gNorm, 8 * t)) for gNorm in norms]

    def load_new_token(
        self, gQkv: cute.Tensor, gRope: cute.Tensor, row: Int32, head: Int32, g: Int32, t: Int32
    ) -> tuple[list[Any], ...]:
        """Query g, the key, the value, and the cosines and sines that turn them."""

        def at(which: Int32) -> Int64:
            return ptx.address(gQkv, row, which * self.size + 8 * t)

        q = self.load_head(at(head * self.queries + g), when=g < self.queries)
        k = self.load_head(at(self.query_heads + head))
        v = self.load_head(at(self.query_heads + self.kv_heads + head))
        columns = [i // 2 * 32 + 8 * t + i % 2 * 4 for i in range(self.size // 16)]
        rope = [x for c in columns for x in ptx.load(ptx.address(gRope, row, c), kind=Float32)]
        return q, k, v, rope

    def write_cache(
        self, gK: Any, gV: Any, place: Any, k: Any, v: Any, writer: Any, g: Int32, t: Int32
    ) -> None:
        for cache, words in ((gK, k), (gV, v)):
            for i in range(0, self.size // 8, 4):
                ptx.store(ptx.address(cache, *place, 8 * (i + t)), words[i:][:4], writer & (g == 0))

    def scores(self, q: ptx.Words, k: ptx.Words) -> list[Float32]:
        """Query g against keys 2t and 2t + 1 of eight, in units of log2."""
        total, unused = [Float32(0)] * 4, Uint32(0)
        for i in range(0, self.size // 8, 2):
            total = ptx.mma([q[i], unused, q[i + 1], unused], k[i : i + 2], total)
        return [score * (ptx.LOG2_E * self.size**-0.5) for score in total[:2]]

    def start_from_new_token(
        self, q: Any, k: Any, v: Any, owner: Any, rO: cute.Tensor, rSoftmax: cute.Tensor, t: Int32
    ) -> None:
        """The new token is attended from registers, so no warp waits for the cache write."""
        rSoftmax[0] = ptx.select(owner, self.scores(q, k)[0], NEG_INF)
        rSoftmax[1] = ptx.select(owner & (t == 0), Float32(1), 0)
        words = [ptx.transpose(ptx.select(owner, word, 0)) for word in v]
        for i in range(self.size // 16):
            _fill(rO, i, ptx.unpack(words[2 * i :][:2]))

    def attend_tile(
        self, q: Any, rK: Any, rV: Any, valid: Int32, rO: Any, rSoftmax: Any, t: Int32
    ) -> None:
        """rO is transposed: a lane has queries 2t and 2t + 1, and of every 32 dimensions the even
        or, with odd g, the odd ones among 8 (g / 2) to 8 (g / 2) + 7."""
        scores = [
            ptx.select(8 * i + 2 * t + j < valid, score, NEG_INF)
            for i in range(self.tile // 8)
            for j, score in enumerate(self.scores(q, _read(rK, i)))
        ]
        peak = ptx.across_lanes(ptx.maximum, reduce(ptx.maximum, scores, rSoftmax[0]), 4)
        decay = ptx.exp2(rSoftmax[0] - peak)
        weights = [ptx.exp2(score - peak) for score in scores]
        rSoftmax[0], rSoftmax[1] = peak, reduce(add, weights, rSoftmax[1] * decay)

        decays = [cute.arch.shuffle_sync(decay, 8 * t + 4 * j) for j in range(2)]
        p = ptx.pack(weights)
        for i in range(self.size // 16):
            total = [value * decays[j % 2] for j, value in enumerate(_read(rO, i))]
            for first in range(0, self.tile // 8, 2):
                values = [ptx.transpose(rV[first + j // 2, 2 * i + j % 2]) for j in range(4)]
                total = ptx.mma(values, p[first:][:2], total)
            _fill(rO, i, total)

    def share_partial(
        self, sO: Any, partials_in: Any, warp: Int32, rO: Any, rSoftmax: Any, g: Int32, t: Int32
    ) -> None:
        """Sends each query's D outputs, then its maximum and sum, to the block that merges it."""
        clustered = self.blocks > 1

        def send(query: Int32, column: Any, values: list[Float32]) -> None:
            place = Int32(ptx.address(sO, warp, query // self.blocks, column))
            if clustered:
                inbox.send(partials_in, query % self.blocks, place, values)
            else:
                ptx.store_shared(place, values)

        if clustered:
            cute.arch.cluster_wait()  # for every block's inbox to be open
            inbox.expect(partials_in, 4 * cute.size(sO.shape), cute.arch.thread_idx()[0])
        for j in range(2):
            for i in range(0, self.size // 16, 2):
                values = [rO[i, j], rO[i, j + 2], rO[i + 1, j], rO[i + 1, j + 2]]
                send(2 * t + j, 16 * i + 4 * g, values)
        softmax = ptx.select(t == 0, rSoftmax[0], ptx.across_lanes(add, rSoftmax[1], 4))
        send(g, self.size + t, [softmax])
        if clustered:
            inbox.wait(partials_in)
        else:
            cute.arch.sync_threads()

    def merge_partials(
        self, sO: cute.Tensor, first: Int32, rank: Int32, thread: Int32, out: Int64, real: Any
    ) -> None:
        """A thread merges the even or the odd ones of eight outputs at a time."""
        threads = 32 * self.warps // self.blocks
        for begin in range(0, self.quads, threads):
            quad = begin + thread % threads
            local, column = 4 * quad // self.size % self.block_queries, 4 * quad % self.size
            softmaxes, parts = (
                [
                    ptx.load_shared(Int32(ptx.address(sO, first + i, local, at)), Float32)
                    for i in range(self.warps)
                ]
                for at in (self.size, column)
            )
            merged = merge([[*a[:2], *b] for a, b in zip(softmaxes, parts, strict=True)])
            query = local * self.blocks + rank
            wanted = real & (quad < self.quads) & (query < self.queries)
            if self.split:
                partial = out + Int64(4 * query * (self.size + 4))
                ptx.store(partial + Int64(4 * column), merged[2:], wanted)
                ptx.store(partial + 4 * self.size, merged[:2], wanted & (column == 0))
            else:
                store_output(out + Int64(2 * (query * self.size + column)), merged, thread, wanted)


def _look_up(
    gTable: cute.Tensor, page_bits: Int32, slot: Int32, token: Int32, when: Any
) -> tuple[Int32, Int32]:
    """A token's page, and its place there."""
    column = token >> page_bits
    (page,) = ptx.load(ptx.address(gTable, slot, column), 1, when, Int32)
    return page, token - (column << page_bits)


def _normalise(words: ptx.Words, weights: ptx.Words, eps: Float32) -> list[Uint32]:
    """RMSNorm of the head that four lanes hold, rounded before RoPE as it is in training."""
    x = ptx.unpack(words)
    squares = ptx.across_lanes(add, reduce(add, map(mul, x, x)), 4)
    scale = cute.math.rsqrt(squares * (0.25 / len(x)) + eps, fastmath=True)
    return ptx.pack([a * scale * b for a, b in zip(x, ptx.unpack(weights), strict=True)])


def _rotate(words: ptx.Words, rope: list[Float32]) -> list[Uint32]:
    x, half = ptx.unpack(words), len(rope) // 2
    low = [x[i] * rope[i] - x[half + i] * rope[half + i] for i in range(half)]
    high = [x[half + i] * rope[i] + x[i] * rope[half + i] for i in range(half)]
    return ptx.pack(low + high)


def _fill(registers: cute.Tensor, row: int, values: list[Any]) -> None:
    for column, value in enumerate(values):
        registers[row, column] = value


def _read(registers: cute.Tensor, row: int) -> list[Any]:
    return [registers[row, column] for column in range(registers.shape[1])]
