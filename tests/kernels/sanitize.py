"""Launches each form of every kernel, for compute-sanitizer. docs/kernels.md has the commands."""

import torch
from torch.utils._pytree import tree_map_only

from drgrpo_kernels import attention, library, linear, lookup, pointwise, sampling
from drgrpo_kernels.attention.cases import case as attention_case
from drgrpo_kernels.build import ensure_all_built
from drgrpo_kernels.linear.cases import case as linear_case
from drgrpo_kernels.linear.tiling import MOST_STREAMED_ROWS
from drgrpo_kernels.training.cases import cases as training_cases
from drgrpo_kernels.verify.case import Draw, cases

# normed, biased, gated, residual
QKV, PLAIN_QKV, GATED, ADDED = (1, 1, 0, 0), (1, 0, 0, 0), (1, 0, 1, 0), (0, 0, 0, 1)
PRODUCTS = [  # rows, inputs, outputs and kind; beside each, its plan on Hopper; on older cards
    (9, 896, 1152, *QKV),  # unstaged
    (9, 960, 1600, *PLAIN_QKV),  # staged
    (9, 960, 960, *ADDED),  # in clusters of two
    (9, 1536, 1536, *ADDED),  # eight tiles in clusters of four
    (9, 4864, 896, *ADDED),  # four tiles in clusters of four; 16 warps
    (9, 960, 2560, *GATED),  # 16 warps
    (9, 896, 4864, *GATED),  # staged; two blocks to a multiprocessor
    (9, 128, 8512, *GATED),  # tiled, on fewer rows than a tile
    (49, 896, 1152, *QKV),  # half a ring, which wraps; several blocks of rows
    (49, 1536, 200, *ADDED),  # tiled in clusters of four
    (257, 2048, 200, *ADDED),  # in clusters of two
    (257, 4096, 200, *ADDED),  # the same with two warpgroups
    (257, 256, 2560, *GATED),  # two warpgroups with a norm
    (257, 320, 4864, *GATED),  # registers moved between warpgroups
]
HEADS = [(14, 2, 64, False), (16, 8, 128, True)]  # Qwen2.5-0.5B's and Qwen3-0.6B's
TRAINING_SIZES = 128, 72, (4, 2, 64), 16_704  # the softmax takes a full part and a masked one


def decode_cases(card):
    for rows, *product in PRODUCTS:
        if rows <= MOST_STREAMED_ROWS or card.architecture == library.HOPPER:
            yield linear.variant(card, rows, *product), linear_case(rows, *product)
    for heads in HEADS:
        *whole, split = attention.variants(*heads)
        for warps, variant in zip(attention.WARPS, whole, strict=True):
            # The fewest rows that select it, made odd to leave a block part empty.
            fewer = attention.most_rows(2 * warps, *heads[1:3], card.multiprocessors)
            yield variant, attention_case(fewer + 1 | 1, 0, **dict(variant.parameters))
        yield split, attention_case(3, 0, **dict(split.parameters))
    others = [pointwise.variant(name, 896) for name in ("rms_norm", "swiglu")]
    for variant in [*others, lookup.variant(896, 64), sampling.variant(2 * sampling.SEGMENT + 8)]:
        for case in cases(variant, card.multiprocessors):
            yield variant, case


def launch(kernel, case):
    arguments = case.arguments(Draw(0, "cpu"))  # so that little else runs under the tool
    case.op(*tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments))
    torch.cuda.synchronize()
    print(kernel, case.name, flush=True)


def main():
    from drgrpo_kernels.training import fused

    card = library.card()
    decoding = list(decode_cases(card))
    ensure_all_built([variant for variant, _ in decoding], card.architecture)
    for variant, case in decoding:
        launch(variant.kernel, case)
    for case in training_cases(fused, *TRAINING_SIZES):
        launch("training", case)


if __name__ == "__main__":
    main()
