"""The ops of reference.py on Triton kernels, for bf16 on sm_80 and newer."""

from drgrpo_kernels.training.attention_triton import attend, attend_backward
from drgrpo_kernels.training.gated_triton import gated, gated_backward_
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
