"""Matrix products for at most 16 rows, fused with what comes before and after them.

    x [N, K] → RMSNorm, given `norm` → · weight[M, K]ᵀ → + bias → SiLU(gate) · up, if `gated`
             → + residual

With `overlap`, the weights are fetched while earlier launches still run, so those launches must
not write them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from drgrpo_kernels import library
from drgrpo_kernels.library import Variant
from drgrpo_kernels.pointwise import rms_norm_reference, swiglu_reference

MAX_ROWS = 16
TILE_FEATURES = 8
CHUNK = 32  # columns that a warp loads at once
# Sized for Hopper, the one architecture that the engine uses this kernel on.
ARCHITECTURE = "sm_90a"
MULTIPROCESSORS = 132
BLOCK_WEIGHT_BYTES = 160 << 10
LONG_INPUTS = 2048
SPLITS = 4


def reference(
    x: Tensor,
    weight: Tensor,
    norm: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    overlap: bool = False,
) -> Tensor:
    y = F.linear(x if norm is None else rms_norm_reference(x, norm, eps), weight, bias)
    y = swiglu_reference(y) if gated else y
    return y if residual is None else residual + y


def serves(inputs: int, outputs: int, gated: bool) -> bool:
    fits = _tile_bytes(inputs, gated) <= BLOCK_WEIGHT_BYTES
    return fits and inputs % CHUNK == 0 and outputs % TILE_FEATURES == 0


def variant(
    inputs: int,
    outputs: int,
    normed: bool = False,
    biased: bool = False,
    gated: bool = False,
    residual: bool = False,
) -> Variant:
    """Gives each multiprocessor one block, where shared memory can hold its share of weights."""
    if not serves(inputs, outputs, gated) or (biased and gated):
        raise library.KernelError(f"The linear kernel cannot serve {inputs} × {outputs} weights")
    share = -(-outputs // TILE_FEATURES // MULTIPROCESSORS)
    # Every block reads all of x. Where that outweighs its weights, a cluster splits the width.
    long = inputs >= LONG_INPUTS and inputs % (SPLITS * CHUNK) == 0
    splits = SPLITS if long and share == 1 and not (normed or gated) else 1
    chunks = inputs // CHUNK // splits
    warps = -(-chunks // max(4, -(-chunks // 8)))
    tiles = min(share * splits, warps, BLOCK_WEIGHT_BYTES * splits // _tile_bytes(inputs, gated))
    work = {"tiles": tiles, "warps": warps, "splits": splits}
    steps = {"normed": normed, "biased": biased, "gated": gated, "residual": residual}
    return Variant.of("linear", inputs=inputs, outputs=outputs, **work, **steps)


def _tile_bytes(inputs: int, gated: bool) -> int:
    return 2 * inputs * TILE_FEATURES * (1 + gated)


@torch.library.custom_op("drgrpo::fused_linear", mutates_args=(), device_types="cuda")
def fused_linear(
    x: Tensor,
    weight: Tensor,
    norm: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    overlap: bool = False,
) -> Tensor:
    if len(x) > MAX_ROWS:
        raise library.KernelError(f"The linear kernel serves {MAX_ROWS} rows, not {len(x)}")
    out = _output(x, weight, gated=gated)
    normed, biased, added = (tensor is not None for tensor in (norm, bias, residual))
    kernel = library.load(variant(x.shape[1], out.shape[1], normed, biased, gated, added))
    kernel(x, weight, norm, bias, residual, out, eps, int(overlap))
    return out


@fused_linear.register_fake
def _output(
    x: Tensor,
    weight: Tensor,
    norm: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    overlap: bool = False,
) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0] // (1 + gated))


fused_linear.register_kernel("cpu")(reference)
