"""Matrix products, fused with what comes before and after them.

    x [N, K] → RMSNorm, given `norm` → · weight[M, K]ᵀ → + bias → SiLU(gate) · up, if `gated`
             → + residual

With `overlap`, Hopper fetches the weights while earlier launches still run, so those launches must
not write them.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from drgrpo_kernels import library
from drgrpo_kernels.library import Card, Variant
from drgrpo_kernels.linear import tiling
from drgrpo_kernels.pointwise import rms_norm_reference, swiglu_reference

# A variant is tuned for one of these row counts, and serves those down to the one before.
# The last also serves more rows.
TUNED_ROWS = (16, 32, 64, 128, 192, 256, 320, 384, 448, 512)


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
    card: Card,
    rows: int,
    inputs: int,
    outputs: int,
    normed: bool = False,
    biased: bool = False,
    gated: bool = False,
    residual: bool = False,
) -> Variant:
    if not tiling.serves(inputs, outputs) or (biased and gated):
        raise library.KernelError(f"The linear kernels cannot serve {inputs} × {outputs} weights")
    tuned = min((count for count in TUNED_ROWS if count >= rows), default=TUNED_ROWS[-1])
    sizes = (tuned, inputs, outputs, normed, gated)
    if card.architecture != library.HOPPER:
        kernel, work = "streamed_linear", tiling.unstaged(card.multiprocessors, *sizes)
    elif streamed := tiling.streamed_on_hopper(*sizes):
        kernel, work = "streamed_linear", streamed
    else:
        kernel, work = "tiled_linear", tiling.tiled(*sizes)
    product = {"inputs": inputs, "outputs": outputs, "normed": normed, "gated": gated}
    return Variant.of(kernel, **product, biased=biased, residual=residual, **work)


@cache
def beats_cublas(card: Card, rows: int, inputs: int, outputs: int, **fused: bool) -> bool:
    """Takes the arguments of `variant`. It holds for fewer rows of the same variant too."""
    if not tiling.serves(inputs, outputs):
        return False
    chosen = variant(card, rows, inputs, outputs, **fused)
    plan = dict(chosen.parameters)
    if chosen.kernel == "streamed_linear":  # which reads the weights again for every 16 rows
        small = tiling.is_small(inputs, outputs, plan["gated"])
        return rows <= (tiling.MOST_STREAMED_ROWS if small else tiling.TILE_ROWS)
    if plan["gated"] and rows <= TUNED_ROWS[-1]:  # cuBLAS needs two more launches
        return True
    # With the tensor cores busy, cuBLAS is better at long sums, and fusing saves little.
    long = inputs >= tiling.LONG_INPUTS if plan["normed"] else inputs > 5 * outputs
    if long and rows > tiling.MANY_ROWS and not plan["gated"]:
        return False
    # cuBLAS overlaps its waves of blocks. A fused norm offsets that for one more.
    waves = tiling.waves(rows, outputs, plan["groups"], plan["features"], plan["splits"])
    return waves <= 1 + plan["normed"]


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
    chosen = variant(library.card(), *x.shape, out.shape[1], normed, biased, gated, added)
    kernel = library.load(chosen)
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
