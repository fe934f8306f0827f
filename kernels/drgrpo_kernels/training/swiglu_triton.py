"""SwiGLU and its gradient beside cuBLAS's products, for cards without Hopper's copy engine.

Work: a block takes some features of a few tokens. Bytes: each value is read once and written once.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from drgrpo_kernels.training.launch import launch

ROWS, COLUMNS = 8, 256


def gated(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    gate_up = F.linear(x, weight)
    hidden = x.new_empty(len(x), len(weight) // 2)
    _launch(gate_up, hidden, backward=False)
    return gate_up, hidden


def gated_backward_(d_out: Tensor, down: Tensor, gate_up: Tensor) -> None:
    _launch(gate_up, d_out @ down, backward=True)


def _launch(gate_up: Tensor, hidden: Tensor, backward: bool) -> None:
    count, features = hidden.shape
    grid = (-(-count // ROWS) * -(-features // COLUMNS),)
    launch(_swiglu, grid, (gate_up, hidden, count), (features, ROWS, COLUMNS, backward))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """(1 + tanh(x / 2)) / 2, which takes one special function instead of two."""
    tanh = tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [x * 0.5], tl.float32, True, 1
    )
    return 0.5 + 0.5 * tanh


@triton.jit
def store_gradient(
    gGate: tl.tensor, inside: tl.tensor, d_hidden: tl.tensor, FEATURES: tl.constexpr
) -> None:
    """Over the gate and the up."""
    gate = tl.load(gGate, inside).to(tl.float32)
    up = tl.load(gGate + FEATURES, inside).to(tl.float32)
    opened = sigmoid(gate)
    silu = gate * opened
    tl.store(gGate + FEATURES, d_hidden * silu, inside)
    tl.store(gGate, d_hidden * up * (opened + silu * (1 - opened)), inside)


@triton.jit(do_not_specialize=["count"])
def _swiglu(
    gGateUp: tl.tensor,
    gHidden: tl.tensor,
    count: tl.tensor,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    block, across = tl.program_id(0), tl.cdiv(FEATURES, COLUMNS)
    token = (block // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    feature = block % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < count) & (feature < FEATURES)
    gGate, at = gGateUp + token * (2 * FEATURES) + feature, gHidden + token * FEATURES + feature
    if BACKWARD:
        store_gradient(gGate, inside, tl.load(at, inside).to(tl.float32), FEATURES)
    else:
        gate = tl.load(gGate, inside).to(tl.float32)
        silu = (gate * tl.sigmoid(gate)).to(tl.bfloat16).to(tl.float32)  # as PyTorch rounds it
        tl.store(at, silu * tl.load(gGate + FEATURES, inside).to(tl.float32), inside)
