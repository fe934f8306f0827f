"""Which kernels a model needs, and the gate that they pass before anything uses them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from drgrpo.errors import UserError
from drgrpo.model.shape import Shape
from drgrpo_kernels import attention, library, linear, lookup, pointwise, sampling
from drgrpo_kernels.build import ensure_all_built
from drgrpo_kernels.library import KernelError, Variant
from drgrpo_kernels.verify import stamp, verify

TORCH_KERNELS = "kernels=torch asks for the PyTorch references"


def why_no_kernels_run(kernels: str) -> str | None:
    if not torch.cuda.is_available():
        return "no CUDA GPU was found"
    return TORCH_KERNELS if kernels == "torch" else None


def compute_dtype(device: torch.device, on_a_cpu: torch.dtype = torch.float32) -> torch.dtype:
    """bf16 on a GPU that multiplies it natively, and fp32 on an older one."""
    if device.type != "cuda":
        return on_a_cpu
    native = torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native else torch.float32


def needed_variants(shape: Shape, architecture: str) -> list[Variant]:
    variants = [
        *attention.variants(shape.query_heads, shape.kv_heads, shape.head_size, shape.head_norms),
        sampling.variant(shape.vocab_rows),
        lookup.variant(shape.width, shape.head_size),
        pointwise.variant("rms_norm", shape.width),
        pointwise.variant("swiglu", shape.mlp_width),
    ]
    products = [
        (shape.width, shape.qkv_width, {"normed": True, "biased": shape.qkv_bias}),
        (shape.attention_width, shape.width, {"residual": True}),
        (shape.width, shape.mlp_width, {"normed": True, "gated": True}),
        (shape.mlp_width, shape.width, {"residual": True}),
    ]
    card = library.card_of(architecture)
    variants += [
        linear.variant(card, fewer + 1, inputs, outputs, **fused)
        for fewer in (0, *linear.TUNED_ROWS)
        for inputs, outputs, fused in products
        if linear.beats_cublas(card, fewer + 1, inputs, outputs, **fused)
    ]
    return list(dict.fromkeys(variants))


def training_sizes(shape: Shape) -> tuple[Any, ...]:
    """What the training kernels are compiled and checked for."""
    heads = shape.query_heads, shape.kv_heads, shape.head_size
    return shape.width, shape.mlp_width, heads, shape.vocab_rows


@contextmanager
def naming_the_fallback() -> Iterator[None]:
    try:
        yield
    except KernelError as error:
        raise UserError(f"{error}. Set kernels=torch to run on plain PyTorch instead.") from error


def require_kernels(
    shape: Shape, dtype: torch.dtype = torch.bfloat16, device: torch.device | None = None
) -> None:
    """Builds the model's kernels, and checks each against fp64 once per library and card."""
    with naming_the_fallback():
        card = library.card()
        if dtype != torch.bfloat16:
            raise KernelError(f"The kernels compute in bf16, not {dtype}")
        if device is not None and device.index != torch.cuda.current_device():
            raise UserError(f"The model is on {device}: call torch.cuda.set_device for it first.")
        variants = needed_variants(shape, card.architecture)
        ensure_all_built(variants, card.architecture)
        verify([variant for variant in variants if not stamp(variant).exists()])
