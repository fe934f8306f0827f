"""Sampling in two launches. __init__.py has the contract and the method.

`summarise_logits`: a warp reads one segment of bf16 logits, the only pass over them, and leaves its
maximum, its log mass, and the log mass of what the cutoff allows.
`draw_token`: a block per row picks a segment from those, rereads its 4 KB, picks the token, and
the thread that holds it records it and advances the row.
"""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint32, Uint64
from cutlass.memory import SmemAllocator

from drgrpo_kernels import sampling
from drgrpo_kernels.device import ptx
from drgrpo_kernels.device.columns import FIRST, LAST, LIMIT, LIVE, PROMPT_LENGTH, STREAM, TOKEN
from drgrpo_kernels.sampling import SEGMENT

SUMMARY_WARPS = 4
DRAW_THREADS = SEGMENT // 8  # also MAX_SEGMENTS: a thread has one segment, then eight tokens
NEG_INF = float("-inf")
LOWEST_PEAK = -1e30  # keeps an empty segment's mass at 0 instead of NaN


class Kernel:
    def __init__(self, hopper: bool, vocab_rows: int) -> None:
        self.hopper, self.vocab_rows = hopper, vocab_rows
        self.segments = -(-vocab_rows // SEGMENT)
        self.row_blocks = -(-self.segments // SUMMARY_WARPS)

    def arguments(self) -> tuple[Any, ...]:
        count = cute.sym_int()
        records = count, cute.sym_int()
        return (
            ptx.argument(BFloat16, count, self.vocab_rows),
            ptx.argument(Float32, count, align=4),
            ptx.argument(Int32, cute.sym_int(), align=4),
            ptx.argument(Int32, count, 5, align=4),
            ptx.argument(Int64, count, 4, align=8),
            ptx.argument(Int64, *records, align=8),
            ptx.argument(Float32, *records, align=4),
            ptx.argument(Float32, count, self.segments, 3),
            Int32(0),
            Float32(0),
        )

    @cute.jit
    def __call__(
        self,
        gLogits: cute.Tensor,
        gCutoffs: cute.Tensor,
        gStops: cute.Tensor,
        gRows: cute.Tensor,
        gLanes: cute.Tensor,
        gTokens: cute.Tensor,
        gLogprobs: cute.Tensor,
        gSummaries: cute.Tensor,
        vocab: Int32,
        temperature: Float32,
        stream: Any,
    ) -> None:
        count = gLogits.shape[0]
        shared = (gLogits, gCutoffs, gSummaries, vocab, temperature)
        self.summarise_logits(*shared).launch(
            grid=[count, self.row_blocks, 1],
            block=[32 * SUMMARY_WARPS, 1, 1],
            use_pdl=self.hopper,
            stream=stream,
        )
        self.draw_token(*shared, gStops, gRows, gLanes, gTokens, gLogprobs).launch(
            grid=[count, 1, 1], block=[DRAW_THREADS, 1, 1], use_pdl=self.hopper, stream=stream
        )

    @cute.kernel
    def summarise_logits(
        self,
        gLogits: cute.Tensor,
        gCutoffs: cute.Tensor,
        gSummaries: cute.Tensor,
        vocab: Int32,
        temperature: Float32,
    ) -> None:
        ptx.release_next_launch(self.hopper)
        ptx.await_previous_launch(self.hopper)
        thread, (row, block, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
        # From the vocabulary's end, which the head wrote last and L2 still holds.
        segment, lane = (self.row_blocks - 1 - block) * SUMMARY_WARPS + thread // 32, thread % 32
        starts = [segment * SEGMENT + 256 * i + 8 * lane for i in range(SEGMENT // 256)]
        pieces = [ptx.load(ptx.address(gLogits, row, at), when=at < vocab) for at in starts]
        cutoff, inverse = gCutoffs[row], _inverse(temperature)
        summary = [Float32(0)] * 3
        if ((segment + 1) * SEGMENT <= vocab) & (cutoff == NEG_INF):  # half the arithmetic
            summary = _summarise([x for piece in pieces for x in ptx.unpack(piece)], None, inverse)
        else:
            summary = _summarise(_within(vocab, starts, pieces), cutoff, inverse)
        if (lane == 0) & (segment < self.segments):
            for i in cutlass.range_constexpr(3):
                gSummaries[row, segment, i] = summary[i]

    @cute.kernel
    def draw_token(
        self,
        gLogits: cute.Tensor,
        gCutoffs: cute.Tensor,
        gSummaries: cute.Tensor,
        vocab: Int32,
        temperature: Float32,
        gStops: cute.Tensor,
        gRows: cute.Tensor,
        gLanes: cute.Tensor,
        gTokens: cute.Tensor,
        gLogprobs: cute.Tensor,
    ) -> None:
        ptx.await_previous_launch(self.hopper)
        thread, row = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        last, live, limit = gRows[row, LAST], gLanes[row, LIVE], Int32(gLanes[row, LIMIT])
        column = last % gTokens.shape[1]
        noise = _noise(gLanes[row, STREAM], last, thread, temperature)
        segment, log_total = self.pick_segment(gSummaries, row, thread, temperature, noise[8])
        start = segment * SEGMENT + 8 * thread
        piece = ptx.load(ptx.address(gLogits, row, start), when=start < vocab)
        logits = _within(vocab, [start], [piece])
        token, scaled = _pick_token(logits, start, gCutoffs[row], temperature, noise, thread)

        if (token // 8 == start // 8) & (live != 0):
            gTokens[row, column] = Int64(token)
            gLogprobs[row, column] = scaled - log_total
            gLanes[row, TOKEN] = Int64(token)
            stops = last + 1 >= limit
            for i in cutlass.range(gStops.shape[0], unroll=1):
                stops = stops | (gStops[i] == token)
            if stops:
                gLanes[row, LIVE] = Int64(0)
                gRows[row, PROMPT_LENGTH] = 0
                gRows[row, FIRST] = last
            else:
                gRows[row, LAST] = last + 1

    def pick_segment(
        self, gSummaries: Any, row: Int32, thread: Int32, temperature: Float32, noise: Float32
    ) -> tuple[Int32, Float32]:
        """Also returns the log of the whole row's mass."""
        own = cutlass.min(thread, self.segments - 1)
        peak, mass, allowed = (
            ptx.select(thread == own, gSummaries[row, own, i], NEG_INF) for i in range(3)
        )
        highest = _across_block(ptx.maximum, mass, thread)
        total = _across_block(add, ptx.exp2((mass - highest) * ptx.LOG2_E), thread)
        score = ptx.select(temperature > 0, allowed + noise, peak)
        return _argmax(score, own, thread), highest + cute.math.log(total)


def _inverse(temperature: Float32) -> Float32:
    return ptx.select(temperature > 0, 1.0 / temperature, 1.0)


def _within(vocab: Int32, starts: list[Int32], pieces: list[Any]) -> list[Float32]:
    """The eight logits of each piece, with minus infinity past the vocabulary."""
    return [
        ptx.select(vocab - start > i, logit, NEG_INF)
        for start, piece in zip(starts, pieces, strict=True)
        for i, logit in enumerate(ptx.unpack(piece))
    ]


def _summarise(logits: list[Float32], cutoff: Float32 | None, inverse: Float32) -> list[Float32]:
    peak = ptx.across_lanes(ptx.maximum, reduce(ptx.maximum, logits, Float32(LOWEST_PEAK)))
    masses = [ptx.exp2((logit - peak) * (inverse * ptx.LOG2_E)) for logit in logits]

    def log_mass(terms: list[Float32]) -> Float32:
        return peak * inverse + cute.math.log(ptx.across_lanes(add, reduce(add, terms)))

    whole = log_mass(masses)
    if cutoff is None:
        return [peak, whole, whole]
    pairs = zip(logits, masses, strict=True)
    return [peak, whole, log_mass([ptx.select(x >= cutoff, mass, 0) for x, mass in pairs])]


def _noise(stream: Int64, position: Int32, thread: Int32, temperature: Float32) -> list[Float32]:
    """Gumbel noise for this thread's eight tokens and then its segment, as sampling.gumbel."""
    counter = Uint64(position) * sampling.DRAWS_PER_POSITION
    noise = []
    for index in [8 * thread + i for i in range(8)] + [SEGMENT + thread]:
        z = Uint64(stream) + (counter + Uint64(index)) * Uint64(Int64(sampling.GAMMA))
        for shift, factor in sampling.MIX_ROUNDS:
            z = (z ^ (z >> Uint64(shift))) * Uint64(Int64(factor))
        uniform = cutlass.min((Float32(Uint32(z)) + 0.5) * 2**-32, sampling.LARGEST_UNIFORM)
        noise.append(ptx.select(temperature > 0, -cute.math.log(-cute.math.log1p(-uniform)), 0))
    return noise


def _pick_token(
    logits: Any, start: Int32, cutoff: Float32, temperature: Float32, noise: Any, thread: Int32
) -> tuple[Int32, Float32]:
    """The block's winner, and the tempered logit of this thread's own best."""
    inverse = _inverse(temperature)
    best, token, chosen = Float32(NEG_INF), start, logits[0]
    for i, logit in enumerate(logits):
        score = logit * inverse + noise[i]
        better = (logit >= cutoff) & (score > best)
        best, chosen = ptx.select(better, score, best), ptx.select(better, logit, chosen)
        token = ptx.select(better, start + i, token)
    return _argmax(best, token, thread), chosen * inverse


def _argmax(score: Float32, index: Int32, thread: Int32) -> Int32:
    """The lowest index among the best. NaN ties with all, so the result is always an index."""
    beaten = score < _across_block(ptx.maximum, score, thread)
    negated = ptx.select(beaten, Float32(NEG_INF), Float32(-index))
    return -Int32(_across_block(ptx.maximum, negated, thread))


def _across_block(combine: Callable[[Any, Any], Any], value: Float32, thread: Int32) -> Float32:
    """Each use has shared memory of its own, so one barrier is enough."""
    sPartial = SmemAllocator().allocate_tensor(Float32, cute.make_layout(DRAW_THREADS))
    sPartial[thread] = ptx.across_lanes(combine, value)
    cute.arch.sync_threads()
    return reduce(combine, [sPartial[i] for i in range(0, DRAW_THREADS, 32)])
