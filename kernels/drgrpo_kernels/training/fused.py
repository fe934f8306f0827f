"""The ops of reference.py on Triton kernels, for bf16 on sm_80 and newer."""

from types import ModuleType

from torch import Tensor

from drgrpo_kernels import library
from drgrpo_kernels.training import gated_triton, swiglu_triton
from drgrpo_kernels.training.attention_triton import attend, attend_backward
from drgrpo_kernels.training.norm_triton import add_norm, add_norm_backward
from drgrpo_kernels.training.rope_triton import rotate_
from drgrpo_kernels.training.softmax_triton import score, score_backward_

__all__ = [
    "add_norm",
    "add_norm_backward",
    "attend",
    "attend_backward",
    "gated",
    "gated_backward_",
    "rotate_",
    "score",
    "score_backward_",
]


def gated(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _gating().gated(x, weight)


def gated_backward_(d_out: Tensor, down: Tensor, gate_up: Tensor) -> None:
    _gating().gated_backward_(d_out, down, gate_up)


def _gating() -> ModuleType:
    return gated_triton if library.card().architecture == library.HOPPER else swiglu_triton
