"""One micro-batch through the decoder and back, up to the hidden states that score its targets.

AutogradPass is the plain form, for a CPU and for kernels=torch. FusedPass is the same mathematics
on hand-written layers.
"""

from typing import Any

import torch
from torch import Tensor

from drgrpo.model.decoder import Decoder
from drgrpo.model.packing import Packed
from drgrpo.update.layers import Layers
from drgrpo.update.weights import Weights


class AutogradPass:
    def __init__(self, decoder: Decoder, packed: Packed, weights: Weights | None = None) -> None:
        """Without `weights`, which take the gradient, nothing is kept for going back."""
        self._decoder, self._weights = decoder, weights
        with torch.set_grad_enabled(weights is not None):
            # Plain indexing adds its gradient in no fixed order on a CPU; index_select does.
            self.hidden = decoder(packed).index_select(0, packed.predictors)

    def add_product(self, weight: Tensor, d_out: Tensor, x: Tensor) -> None:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad.addmm_(d_out.T, x)

    def backward(self, d_hidden: Tensor) -> None:
        assert self._weights is not None
        self.hidden.backward(d_hidden)
        for weight in self._decoder.parameters():
            if weight.grad is not None:
                self._weights.add(weight, weight.grad)
                weight.grad = None


class FusedPass:
    def __init__(
        self, ops: Any, decoder: Decoder, packed: Packed, weights: Weights | None = None
    ) -> None:
        self._embedding, self._packed, self._weights = decoder.embedding, packed, weights
        self._layers = Layers(ops, decoder, packed, weights)
        self.hidden = self._layers.forward().index_select(0, packed.predictors)

    def add_product(self, weight: Tensor, d_out: Tensor, x: Tensor) -> None:
        assert self._weights is not None
        self._weights.add_product(weight, d_out, x)

    def backward(self, d_hidden: Tensor) -> None:
        assert self._weights is not None
        dx = self._layers.backward(self._by_token(d_hidden))
        if self._embedding.requires_grad:
            self._weights.add_rows(self._embedding, self._packed.tokens, dx)

    def _by_token(self, d_hidden: Tensor) -> Tensor:
        """A sum, because a prompt's last token scores the first of every completion."""
        wide = d_hidden.to(torch.promote_types(d_hidden.dtype, torch.float32))
        total = wide.new_zeros(len(self._packed.tokens), wide.shape[1])
        total.index_put_((self._packed.predictors,), wide, accumulate=True)
        return total.to(d_hidden.dtype)


Pass = AutogradPass | FusedPass
