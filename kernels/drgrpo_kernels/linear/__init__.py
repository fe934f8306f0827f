"""Matrix products on Hopper, fused with what comes before and after them.

    x [N, K] → RMSNorm, given `norm` → · weight[M, K]ᵀ → + bias → SiLU(gate) · up, if `gated`
             → + residual

With `overlap`, the weights are fetched while earlier launches still run, so those launches must
not write them.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from drgrpo_kernels import library
from drgrpo_kernels.library import Variant
from drgrpo_kernels.linear import tiling
from drgrpo_kernels.pointwise import rms_norm_reference, swiglu_reference

ARCHITECTURE = "sm_90a"
# A variant is tuned for one of these row counts, and serves those down to the one before.
# The last also serves more rows, but no faster than cuBLAS.
TUNED_ROWS = (tiling.STREAMED_ROWS, 64, 128, 256, 512)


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


@cache
def variant(
    rows: int,
    inputs: int,
    outputs: int,
    normed: bool = False,
    biased: bool = False,
    gated: bool = False,
    residual: bool = False,
) -> Variant:
    if not tiling.serves(inputs, outputs, gated) or (biased and gated):
        raise library.KernelError(f"The linear kernels cannot serve {inputs} × {outputs} weights")
    product = {"inputs": inputs, "outputs": outputs, "normed": normed, "gated": gated}
    tuned = min((count for count in TUNED_ROWS if count >= rows), default=TUNED_ROWS[-1])
    if tuned == tiling.STREAMED_ROWS:
        kernel, work = "streamed_linear", tiling.streamed(inputs, outputs, normed, gated)
    else:
        kernel, work = "tiled_linear", tiling.tiled(tuned, inputs, outputs, normed, gated)
    return Variant.of(kernel, **product, biased=biased, residual=residual, **work)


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
    out = _output(x, weight, gated=gated)
    normed, biased, added = (tensor is not None for tensor in (norm, bias, residual))
    kernel = library.load(variant(len(x), x.shape[1], out.shape[1], normed, biased, gated, added))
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
