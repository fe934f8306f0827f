"""The Dr. GRPO objective of Liu et al., "Understanding R1-Zero-Like Training" (2025).

For B prompts with G completions each (N = B·G rows) and a cap of C new tokens:

    A    = reward − mean of its group
    loss = −Σ mask · min(ρA, clip(ρ, 1−ε, 1+ε)A) / (N·C)

docs/algorithm.md derives it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

GRPO_EPSILON = 1e-4


def completion_mask(tokens: Tensor, eos_ids: Sequence[int] | int) -> Tensor:
    """tokens[N, C] -> bool[N, C], true up to and including each row's first EOS."""
    is_eos = torch.isin(tokens, torch.as_tensor(eos_ids, dtype=tokens.dtype, device=tokens.device))
    return is_eos.cumsum(dim=1) - is_eos.long() == 0


def group_advantages(rewards: Tensor) -> Tensor:
    """rewards[B, G] -> each reward less the mean of its group."""
    rewards = rewards.to(torch.promote_types(rewards.dtype, torch.float32))
    # The mean of equal floats need not equal them. After this shift a tied group is exactly zero.
    shifted = rewards - rewards[:, :1]
    return shifted - shifted.mean(dim=1, keepdim=True)


def standardised_advantages(rewards: Tensor) -> Tensor:
    """Original GRPO's advantages, which are also divided by the group's standard deviation."""
    advantages = group_advantages(rewards)
    return advantages / (advantages.std(dim=1, keepdim=True) + GRPO_EPSILON)


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's min(ρA, clip(ρ, 1−ε, 1+ε)A) for each token, where ρ = exp(log_ratio)."""
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def k3_divergence(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimate of KL(policy ‖ reference) for each token. It is never negative."""
    log_ratio = reference_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


def dr_grpo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    max_tokens: int,
    clip: float = 0.2,
) -> Tensor:
    """logprobs, old_logprobs and mask are [N, C]; advantages is [N]. Returns a scalar."""
    mask = mask.bool()
    # Masked before the exponential: afterwards, 0 · inf would put NaN in the gradient.
    log_ratio = torch.where(mask, logprobs - old_logprobs.detach(), 0)
    surrogate = clipped_surrogate(log_ratio, advantages[:, None], clip)
    return -(surrogate * mask).sum() / (len(logprobs) * max_tokens)
