"""What training changes: fp32 tensors with one flat gradient, and the packed policy made from them.

The masters are fp32 because bf16 would round away an update of 1e-6. The policy, in bf16 on a GPU,
runs the passes and the rollouts alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from drgrpo.model.decoder import Decoder
from drgrpo.model.files import WEIGHTS
from drgrpo.model.saving import save_model


class Weights(ABC):
    FOLDER = "model"  # where a finished run keeps what `save` writes

    model: Any  # the transformers model
    policy: Decoder  # only its weights that require a gradient are given one
    reference: Decoder | None  # the start model, where the KL penalty needs it
    trained: dict[str, Tensor]
    gradient: Tensor  # every .grad is a view of this, so ranks add theirs in one call

    @abstractmethod
    def refresh(self) -> None:
        """Brings the policy up to date with the trained tensors."""

    @abstractmethod
    def add(self, weight: Tensor, gradient: Tensor) -> None:
        """Takes a gradient of one of the policy's weights."""

    @abstractmethod
    def add_product(self, weight: Tensor, d_out: Tensor, x: Tensor) -> None:
        """The same for the gradient d_outᵀ · x, which is never formed by itself."""

    def add_rows(self, weight: Tensor, rows: Tensor, gradient: Tensor) -> None:
        """The same for some rows of the embedding, where that is trained."""
        raise NotImplementedError

    @abstractmethod
    def save(self, tokenizer: Any, folder: Path) -> None:
        """Writes the trained tensors as a folder that `model` can name."""

    @abstractmethod
    def load(self, folder: Path) -> None:
        """The reverse, in place."""

    def whole(self) -> dict[str, Tensor]:
        """The trained model's fp32 weights, by transformers' names."""
        return self.trained

    @torch.no_grad()
    def set(self, tensor_named: Callable[[str], Tensor]) -> None:
        for name, tensor in self.trained.items():
            tensor.copy_(tensor_named(name))
        self.refresh()


class FullWeights(Weights):
    """Trains `model` itself, in place."""

    def __init__(self, model: Any, dtype: torch.dtype, with_reference: bool = False) -> None:
        self.model, self.policy = model, Decoder(model, dtype)
        self.reference = Decoder(model, dtype) if with_reference else None
        self.trained = dict(model.named_parameters())
        packed = list(self.policy.parameters())
        sizes = [weight.numel() for weight in packed]
        self.gradient = torch.zeros(sum(sizes), dtype=model.dtype, device=model.device)
        parts = zip(packed, self.gradient.split(sizes), strict=True)
        self._sums: dict[Tensor, Tensor] = {weight: part.view_as(weight) for weight, part in parts}
        for name, (weight, rows) in self.policy.places.items():
            self.trained[name].grad = self._sums[weight][rows]

    def refresh(self) -> None:
        self.policy.load(self.model)

    def add(self, weight: Tensor, gradient: Tensor) -> None:
        self._sums[weight].add_(gradient)

    def add_product(self, weight: Tensor, d_out: Tensor, x: Tensor) -> None:
        add_product_(self._sums[weight].view(-1, x.shape[1]), d_out.T, x)

    def add_rows(self, weight: Tensor, rows: Tensor, gradient: Tensor) -> None:
        """Unlike index_add_, this adds in a fixed order."""
        total = self._sums[weight]
        total.index_put_((rows,), gradient.to(total.dtype), accumulate=True)

    def save(self, tokenizer: Any, folder: Path) -> None:
        save_model(self.model, tokenizer, folder)

    def load(self, folder: Path) -> None:
        with safe_open(folder / WEIGHTS, "pt") as saved:
            self.set(saved.get_tensor)


def is_layer_matrix(name: str, weight: Tensor) -> bool:
    return ".layers." in name and weight.ndim == 2


def add_product_(total: Tensor, a: Tensor, b: Tensor, scale: float = 1) -> None:
    """cuBLAS adds its fp32 sums straight to an fp32 total."""
    if total.dtype == a.dtype:
        total.addmm_(a, b, alpha=scale)
    else:
        torch.addmm(total, a, b, total.dtype, alpha=scale, out=total)
