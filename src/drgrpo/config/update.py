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
    """What reward − mean is divided by: `none`, `std` or `mean`; or your own `file.py:name`.

    Null means `none` for `dr_grpo` and for your own loss, and `std` for the other losses.
    """
    extremes: PositiveInt | None = None
    """Trains only on this many of each group's best completions, and as many of its worst."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`adamw`, or `muon` for the layers' matrices. Adapters and other weights always get AdamW."""
    learning_rate: PositiveFloat = 2e-6
    """The learning rate. With LoRA, the default is ten times higher."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay. It applies to every trained weight."""
    schedule: Literal["constant", "linear"] = "constant"
    """`constant`, or `linear`, which falls evenly toward 0 over `steps`."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps at the start over which the learning rate rises."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's betas. The first is also Muon's momentum."""
    epochs: Annotated[int, Field(gt=0, le=1000)] = 1
    """Passes over each rollout."""
    minibatches: Annotated[int, Field(gt=0, le=65_536)] = 1
    """Optimiser steps in each pass. The groups are divided among them."""
    clip: PositiveFloat = 0.2
    """How far a token's probability ratio may move from 1 before it is clipped."""
    clip_high: PositiveFloat | None = None
    """A separate limit for ratios above 1. Null means the same as `clip`."""
    kl: NonNegativeFloat = 0.0
    """The weight of the k3 KL penalty against the start model."""
    entropy_bonus: NonNegativeFloat = 0.0
    """The weight of a token's mean entropy, subtracted from the loss."""
    entropy_target: PositiveFloat | None = None
    """The bonus fades to 0 as entropy rises to this many nats, so it cannot run away."""
    gradient_clip: PositiveFloat = 1.0
    """A gradient with a larger norm is scaled down to this."""
    importance_cap: PositiveFloat | None = None
    """If set, weights each token by the trainer's probability over the sampler's, up to this."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in a micro-batch. It changes only rounding, and is lowered to what fits."""
    lora_rank: Annotated[int, Field(gt=0, le=1024)] | None = None
    """Trains adapters of this rank on every linear layer of the blocks."""
    lora_alpha: PositiveFloat = 32.0
    """Adapters are scaled by this divided by the rank."""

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
