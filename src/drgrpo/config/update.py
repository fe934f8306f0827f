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
    advantage: str | None = None  # by default, that of the loss's paper
    extremes: PositiveInt | None = None
    learning_rate: PositiveFloat = 2e-6
    schedule: Literal["constant", "linear"] = "constant"
    warmup_steps: NonNegativeInt = 0
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    epochs: Annotated[int, Field(gt=0, le=1000)] = 1
    minibatches: Annotated[int, Field(gt=0, le=65_536)] = 1
    clip: PositiveFloat = 0.2
    clip_high: PositiveFloat | None = None
    kl: NonNegativeFloat = 0.0
    entropy_bonus: NonNegativeFloat = 0.0
    gradient_clip: PositiveFloat = 1.0
    importance_cap: PositiveFloat | None = None
    micro_batch_tokens: PositiveInt | None = None
    lora_rank: Annotated[int, Field(gt=0, le=1024)] | None = None
    lora_alpha: PositiveFloat = 32.0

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
