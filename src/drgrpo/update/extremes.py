"""Narrows each group to its best and worst completions, as in PODS.

Sampling a token costs less than training on it, and a group's extremes carry most of its signal.
"""

import torch
from torch import Tensor

from drgrpo.rollout import Rollout


def keep_extremes(
    prompts: list[list[int]], rollout: Rollout, rewards: Tensor, count: int | None
) -> tuple[list[list[int]], Rollout, Tensor]:
    """rewards[B, G] -> [B, 2·count], with their rows. Ties go by place, never by length.

    There is a prompt for each group, or for each row.
    """
    groups, group_size = rewards.shape
    if count is None or 2 * count >= group_size:
        return prompts, rollout, rewards
    ranked = rewards.argsort(dim=1, stable=True)  # NaN, which is no verdict, comes last
    judged = (~rewards.isnan()).sum(dim=1, keepdim=True).clamp(min=2 * count)
    best = ranked.gather(1, judged - count + torch.arange(count))
    members = torch.cat([ranked[:, :count], best], dim=1)
    rows = (members + group_size * torch.arange(groups)[:, None]).flatten()
    kept = {name: table[rows] for name, table in vars(rollout).items() if table is not None}
    if len(prompts) > groups:
        prompts = [prompts[row] for row in rows.tolist()]
    return prompts, Rollout(**kept), rewards.gather(1, members)
