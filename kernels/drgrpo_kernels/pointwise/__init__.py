"""The row-wise steps between cuBLAS's products: RMSNorm, and SiLU with its product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from drgrpo_kernels import library
from drgrpo_kernels.library import Variant


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def swiglu_reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def variant(kernel: str, width: int) -> Variant:
    if width % 8:
        raise library.KernelError(f"The kernels serve widths that are a multiple of 8, not {width}")
    return Variant.of(kernel, width=width)


@torch.library.custom_op("drgrpo::rms_norm", mutates_args=(), device_types="cuda")
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    library.load(variant("rms_norm", x.shape[1]))(x, weight, out, eps)
    return out


@torch.library.custom_op("drgrpo::swiglu", mutates_args=(), device_types="cuda")
def swiglu(gate_up: Tensor) -> Tensor:
    out = _swiglu_output(gate_up)
    library.load(variant("swiglu", out.shape[1]))(gate_up, out)
    return out


def _swiglu_output(gate_up: Tensor) -> Tensor:
    return gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)


rms_norm.register_kernel("cpu")(rms_norm_reference)
rms_norm.register_fake(lambda x, weight, eps: torch.empty_like(x))
swiglu.register_kernel("cpu")(swiglu_reference)
swiglu.register_fake(_swiglu_output)
