"""Calls the advantage and the loss, ours or a user's, on the rows of every rank at once.

So a loss may divide by whatever it likes: it never sees a micro-batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from drgrpo import objective, ranks
from drgrpo.config.update import UpdateConfig
from drgrpo.errors import UserError
from drgrpo.rewards.loading import FAILURES, describe_error, load_function, users_folder

Function = Callable[..., Tensor]
LOSSES: dict[str, Function] = {
    "dr_grpo": objective.dr_grpo_loss,
    "grpo": objective.grpo_loss,
    "dapo": objective.dapo_loss,
    "gspo": objective.gspo_loss,
    "cispo": objective.cispo_loss,
}
ADVANTAGES: dict[str, Function] = {
    "none": objective.group_advantages,
    "std": objective.standardised_advantages,
    "mean": objective.relative_advantages,
}


class Objective:
    def __init__(
        self, config: UpdateConfig, loss: Function | None = None, advantage: Function | None = None
    ) -> None:
        """`loss` and `advantage` take the place of those that the config names."""
        self.config = config
        self.loss = loss or LOSSES.get(config.loss) or load_function(config.loss, "update.loss")
        self.is_ours = self.loss in LOSSES.values()
        usual = "std" if self.is_ours and self.loss is not objective.dr_grpo_loss else "none"
        name = config.advantage or usual
        self.advantage = (
            advantage or ADVANTAGES.get(name) or load_function(name, "update.advantage")
        )

    def advantages(self, rewards: Tensor) -> Tensor:
        """This rank's rewards[B, G] -> its advantages[N]."""
        rewards = given = ranks.concatenate(rewards)
        if self.advantage not in ADVANTAGES.values():  # which know that NaN is no verdict
            given = rewards.where(~rewards.isnan(), rewards.nanmean(1, keepdim=True).nan_to_num())
        found = _checked("advantage", self.advantage, rewards.shape, given).detach().to(rewards)
        return ranks.share(found.where(~rewards.isnan(), 0)).flatten()

    def shares(self, mask: Tensor) -> Tensor:
        """Each token's slope at an advantage of 1. For a user's loss, those of Dr. GRPO's."""
        ours = (
            self if self.is_ours else Objective(self.config, objective.dr_grpo_loss, self.advantage)
        )
        zeros = torch.zeros_like(mask, dtype=torch.float32)
        return -ours.slopes(zeros, zeros, zeros[:, 0] + 1, mask)

    def slopes(self, logprobs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        """The loss's gradient for this rank's logprobs[N, C]."""
        # Copies, so that a function which edits its arguments harms nothing.
        leaf, *others = (ranks.concatenate(x).clone() for x in (logprobs, old, advantages, mask))
        high = {"clip_high": self.config.clip_high} if self.config.clip_high else {}
        with torch.enable_grad():
            arguments = leaf.requires_grad_().clone(), *others, mask.shape[1], self.config.clip
            loss = _checked("loss", self.loss, torch.Size(), *arguments, **high)
        if not loss.requires_grad:
            raise _fault("loss", self.loss, "does not depend on `logprobs`, so it has no gradient")
        try:
            (slopes,) = torch.autograd.grad(loss, leaf)
        except RuntimeError as error:
            raise _fault("loss", self.loss, f"has no gradient: {describe_error(error)}") from error
        slopes = slopes.where(ranks.concatenate(mask), 0)
        if not slopes.isfinite().all():
            raise _fault("loss", self.loss, "has a gradient that is NaN or infinite")
        return ranks.share(slopes)


def call(kind: str, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Names the function if it fails."""
    try:
        with users_folder():
            return function(*arguments, **named)
    except torch.OutOfMemoryError:
        raise
    except FAILURES as error:
        raise _fault(kind, function, f"raised {describe_error(error)}") from error


def _checked(
    kind: str, function: Function, shape: torch.Size, *arguments: Any, **named: Any
) -> Tensor:
    value = call(kind, function, *arguments, **named)
    if not (isinstance(value, Tensor) and value.shape == shape):
        found = (
            f"shape {list(value.shape)}"
            if isinstance(value, Tensor)
            else f"a {type(value).__name__}"
        )
        raise _fault(kind, function, f"returned {found}, not a tensor of shape {list(shape)}")
    if not value.isfinite().all():
        raise _fault(kind, function, "returned NaN or infinity")
    return value


def _fault(kind: str, function: Function, what: str) -> UserError:
    named = getattr(function, "func", function)  # through functools.partial
    return UserError(f"the {kind} function {getattr(named, '__name__', named)} {what}")
