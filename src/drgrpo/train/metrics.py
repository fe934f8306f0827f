"""What a step's episodes say about the run."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from drgrpo.config.reward import RewardConfig
from drgrpo.episodes.episode import Episode, means

SAMPLES = 8


def mixed_groups(episodes: Sequence[Episode], group_size: int) -> list[bool]:
    groups = (episodes[start : start + group_size] for start in range(0, len(episodes), group_size))
    return [len({e.reward for e in group if not math.isnan(e.reward)}) > 1 for group in groups]


def summarise(
    episodes: Sequence[Episode], mixed: Sequence[bool], seconds: float, config: RewardConfig
) -> dict[str, float]:
    """Leaves out a mean over nothing, such as the length of right answers when there are none."""

    def measure(episode: Episode) -> dict[str, float | None]:
        correct = episode.right and (episode.finished or config.cut_off is None)
        return {
            "reward": episode.reward,
            "accuracy": correct,
            "length": episode.tokens,
            "length_right" if correct else "length_wrong": None
            if correct is None
            else episode.tokens,
            "cut_off_share": not episode.finished,
            **episode.counts,
        } | {f"reward/{name}": value for name, value in (episode.parts | episode.logged).items()}

    metrics = means(map(measure, episodes)) | {"mixed_share": sum(mixed) / len(mixed)}
    metrics["tokens_per_second"] = sum(episode.tokens for episode in episodes) / seconds
    if torch.cuda.is_available():
        metrics["peak_memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
    return metrics


def samples(episodes: Sequence[Episode], group_size: int, step: int) -> list[dict[str, Any]]:
    """The first completion of each of the first few groups: picked by place, never by merit."""
    return [{"step": step} | e.transcript() | e.rewards() for e in episodes[::group_size][:SAMPLES]]
