"""Settings of the update: the objective, the optimiser and what is trained."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from drgrpo.config.section import Section

Beta = Annotated[float, Field(ge=0, lt=1)]
LOSSES = ("dr_grpo", "grpo", "dapo", "gspo", "cispo")
DIVISORS = ("none", "std", "mean")
LORA_RATE_FACTOR = 10


class UpdateConfig(Section):
    loss: str = "dr_grpo"
    """`dr_grpo`, `grpo`, `dapo`, `gspo`, `cispo`, or your own as `file.py:name`."""
    advantage: str | None = None
    """Divides reward − mean by `none`, `std` or `mean`; or your own. Null follows the loss."""
    extremes: PositiveInt | None = None
    """Trains only on this many of each group's best completions, and as many of its worst."""
    learning_rate: PositiveFloat = 2e-6
    """Of AdamW. With LoRA, the default is ten times higher."""
    weight_decay: NonNegativeFloat = 0.0
    """Of AdamW, on every trained weight."""
    schedule: Literal["constant", "linear"] = "constant"
    """`constant`, or `linear`, which falls evenly toward 0 over `steps`."""
    warmup_steps: NonNegativeInt = 0
    """The first steps, over which the rate rises evenly to the schedule's."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """Of AdamW."""
    epochs: Annotated[int, Field(gt=0, le=1000)] = 1
    """Passes over each rollout."""
    minibatches: Annotated[int, Field(gt=0, le=65_536)] = 1
    """Optimiser steps in each pass, each on its own groups."""
    clip: PositiveFloat = 0.2
    """How far a token's probability ratio may move from 1 before it is clipped."""
    clip_high: PositiveFloat | None = None
    """The same above 1, if it is to differ."""
    kl: NonNegativeFloat = 0.0
    """The weight of the k3 KL penalty against the start model."""
    entropy_bonus: NonNegativeFloat = 0.0
    """The weight of a token's mean entropy, subtracted from the loss."""
    entropy_target: PositiveFloat | None = None
    """The bonus fades to 0 as entropy rises to this many nats, so it cannot run away."""
    gradient_clip: PositiveFloat = 1.0
    """The largest gradient norm that is applied."""
    importance_cap: PositiveFloat | None = None
    """Weights tokens by the trainer's probability over the sampler's, up to this."""
    micro_batch_tokens: PositiveInt | None = None
    """The most in one pass, which changes only rounding. It is lowered to what fits the card."""
    lora_rank: Annotated[int, Field(gt=0, le=1024)] | None = None
    """Trains adapters of this rank on every linear layer of the blocks."""
    lora_alpha: PositiveFloat = 32.0
    """Adapters are scaled by this over the rank."""

    @field_validator("*", mode="before")
    @classmethod
    def _is_no_switch(cls, value: Any) -> Any:
        if value is True:  # or `kl: on` would be a weight of 1
            raise ValueError("this is not a switch, so give it a value")
        return value

    @field_validator("loss", "advantage")
    @classmethod
    def _is_ours_or_a_function(cls, name: str | None, field: ValidationInfo) -> str | None:
        ours = LOSSES if field.field_name == "loss" else DIVISORS
        if name is not None and name not in ours and not re.fullmatch(r".+:\w+", name):
            raise ValueError(f"choose one of {', '.join(ours)}, or name a function as mine.py:name")
        return name
