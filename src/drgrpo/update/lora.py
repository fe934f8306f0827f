"""LoRA: each linear layer of the blocks is its frozen base plus (alpha / rank) · B A.

The policy holds the sum, so the passes and the rollouts cost what they do for a whole model. It is
made from the start model each time, so rounding never builds up. That is also the KL reference, so
where training starts from an adapter, the policy adds only the change since then.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from drgrpo.errors import UserError
from drgrpo.model.adapter import ADAPTER_WEIGHTS, PREFIX, Adapter, Factors, write_adapter
from drgrpo.model.decoder import Decoder
from drgrpo.model.saving import save_chat_settings
from drgrpo.update.weights import Weights, add_product_, is_layer_matrix


class LoraWeights(Weights):
    FOLDER = "adapter"

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        device: torch.device,
        rank: int,
        alpha: float,
        seed: int,
    ) -> None:
        """`model` is the base. It is only read, and may stay on the CPU."""
        self.model, self.scale = model, alpha / rank
        self.base_name: tuple[str, str | None] = model.name_or_path, None  # with its revision
        self.reference = self._start = Decoder(model, dtype, device).requires_grad_(False)
        self.policy = Decoder(model, dtype, device).requires_grad_(False)
        self._modules: dict[Tensor, list[tuple[str, slice]]] = {}
        self._first_factors: dict[str, tuple[Tensor, Tensor]] = {}  # A and -B of the start model
        shapes: dict[str, tuple[int, int]] = {}
        for name, (weight, rows) in self.policy.places.items():
            if is_layer_matrix(name, weight):
                module, (outputs, inputs) = name.removesuffix(".weight"), weight[rows].shape
                self._modules.setdefault(weight.requires_grad_(), []).append((module, rows))
                shapes |= {f"{module}.lora_A": (rank, inputs), f"{module}.lora_B": (outputs, rank)}
        for ours, start in zip(self.policy.parameters(), self._start.parameters(), strict=True):
            if not ours.requires_grad:
                ours.data = start.data
        del self.policy.views  # which would keep the memory that this frees

        sizes = [rows * columns for rows, columns in shapes.values()]

        def named(flat: Tensor) -> dict[str, Tensor]:
            parts = zip(shapes.items(), flat.split(sizes), strict=True)
            return {name: part.view(shape) for (name, shape), part in parts}

        self._masters = torch.zeros(sum(sizes), device=device)
        self._rounded, self.gradient = self._masters.to(dtype, copy=True), self._masters.clone()
        self.trained, self._factors = named(self._masters), named(self._rounded)
        self._sums, generator = named(self.gradient), torch.Generator().manual_seed(seed)
        for name, factor in self.trained.items():
            factor.grad = self._sums[name]
            if name.endswith("A"):  # as PEFT starts it. B starts at 0, so the model is the base.
                bound = factor.shape[1] ** -0.5
                factor.copy_(torch.empty(factor.shape).uniform_(-bound, bound, generator=generator))

    @torch.no_grad()
    def start_from(self, adapter: dict[str, Factors]) -> None:
        for module, (a, b, scale) in adapter.items():
            ours = [self.trained.get(f"{module}.lora_{part}") for part in "AB"]
            if (
                ours[0] is None
                or ours[1] is None
                or (a.shape, b.shape) != (ours[0].shape, ours[1].shape)
            ):
                raise UserError(
                    f"The adapter's {module} has rank {len(a)}, or does not fit its base: set "
                    f"update.lora_rank to {len(a)}, or to null to train the whole merged model."
                )
            ours[0].copy_(a)
            ours[1].copy_(b * (scale / self.scale))
            base, start = (
                self.model.get_parameter(f"{module}.weight"),
                self._start.views[f"{module}.weight"],
            )
            start.copy_(torch.addmm(base.float().cpu(), b, a, alpha=scale))
            self._first_factors[module] = ours[0].to(start, copy=True), -ours[1].to(start)
        self.refresh()

    def _adapter(self) -> dict[str, Factors]:
        modules = (module for parts in self._modules.values() for module, _ in parts)
        return {each: Factors(*_pair(self.trained, each), self.scale) for each in modules}

    @torch.no_grad()
    def refresh(self) -> None:
        self._rounded.copy_(self._masters)
        for weight, modules in self._modules.items():
            for module, rows in modules:
                a, b = _pair(self._factors, module)
                if first := self._first_factors.get(module):
                    a, b = torch.cat([a, first[0]]), torch.cat([b, first[1]], 1)
                start = self._start.views[f"{module}.weight"]
                torch.addmm(start, b, a, alpha=self.scale, out=weight[rows])

    def add(self, weight: Tensor, gradient: Tensor) -> None:
        for module, rows in self._modules[weight]:
            (a, b), (d_a, d_b) = _pair(self._factors, module), _pair(self._sums, module)
            d_a.add_(b.T @ gradient[rows], alpha=self.scale)
            d_b.add_(gradient[rows] @ a.T, alpha=self.scale)

    def add_product(self, weight: Tensor, d_out: Tensor, x: Tensor) -> None:
        for module, rows in self._modules[weight]:
            (a, b), (d_a, d_b) = _pair(self._factors, module), _pair(self._sums, module)
            add_product_(d_a, (d_out[:, rows] @ b).T, x, self.scale)
            add_product_(d_b, d_out[:, rows].T, x @ a.T, self.scale)

    def save(self, tokenizer: Any, folder: Path) -> None:
        write_adapter(Adapter(*self.base_name, self._adapter()), folder)
        save_chat_settings(self.model, tokenizer, folder)

    def load(self, folder: Path) -> None:
        with safe_open(folder / ADAPTER_WEIGHTS, "pt") as saved:
            self.set(lambda name: saved.get_tensor(f"{PREFIX}{name}.weight"))

    def whole(self) -> dict[str, Tensor]:
        merged = {name: weight.detach().float() for name, weight in self.model.named_parameters()}
        for module, (a, b, scale) in self._adapter().items():
            base = merged[f"{module}.weight"]
            merged[f"{module}.weight"] = base + (scale * b @ a).to(base.device)
        return merged


def _pair(tensors: dict[str, Tensor], module: str) -> tuple[Tensor, Tensor]:
    return tensors[f"{module}.lora_A"], tensors[f"{module}.lora_B"]
