"""A row of logits to its log-prob, its entropy and its own gradient, in one launch.

Work: a block takes a row. Each thread keeps its own maximum and sums, so nothing is exchanged until
the row's end. The gradient is then written from that end back, which is still in L2.

Bytes: each logit is read once from DRAM, or a little more, and written once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drgrpo_kernels.training.launch import launch

RUNS, WARPS = 1024, 16  # a run is eight neighbours, which one thread loads
IMPOSSIBLE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)


def score(logits: Tensor, targets: Tensor, vocab: int, scale: float) -> tuple[Tensor, Tensor]:
    return score_backward_(logits, targets, vocab, scale, None, 0.0)


def score_backward_(
    logits: Tensor,
    targets: Tensor,
    vocab: int,
    scale: float,
    slopes: Tensor | None,
    entropy_slope: float,
) -> tuple[Tensor, Tensor]:
    logprobs, entropy = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    launch(
        _softmax,
        (len(logits),),
        (logits, targets, slopes, logprobs, entropy, float(scale), float(entropy_slope), vocab),
        (logits.shape[1], RUNS),
        num_warps=WARPS,
    )
    return logprobs, entropy


@triton.jit
def _load(
    gRow: tl.tensor,
    part: tl.tensor,
    scale: tl.tensor,
    vocab: tl.tensor,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
) -> tuple:
    """Columns, and their scaled logits in units of log2."""
    column = 8 * (part * RUNS + tl.arange(0, RUNS)[:, None]) + tl.arange(0, 8)[None, :]
    logits = tl.load(gRow + column, column < WIDTH, 0).to(tl.float32)
    return column, tl.where(column < vocab, logits * (scale * LOG2_E), IMPOSSIBLE)


@triton.jit(do_not_specialize=["vocab"], do_not_specialize_on_alignment=["gTargets", "gSlopes"])
def _softmax(
    gLogits: tl.tensor,
    gTargets: tl.tensor,
    gSlopes: tl.tensor,
    gLogprobs: tl.tensor,
    gEntropy: tl.tensor,
    scale: tl.tensor,
    entropy_slope: tl.tensor,
    vocab: tl.tensor,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    gRow, target = gLogits + row.to(tl.int64) * WIDTH, tl.load(gTargets + row).to(tl.int32)
    chosen = tl.load(gRow + target).to(tl.float32) * (scale * LOG2_E)
    PARTS: tl.constexpr = (WIDTH + 8 * RUNS - 1) // (8 * RUNS)

    # With w = 2^(z − top): total is Σ w, and moment is Σ w · (z − top).
    top = tl.full((RUNS,), IMPOSSIBLE, tl.float32)
    total, moment = tl.zeros((RUNS,), tl.float32), tl.zeros((RUNS,), tl.float32)
    for part in range(PARTS):
        _, z = _load(gRow, part, scale, vocab, WIDTH, RUNS)
        higher = tl.maximum(top, tl.max(z, 1))
        z -= higher[:, None]
        weights, decay = tl.exp2(z), tl.exp2(top - higher)
        moment = (moment + (top - higher) * total) * decay + tl.sum(weights * z, 1)
        top, total = higher, total * decay + tl.sum(weights, 1)
    peak = tl.max(top, 0)
    decay = tl.exp2(top - peak)
    whole = tl.sum(total * decay, 0)
    log_whole = tl.log2(whole)
    entropy = log_whole - tl.sum((moment + (top - peak) * total) * decay, 0) / whole
    tl.store(gLogprobs + row, (chosen - peak - log_whole) / LOG2_E)
    tl.store(gEntropy + row, entropy / LOG2_E)

    if gSlopes is not None:
        slope, spread = tl.load(gSlopes + row) * scale, entropy_slope * scale / LOG2_E
        for part in range(PARTS):
            column, z = _load(gRow, PARTS - 1 - part, scale, vocab, WIDTH, RUNS)
            z = z - peak - log_whole
            gradient = tl.where(column == target, slope, 0) - tl.exp2(z) * (
                slope + spread * (z + entropy)
            )
            tl.store(gRow + column, gradient, column < WIDTH, eviction_policy="evict_first")
