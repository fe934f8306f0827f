"""The two halves of a layer around its attention, for a decode step and for prefill."""

import torch.nn.functional as F
from torch import Tensor

from drgrpo.model.decoder import Layer
from drgrpo.model.shape import Shape
from drgrpo_kernels import library, linear, pointwise


class Products:
    """Fused, a layer is five launches, and Hopper fetches weights while earlier ones compute.

    That is safe after any plain launch, which waits for whatever wrote the weights.
    """

    def __init__(self, shape: Shape, cute: bool) -> None:
        self._eps = shape.norm_eps
        self._card = library.card() if cute else None
        self._norm = pointwise.rms_norm if cute else pointwise.rms_norm_reference
        self._swiglu = pointwise.swiglu if cute else pointwise.swiglu_reference

    def before_attention(self, x: Tensor, layer: Layer) -> Tensor:
        """The heads are not yet normalised or rotated."""
        return self._normed_product(x, layer.attention_norm, layer.qkv, layer.qkv_bias)

    def after_attention(self, x: Tensor, attended: Tensor, layer: Layer) -> Tensor:
        """May overwrite x."""
        x = self._add_product(x, attended, layer.out)
        hidden = self._normed_product(x, layer.mlp_norm, layer.gate_up, None, gated=True)
        return self._add_product(x, hidden, layer.down)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._norm(x, weight, self._eps)

    def _normed_product(
        self, x: Tensor, norm: Tensor, weight: Tensor, bias: Tensor | None, gated: bool = False
    ) -> Tensor:
        outputs = len(weight) // (1 + gated)
        if self._fuses(x, outputs, normed=True, biased=bias is not None, gated=gated):
            return linear.fused_linear(x, weight, norm, bias, None, self._eps, gated, overlap=True)
        y = F.linear(self.norm(x, norm), weight, bias)
        return self._swiglu(y) if gated else y

    def _add_product(self, x: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        if self._fuses(inputs, len(weight), residual=True):
            return linear.fused_linear(inputs, weight, residual=x, overlap=True)
        return x.addmm_(inputs, weight.T)

    def _fuses(self, x: Tensor, outputs: int, **fused: bool) -> bool:
        card = self._card
        return card is not None and linear.beats_cublas(card, *x.shape, outputs, **fused)
