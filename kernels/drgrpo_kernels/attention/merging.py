"""Merges partial softmaxes: those of a block's warps, and those of a row's pieces.

A thread's partial is [maximum, sum, four outputs], the outputs not yet divided by the sum. They
are the even or, in an odd thread, the odd ones of eight. In memory, a piece has each query's D
outputs in that order, and then its maximum and sum.
"""

from functools import reduce
from operator import add, mul
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32
from cutlass.memory import SmemAllocator

from drgrpo_kernels.device import ptx

MERGE_THREADS = 128
IN_FLIGHT = 9  # pieces that a thread loads at once
LOWEST_PEAK = -1e30  # keeps the sum over no keys at 0 instead of NaN
Partial = list[Float32]


def merge(partials: list[Partial]) -> Partial:
    peaks, *columns = zip(*partials, strict=True)
    peak = reduce(ptx.maximum, peaks, Float32(LOWEST_PEAK))
    weights = [ptx.exp2(own - peak) for own in peaks]
    return [peak, *(reduce(add, map(mul, weights, terms)) for terms in columns)]


def store_output(target: Int64, whole: Partial, thread: Int32, when: Any) -> None:
    scale = ptx.reciprocal(ptx.maximum(whole[1], Float32(1e-30)))
    words = ptx.pack([value * scale for value in whole[2:]])
    ptx.store(target, _interleave(words, thread % 2 == 1), when)


@cute.kernel
def merge_pieces(
    gPartials: cute.Tensor, gBounds: cute.Tensor, gOut: cute.Tensor, hopper: cutlass.Constexpr
) -> None:
    """A block has one query of one row. Teams of D / 4 threads take its pieces in turn."""
    ptx.release_next_launch(hopper)
    thread, (query, row, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
    size = gPartials.shape[2] - 4
    members, teams = size // 4, 4 * MERGE_THREADS // size
    begin, end, column = gBounds[row], gBounds[row + 1], 4 * (thread % members)
    sPartials = SmemAllocator().allocate_tensor(Float32, cute.make_layout((MERGE_THREADS, 6)))
    rPartial = cute.make_rmem_tensor(6, Float32)
    _keep(rPartial, [Float32(LOWEST_PEAK), *[Float32(0)] * 5])

    ptx.await_previous_launch(hopper)
    for first in cutlass.range(begin + thread // members, end, teams * IN_FLIGHT, unroll=1):
        _add_pieces(rPartial, gPartials, first, teams, end, query, column)
    for i in cutlass.range_constexpr(6):
        sPartials[thread, i] = rPartial[i]
    cute.arch.sync_threads()
    if thread < 32:
        whole = _across_teams(sPartials, thread % members, members)
        store_output(ptx.address(gOut, row, query * size + column), whole, thread, thread < members)


def _add_pieces(
    rPartial: Any, gPartials: Any, first: Int32, step: int, end: Int32, query: Int32, column: Int32
) -> None:
    size, pieces = gPartials.shape[2] - 4, [first + i * step for i in range(IN_FLIGHT)]
    loaded = [
        ptx.load(ptx.address(gPartials, piece, query, size), 2, piece < end, Float32)
        + ptx.load(ptx.address(gPartials, piece, query, column), 4, piece < end, Float32)
        for piece in pieces
    ]
    for piece, partial in zip(pieces, loaded, strict=True):
        partial[0] = ptx.select(piece < end, partial[0], LOWEST_PEAK)
    _keep(rPartial, merge([[rPartial[i] for i in range(6)], *loaded]))


def _across_teams(sPartials: cute.Tensor, member: Int32, members: int) -> Partial:
    teams = range(0, MERGE_THREADS, members)
    return merge([[sPartials[team + member, i] for i in range(6)] for team in teams])


def _keep(rPartial: cute.Tensor, partial: Partial) -> None:
    for i, value in enumerate(partial):
        rPartial[i] = value


def _interleave(words: ptx.Words, odd: Any) -> list[Uint32]:
    """Two lanes hold the even and the odd ones of eight values, and get the first and last four."""
    got = cute.arch.shuffle_sync_bfly(ptx.select(odd, words[0], words[1]), 1)
    return ptx.transpose_pairs(ptx.select(odd, got, words[0]), ptx.select(odd, words[1], got))
