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

RUNS, WARPS = 2048, 32  # a run is eight neighbours, which one thread loads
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
def _columns(part: tl.tensor, RUNS: tl.constexpr) -> tl.tensor:
    return 8 * (part * RUNS + tl.arange(0, RUNS)[:, None]) + tl.arange(0, 8)[None, :]


@triton.jit
def _load_edge(
    gRow: tl.tensor, column: tl.tensor, vocab: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Past the vocabulary, scaled logits lie far below any maximum."""
    logits = tl.load(gRow + column, column < WIDTH, 0).to(tl.float32)
    return tl.where(column < vocab, logits, 2 * IMPOSSIBLE / scale)


@triton.jit
def _add(
    logits: tl.tensor, scale: tl.tensor, top: tl.tensor, total: tl.tensor, moment: tl.tensor
) -> tuple:
    """With w = 2^(z − top): total is Σ w, and moment is Σ w · (z − top)."""
    higher = tl.maximum(top, tl.max(logits, 1) * scale)
    z = logits * scale - higher[:, None]
    weights, decay = tl.exp2(z), tl.exp2(top - higher)
    moment = (moment + (top - higher) * total) * decay + tl.sum(weights * z, 1)
    return higher, total * decay + tl.sum(weights, 1), moment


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
    chosen, in_bits = tl.load(gRow + target).to(tl.float32), scale * LOG2_E
    PARTS: tl.constexpr = (WIDTH + 8 * RUNS - 1) // (8 * RUNS)
    full = vocab // (8 * RUNS)  # parts that need no mask

    top = tl.full((RUNS,), IMPOSSIBLE, tl.float32)
    total, moment = tl.zeros((RUNS,), tl.float32), tl.zeros((RUNS,), tl.float32)
    for part in range(full):
        logits = tl.load(gRow + _columns(part, RUNS)).to(tl.float32)
        top, total, moment = _add(logits, in_bits, top, total, moment)
    for part in range(full, PARTS):
        logits = _load_edge(gRow, _columns(part, RUNS), vocab, in_bits, WIDTH)
        top, total, moment = _add(logits, in_bits, top, total, moment)
    peak = tl.max(top, 0)
    decay = tl.exp2(top - peak)
    whole = tl.sum(total * decay, 0)
    log_whole = tl.log2(whole)
    entropy = log_whole - tl.sum((moment + (top - peak) * total) * decay, 0) / whole
    chosen = chosen * in_bits - peak - log_whole
    tl.store(gLogprobs + row, chosen / LOG2_E)
    tl.store(gEntropy + row, entropy / LOG2_E)

    if gSlopes is not None:
        # At a probability of 2^z the gradient is 2^z · (offset + tilt · z), and the target's gains.
        slope, tilt = tl.load(gSlopes + row) * scale, -entropy_slope * scale / LOG2_E
        offset, shift = tilt * entropy - slope, peak + log_whole
        for part in range(full, PARTS):
            column = _columns(part, RUNS)
            z = _load_edge(gRow, column, vocab, in_bits, WIDTH) * in_bits - shift
            tl.store(gRow + column, tl.exp2(z) * (offset + tilt * z), column < WIDTH)
        for part in range(full):
            column = _columns(full - 1 - part, RUNS)
            z = tl.load(gRow + column).to(tl.float32) * in_bits - shift
            tl.store(gRow + column, tl.exp2(z) * (offset + tilt * z), eviction_policy="evict_first")
        tl.debug_barrier()
        tl.store(gRow + target, slope + tl.exp2(chosen) * (offset + tilt * chosen))
