"""The advantages and losses that train. docs/algorithm.md derives them.

There are B prompts with G completions each, N = B·G rows, and a cap of C new tokens. A loss takes
logprobs, old_logprobs and mask as [N, C] and advantages as [N], and returns a scalar. The mask
is true on sampled tokens, EOS included, and so not on tools' results. Below,
ρ = exp(logprobs − old_logprobs), and s(ρ) = min(ρA, clip(ρ, 1 − clip, 1 + clip_high)·A).
"""

import torch
from torch import Tensor

GRPO_EPSILON = 1e-4


def group_advantages(rewards: Tensor) -> Tensor:
    """rewards[B, G] -> each less its group's mean. NaN is no verdict: left out, it gets 0."""
    rewards = rewards.to(torch.promote_types(rewards.dtype, torch.float32))
    judged = ~rewards.isnan()
    # The mean of equal floats need not equal them. After this shift a tied group is exactly zero.
    shifted = (rewards - rewards.gather(1, judged.int().argmax(1, keepdim=True))).where(judged, 0)
    mean = shifted.sum(dim=1, keepdim=True) / judged.sum(dim=1, keepdim=True)
    return (shifted - mean).where(judged, 0)


def standardised_advantages(rewards: Tensor) -> Tensor:
    """GRPO's (Shao et al., 2024): A = (reward − mean) / standard deviation."""
    advantages, judged = group_advantages(rewards), (~rewards.isnan()).sum(dim=1, keepdim=True)
    of_the_judged = ((rewards.shape[1] - 1) / (judged.double() - 1).clamp(min=1)).sqrt().float()
    return advantages / (advantages.std(dim=1, keepdim=True) * of_the_judged + GRPO_EPSILON)


def relative_advantages(rewards: Tensor) -> Tensor:
    """MaxRL's: A = (reward − mean) / mean, which weights hard problems up. For rewards from 0."""
    mean = rewards.float().nanmean(dim=1, keepdim=True).nan_to_num()
    return group_advantages(rewards) / (mean.abs() + GRPO_EPSILON)


def clipped_surrogate(
    log_ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> Tensor:
    """PPO's s(ρ) for each token, where ρ = exp(log_ratio). The clips are equal by default."""
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    return torch.minimum(ratio * advantages, clipped * advantages)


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
    clip_high: float | None = None,
) -> Tensor:
    """Liu et al. (2025): −Σ s(ρ) / (N·C)."""
    log_ratio = _log_ratio(logprobs, old_logprobs, mask)
    surrogate = clipped_surrogate(log_ratio, advantages[:, None], clip, clip_high)
    return -(surrogate * mask).sum() / (len(logprobs) * max_tokens)


def grpo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    max_tokens: int,
    clip: float = 0.2,
    clip_high: float | None = None,
) -> Tensor:
    """Shao et al. (2024): −Σ s(ρ) / (N · the row's length)."""
    log_ratio = _log_ratio(logprobs, old_logprobs, mask)
    surrogate = clipped_surrogate(log_ratio, advantages[:, None], clip, clip_high)
    return -(surrogate * mask / (len(logprobs) * _lengths(mask))).sum()


def dapo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    max_tokens: int,
    clip: float = 0.2,
    clip_high: float | None = None,
) -> Tensor:
    """Yu et al. (2025): −Σ s(ρ) / all rows' tokens. The paper's clip_high is 0.28."""
    log_ratio = _log_ratio(logprobs, old_logprobs, mask)
    surrogate = clipped_surrogate(log_ratio, advantages[:, None], clip, clip_high)
    return -(surrogate * mask).sum() / mask.sum()


def gspo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    max_tokens: int,
    clip: float = 0.2,
    clip_high: float | None = None,
) -> Tensor:
    """Zheng et al. (2025): −Σ_rows s(geometric mean of the row's ρ) / N, with clips near 3e-4."""
    log_ratio = _log_ratio(logprobs, old_logprobs, mask).sum(dim=1, keepdim=True) / _lengths(mask)
    return -clipped_surrogate(log_ratio, advantages[:, None], clip, clip_high).mean()


def cispo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    max_tokens: int,
    clip: float = 0.2,
    clip_high: float | None = None,
) -> Tensor:
    """MiniMax (2025): −Σ min(ρ, 1 + clip_high)·A·logprob / all rows' tokens, ρ held constant."""
    ratio = _log_ratio(logprobs, old_logprobs, mask).detach().exp()
    weights = ratio.clamp(max=1 + (clip if clip_high is None else clip_high))
    return -(weights * advantages[:, None] * logprobs.where(mask.bool(), 0)).sum() / mask.sum()


def _log_ratio(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Masked before the exponential: afterwards, 0 · inf would put NaN in the gradient."""
    return torch.where(mask.bool(), logprobs - old_logprobs.detach(), 0)


def _lengths(mask: Tensor) -> Tensor:
    return mask.sum(dim=1, keepdim=True).clamp(min=1)
