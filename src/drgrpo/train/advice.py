"""Notices a run that cannot learn as it is set up, and names the setting that mends it."""

from collections.abc import Sequence
from statistics import fmean

from drgrpo.config import Config

STEPS = 5  # one step's shares are too noisy to go by
MANY_CUT_OFF = 0.2
FEW_MIXED = 0.1


def advice(metrics: Sequence[dict[str, float]], config: Config) -> dict[str, str]:
    """Warnings about the last few steps, by the metric that calls for each."""
    rows = [row for row in metrics[-STEPS:] if "mixed_share" in row]
    if not rows or len(rows) < min(STEPS, config.steps):
        return {}
    cut_off, mixed, accuracy = (
        fmean(row.get(name, 0) for row in rows)
        for name in ("cut_off_share", "mixed_share", "accuracy")
    )
    warnings = {}
    if cut_off > MANY_CUT_OFF:
        warnings["cut_off_share"] = (
            f"{cut_off:.0%} of completions are cut off at {config.rollout.max_new_tokens} tokens: "
            "raise rollout.max_new_tokens, or ask for shorter answers in prompt.template."
        )
    if mixed < FEW_MIXED:
        remedy = "other" if "accuracy" not in rows[-1] else "harder" if accuracy > 0.5 else "easier"
        warnings["mixed_share"] = (
            f"{1 - mixed:.0%} of groups tie, and a tied group teaches nothing: raise "
            f"rollout.group_size, rollout.revisit or rollout.temperature, or use {remedy} problems."
        )
    return warnings
