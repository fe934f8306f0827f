"""Settings of the update: the objective, the optimiser and what is trained."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from drgrpo.config.section import Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class UpdateConfig(Section):
    loss: Literal["dr_grpo", "grpo"] = "dr_grpo"
    learning_rate: PositiveFloat = 2e-6
    schedule: Literal["constant", "linear"] = "constant"
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    epochs: PositiveInt = 1
    minibatches: PositiveInt = 1
    clip: PositiveFloat = 0.2
    kl: NonNegativeFloat = 0.0
    gradient_clip: PositiveFloat = 1.0
    importance_cap: PositiveFloat | None = None
    micro_batch_tokens: PositiveInt | None = None
