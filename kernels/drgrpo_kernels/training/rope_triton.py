"""RoPE in place. A block turns one head of some tokens; each value is read and written once."""

import triton
import triton.language as tl
from torch import Tensor

from drgrpo_kernels.training.launch import launch

TOKENS = 32


def rotate_(qkv: Tensor, rope: Tensor, heads: int) -> None:
    launch(
        _rotate,
        (-(-len(qkv) // TOKENS) * heads,),
        (qkv, rope, len(qkv)),
        (qkv.shape[1], heads, rope.shape[1], TOKENS),
    )


@triton.jit(do_not_specialize=["count"])
def _rotate(
    gQkv: tl.tensor,
    gRope: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    token = (block // HEADS * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    column, inside = tl.arange(0, SIZE // 2)[None, :], token < count
    angles, at = gRope + token * SIZE + column, gQkv + token * WIDTH + block % HEADS * SIZE + column
    cos, sin = tl.load(angles, inside), tl.load(angles + SIZE // 2, inside)
    low, high = tl.load(at, inside).to(tl.float32), tl.load(at + SIZE // 2, inside).to(tl.float32)
    tl.store(at, low * cos - high * sin, inside)
    tl.store(at + SIZE // 2, high * cos + low * sin, inside)
