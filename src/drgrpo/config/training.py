"""Settings of the training loop, and of the evaluation after it."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from drgrpo.config.section import Section

Share = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class RolloutConfig(Section):
    prompts: PositiveInt = 32
    group_size: Annotated[int, Field(ge=2)] = 16
    max_new_tokens: PositiveInt = 384
    temperature: PositiveFloat = 1.0
    top_k: PositiveInt | None = None
    top_p: Share = 1.0
    revisit: Annotated[float, Field(ge=0, lt=1)] = 0.0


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


class TrainConfig(Section):
    validate_every: PositiveInt = 25
    checkpoint_every: PositiveInt = 100
    keep_checkpoints: PositiveInt = 2
    resume_after_upgrade: bool = False
    max_minutes: PositiveFloat | None = None


class EvaluationConfig(Section):
    max_new_tokens: PositiveInt = 512
    pass_at: tuple[PositiveInt, ...] = ()
    pass_at_temperature: PositiveFloat = 1.0
