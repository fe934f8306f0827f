"""SwiGLU in the epilogue of the product before it, and its gradient in that of the product after.

Work: a block makes one tile of tokens and features, for the gate and the up alike. Tiles are small
enough for two blocks to share a multiprocessor, so one multiplies while the other stores.

Bytes: going forward the gate and the up are written once and not read. Going back they are read
once, and the SwiGLU's own gradient never exists in memory.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from drgrpo_kernels.training.launch import launch

FORWARD = (128, 64, 64, 4, 3)  # tokens, features, depth, warps, stages
BACKWARD = (128, 128, 64, 8, 3)
BAND = tl.constexpr(8)  # tiles of tokens that walk the features together, and so share L2


def gated(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    (count, width), features = x.shape, len(weight) // 2
    gate_up, hidden = x.new_empty(count, 2 * features), x.new_empty(count, features)
    rows, columns, depth, warps, stages = FORWARD
    launch(
        _forward,
        (-(-count // rows) * -(-features // columns),),
        (
            _tiles(x, rows, depth),
            _tiles(weight, columns, depth),
            *(_tiles(each, rows, columns) for each in (*gate_up.chunk(2, 1), hidden)),
            count,
        ),
        (width, features, rows, columns, depth),
        num_warps=warps,
        num_stages=stages,
    )
    return gate_up, hidden


def gated_backward_(d_out: Tensor, down: Tensor, gate_up: Tensor) -> Tensor:
    (count, width), features = d_out.shape, down.shape[1]
    hidden = d_out.new_empty(count, features)
    rows, columns, depth, warps, stages = BACKWARD
    launch(
        _backward,
        (-(-count // rows) * -(-features // columns),),
        (
            _tiles(d_out, rows, depth),
            _tiles(down, depth, columns),
            *(_tiles(each, rows, columns) for each in (*gate_up.chunk(2, 1), hidden)),
            count,
        ),
        (width, features, rows, columns, depth),
        num_warps=warps,
        num_stages=stages,
    )
    return hidden


def _tiles(tensor: Tensor, *tile: int) -> TensorDescriptor:
    """Past the tensor's edges, tiles read zeros and write nothing."""
    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), list(tile))


@triton.jit
def _corner(
    count: tl.tensor, FEATURES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    in_band = BAND * tl.cdiv(FEATURES, COLUMNS)
    band, place = tl.program_id(0) // in_band, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(count, ROWS) - band * BAND, BAND)
    return (band * BAND + place % height) * ROWS, place // height * COLUMNS


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1 + tl.exp(-x))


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
) -> None:
    row, column = _corner(count, FEATURES, ROWS, COLUMNS)
    gate, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, WIDTH, DEPTH):
        x = gX.load([row, k])
        gate = tl.dot(x, gWeight.load([column, k]).T, gate)
        up = tl.dot(x, gWeight.load([FEATURES + column, k]).T, up)
    gGate.store([row, column], gate.to(gGate.dtype))
    gUp.store([row, column], up.to(gUp.dtype))
    gHidden.store([row, column], (gate * _sigmoid(gate) * up).to(gHidden.dtype))


@triton.jit(do_not_specialize=["count"])
def _backward(
    gDOut: tl.tensor,
    gDown: tl.tensor,
    gGate: tl.tensor,
    gUp: tl.tensor,
    gHidden: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, column = _corner(count, FEATURES, ROWS, COLUMNS)
    d_hidden = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, WIDTH, DEPTH):
        d_hidden = tl.dot(gDOut.load([row, k]), gDown.load([k, column]), d_hidden)
    gate, up = gGate.load([row, column]).to(tl.float32), gUp.load([row, column]).to(tl.float32)
    sigmoid = _sigmoid(gate)
    silu = gate * sigmoid
    gHidden.store([row, column], (silu * up).to(gHidden.dtype))
    gUp.store([row, column], (d_hidden * silu).to(gUp.dtype))
    gGate.store([row, column], (d_hidden * up * (sigmoid + silu * (1 - sigmoid))).to(gGate.dtype))
