"""How tokens are drawn. A checkpoint's own generation settings never apply."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from drgrpo.errors import UserError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"`temperature` must be 0 (greedy) or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"`top_k` must be at least 1, or None, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"`top_p` must be above 0 and at most 1, not {self.top_p}.")

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k is not None or self.top_p < 1)

    def cutoffs(self, logits: Tensor) -> Tensor:
        """For logits[N, V], each row's lowest logit that top-k and then top-p let through."""
        if self.top_k is None or self.top_k >= logits.shape[1]:
            ranked = logits.sort(descending=True).values.float()
        else:
            ranked = logits.topk(self.top_k).values.float()
        if self.top_p == 1:
            return ranked[:, -1].contiguous()
        reached = torch.softmax(ranked / self.temperature, 1).cumsum(1)[:, :-1]
        return ranked.gather(1, (reached < self.top_p).sum(1, keepdim=True))[:, 0]
