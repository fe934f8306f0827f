"""SwiGLU in the epilogue of the product before it, and its gradient in that of the product after.

Work: blocks stay on their multiprocessors and take tiles of tokens and features in turn, fetching
the next while they finish the last. Going forward, a tile's gate and up are one wide product.

Bytes: going forward the gate and the up are written once and not read. Going back they are read
once, and the SwiGLU's own gradient never exists in memory.

Hopper only: below sm_90, Triton turns tensor descriptors into 2-byte loads, 34 times slower.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from drgrpo_kernels import library
from drgrpo_kernels.training.launch import launch
from drgrpo_kernels.training.swiglu_triton import sigmoid, store_gradient

FORWARD, BACKWARD = (
    (128, 128, 64, 8, 3),
    (128, 128, 64, 8, 4),
)  # tokens, features, depth, warps, stages
BAND = tl.constexpr(8)  # tiles of tokens that walk the features together, and so share L2


def gated(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    (count, width), features = x.shape, len(weight) // 2
    gate_up, hidden = x.new_empty(count, 2 * features), x.new_empty(count, features)
    blocks = library.card().multiprocessors
    rows, columns, depth, warps, stages = FORWARD
    inputs = _tiles(x, rows, depth), _tiles(weight.view(2, features, width), 2, columns, depth)
    outputs = (_tiles(each, rows, columns) for each in (*gate_up.chunk(2, 1), hidden))
    sizes = width, features, rows, columns, depth, blocks
    launch(
        _forward, (blocks,), (*inputs, *outputs, count), sizes, num_warps=warps, num_stages=stages
    )
    return gate_up, hidden


def gated_backward_(d_out: Tensor, down: Tensor, gate_up: Tensor) -> None:
    blocks = library.card().multiprocessors
    rows, columns, depth, warps, stages = BACKWARD
    values = _tiles(d_out, rows, depth), _tiles(down, depth, columns), gate_up, len(d_out)
    sizes = *down.shape, rows, columns, depth, blocks
    launch(_backward, (blocks,), values, sizes, num_warps=warps, num_stages=stages)


def _tiles(tensor: Tensor, *tile: int) -> TensorDescriptor:
    """Past the tensor's edges, tiles read zeros and write nothing."""
    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), list(tile))


@triton.jit
def _corner(
    tile: tl.tensor,
    count: tl.tensor,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple:
    in_band = BAND * tl.cdiv(FEATURES, COLUMNS)
    band, place = tile // in_band, tile % in_band
    height = tl.minimum(tl.cdiv(count, ROWS) - band * BAND, BAND)
    return (band * BAND + place % height) * ROWS, place // height * COLUMNS


@triton.jit(do_not_specialize=["count"])
def _forward(
    gX: tl.tensor,
    gWeight: tl.tensor,
    gGate: tl.tensor,
    gUp: tl.tensor,
    gHidden: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(count, ROWS) * tl.cdiv(FEATURES, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, BLOCKS, flatten=True):
        row, column = _corner(tile, count, FEATURES, ROWS, COLUMNS)
        both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for k in range(0, WIDTH, DEPTH):
            weight = gWeight.load([0, column, k]).reshape(2 * COLUMNS, DEPTH)
            both = tl.dot(gX.load([row, k]), weight.T, both)
        gate, up = both.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        gGate.store([row, column], gate.to(tl.bfloat16))
        gUp.store([row, column], up.to(tl.bfloat16))
        gHidden.store([row, column], (gate * sigmoid(gate) * up).to(tl.bfloat16))


@triton.jit(do_not_specialize=["count"])
def _backward(
    gDOut: tl.tensor,
    gDown: tl.tensor,
    gGateUp: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(count, ROWS) * tl.cdiv(FEATURES, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, BLOCKS, flatten=True):
        row, column = _corner(tile, count, FEATURES, ROWS, COLUMNS)
        d_hidden = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, WIDTH, DEPTH):
            d_hidden = tl.dot(gDOut.load([row, k]), gDown.load([k, column]), d_hidden)
        token, feature = tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        at = gGateUp + row.to(tl.int64) * (2 * FEATURES) + (token * (2 * FEATURES) + feature)
        inside = row + token < count
        if FEATURES % COLUMNS:
            inside &= feature < FEATURES
        d_hidden = d_hidden.to(tl.bfloat16).to(tl.float32)  # half the bytes to change layout
        store_gradient(at, inside, d_hidden, FEATURES)
