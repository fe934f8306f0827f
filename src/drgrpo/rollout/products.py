"""The two halves of a layer around its attention, for a decode step and for prefill."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from drgrpo.model.decoder import Layer
from drgrpo.model.shape import Shape
from drgrpo.rollout.backend import fuses_products
from drgrpo_kernels import linear, pointwise

# With more rows cuBLAS is faster, as it overlaps its waves of blocks. A fused norm offsets that.
MOST_RESIDUAL_ROWS = linear.TUNED_ROWS[-1]
MOST_NORMED_ROWS = 2 * MOST_RESIDUAL_ROWS


class Products:
    """Fused, a layer is five launches, each fetching its weights while those before it compute.

    That is safe after any plain launch, which waits for whatever wrote the weights.
    """

    def __init__(self, shape: Shape, cute: bool) -> None:
        self._eps = shape.norm_eps
        self._fuses = cute and fuses_products(shape)
        self._fused = partial(linear.fused_linear, eps=self._eps, overlap=True)
        self._norm = pointwise.rms_norm if cute else pointwise.rms_norm_reference
        self._swiglu = pointwise.swiglu if cute else pointwise.swiglu_reference

    def before_attention(self, x: Tensor, layer: Layer) -> Tensor:
        if self._fuses and len(x) <= MOST_NORMED_ROWS:
            qkv = self._fused(x, layer.qkv, norm=layer.attention_norm, bias=layer.qkv_bias)
        else:
            qkv = F.linear(self.norm(x, layer.attention_norm), layer.qkv, layer.qkv_bias)
        return layer.normalise_heads(qkv)

    def after_attention(self, x: Tensor, attended: Tensor, layer: Layer) -> Tensor:
        """May overwrite x."""
        x = self._add_product(x, attended, layer.out)
        if self._fuses and len(x) <= MOST_NORMED_ROWS:
            hidden = self._fused(x, layer.gate_up, norm=layer.mlp_norm, gated=True)
        else:
            hidden = self._swiglu(F.linear(self.norm(x, layer.mlp_norm), layer.gate_up))
        return self._add_product(x, hidden, layer.down)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._norm(x, weight, self._eps)

    def _add_product(self, x: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        if self._fuses and len(x) <= MOST_RESIDUAL_ROWS:
            return self._fused(inputs, weight, residual=x)
        return x.addmm_(inputs, weight.T)
