"""The residual's sum and RMSNorm in one launch, and their gradient in another.

Work: a block holds whole rows in registers. Going back, it takes several tiles of rows in turn, and
leaves its own sum of the weight's gradient.

Bytes: each value is read once and written once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drgrpo_kernels.training.launch import launch

TILE_VALUES, WARP_VALUES = 2048, 512
TILES_BACK, STAGES_BACK = 8, 3


def add_norm(x: Tensor, change: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total, normed = x if change is None else torch.empty_like(x), torch.empty_like(x)
    rows, columns = _tile(x.shape[1])
    launch(
        _forward,
        (-(-len(x) // rows),),
        (x, change, weight, total, normed, len(x), eps),
        (x.shape[1], rows, columns),
        num_warps=rows * columns // WARP_VALUES,
    )
    return total, normed


def add_norm_backward(
    d_normed: Tensor, d_total: Tensor | None, total: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    (count, width), (rows, columns) = total.shape, _tile(total.shape[1])
    blocks = -(-count // (rows * TILES_BACK))
    dx, sums = torch.empty_like(total), total.new_empty(blocks, width, dtype=torch.float32)
    launch(
        _backward,
        (blocks,),
        (d_normed, d_total, total, weight, dx, sums, count, eps),
        (width, rows, columns, TILES_BACK, STAGES_BACK),
        num_warps=rows * columns // WARP_VALUES,
    )
    return dx, sums


def _tile(width: int) -> tuple[int, int]:
    columns = 1 << (width - 1).bit_length()
    return max(1, TILE_VALUES // columns), columns


@triton.jit
def _places(
    tile: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple:
    row, column = tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return row.to(tl.int64) * WIDTH + column, (row < count) & (column < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _forward(
    gX: tl.tensor,
    gChange: tl.tensor,
    gWeight: tl.tensor,
    gTotal: tl.tensor,
    gNormed: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at, inside = _places(tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
    column = tl.arange(0, COLUMNS)
    x = tl.load(gX + at, inside, 0).to(tl.float32)
    if gChange is not None:
        total = (x + tl.load(gChange + at, inside, 0).to(tl.float32)).to(gTotal.dtype.element_ty)
        tl.store(gTotal + at, total, inside)
        x = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    weight = tl.load(gWeight + column, column < WIDTH, 0).to(tl.float32)
    tl.store(gNormed + at, x * scale * weight[None, :], inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    gDNormed: tl.tensor,
    gDTotal: tl.tensor,
    gTotal: tl.tensor,
    gWeight: tl.tensor,
    gDX: tl.tensor,
    gSums: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    block, column = tl.program_id(0), tl.arange(0, COLUMNS)
    weight = tl.load(gWeight + column, column < WIDTH, 0).to(tl.float32)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in tl.range(TILES, num_stages=STAGES):
        at, inside = _places(block * TILES + tile, count, WIDTH, ROWS, COLUMNS)
        x = tl.load(gTotal + at, inside, 0).to(tl.float32)
        d = tl.load(gDNormed + at, inside, 0).to(tl.float32)
        dx = tl.zeros_like(x)
        if gDTotal is not None:
            dx = tl.load(gDTotal + at, inside, 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
        unit = x * scale
        sums += d * unit
        d *= weight[None, :]
        dx += scale * (d - unit * (tl.sum(d * unit, 1, keep_dims=True) / WIDTH))
        tl.store(gDX + at, dx, inside)
    tl.store(gSums + block * WIDTH + column, tl.sum(sums, 0), column < WIDTH)
