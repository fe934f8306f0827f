"""The MLP's first half for many rows, on Hopper: SiLU(x · gateᵀ) · (x · upᵀ) in one launch.

    x [N, K]    weight [2 M, K], the gate's rows first    →    [N, M]

With `overlap`, the first weights are fetched while earlier launches still run, so those launches
must not write them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from drgrpo_kernels import library
from drgrpo_kernels.library import Variant
from drgrpo_kernels.linear import MULTIPROCESSORS
from drgrpo_kernels.pointwise import swiglu_reference

MIN_ROWS = 257  # with fewer, half of the multiprocessors would idle
TILE_ROWS = 128
MAX_TILE_FEATURES = 152  # what a warpgroup's registers hold
TUNED_ROWS = 512


def reference(x: Tensor, weight: Tensor, overlap: bool = False) -> Tensor:
    return swiglu_reference(F.linear(x, weight))


def serves(inputs: int, outputs: int) -> bool:
    """Wider products take several waves of blocks, which cuBLAS overlaps and we do not."""
    return inputs % 8 == outputs % 8 == 0 and _tile_features(outputs) <= MAX_TILE_FEATURES


def variant(inputs: int, outputs: int) -> Variant:
    if not serves(inputs, outputs):
        raise library.KernelError(f"The gate_up kernel cannot serve {inputs} × {outputs} weights")
    return Variant.of("gate_up", inputs=inputs, outputs=outputs, features=_tile_features(outputs))


def _tile_features(outputs: int) -> int:
    """Sized so that one wave of blocks covers TUNED_ROWS rows."""
    return 8 * -(-outputs // 8 // (MULTIPROCESSORS * TILE_ROWS // TUNED_ROWS))


@torch.library.custom_op("drgrpo::gate_up", mutates_args=(), device_types="cuda")
def gate_up(x: Tensor, weight: Tensor, overlap: bool = False) -> Tensor:
    out = _output(x, weight)
    kernel = library.load(variant(x.shape[1], out.shape[1]))
    kernel(x, weight.unflatten(0, (2, -1)), out, int(overlap))
    return out


def _output(x: Tensor, weight: Tensor, overlap: bool = False) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0] // 2)


gate_up.register_kernel("cpu")(reference)
gate_up.register_fake(_output)
