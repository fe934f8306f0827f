"""AdamW for every trained weight, or Muon for the layers' matrices and AdamW for the rest."""

from collections.abc import Mapping

import torch
from torch import Tensor

from drgrpo.config.update import UpdateConfig
from drgrpo.update.weights import is_layer_matrix

# PyTorch sizes Muon's step at a fifth of its rate. With this, a weight moves by about our rate.
MUON_FACTOR = 5


class Optimizer(torch.optim.AdamW):
    """Muon follows this one's rate and keeps its state here, so callers see one optimiser."""

    def __init__(self, trained: Mapping[str, Tensor], config: UpdateConfig) -> None:
        by_muon = config.optimizer == "muon" and not config.lora_rank
        matrices = {n: w for n, w in trained.items() if by_muon and is_layer_matrix(n, w)}
        super().__init__(
            [weight for name, weight in trained.items() if name not in matrices],
            config.learning_rate,
            config.betas,
            weight_decay=config.weight_decay,
            fused=True,
        )
        self.muon = torch.optim.Muon(
            [{"params": list(matrices.values())}],
            weight_decay=config.weight_decay / MUON_FACTOR,
            momentum=config.betas[0],
            adjust_lr_fn="match_rms_adamw",
        )
        self.muon.state = self.state

    def allocate(self) -> None:
        """Makes now whatever state the first step would make."""
        for weight in self.param_groups[0]["params"]:
            if not (state := self.state[weight]):
                state["step"] = weight.new_zeros((), dtype=torch.float32)
                state |= {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        for weight in self.muon.param_groups[0]["params"]:
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)

    def step(self) -> None:  # type: ignore[override]
        super().step()
        group = self.muon.param_groups[0]
        # Muon's step has one size, so with no gradient it would follow old momentum at full pace.
        if any(matrix.grad.any() for matrix in group["params"]):
            group["lr"] = MUON_FACTOR * self.param_groups[0]["lr"]
            self.muon.step()
