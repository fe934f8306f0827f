"""Settings of the training loop, and of the evaluation after it."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from drgrpo.config.section import Section

MOST_ROWS = 65_536  # completions in a step
MOST_TOKENS = 2**27  # their tokens at the cap: each takes some 40 bytes in a step's tables
Tokens = Annotated[int, Field(gt=0, le=131_072)]
Samples = Annotated[int, Field(gt=0, le=4096)]
Share = Annotated[float, Field(gt=0, le=1)]


class RolloutConfig(Section):
    prompts: Annotated[int, Field(gt=0, le=MOST_ROWS)] = 32
    group_size: Annotated[int, Field(ge=2, le=4096)] = 16
    max_new_tokens: Tokens = 384
    temperature: PositiveFloat = 1.0
    top_k: Annotated[int, Field(gt=0, le=2**20)] | None = None
    top_p: Share = 1.0
    revisit: Annotated[float, Field(ge=0, lt=1)] = 0.0

    @model_validator(mode="after")
    def _fits_a_step(self) -> Self:
        rows = self.prompts * self.group_size
        if rows > MOST_ROWS or rows * self.max_new_tokens > MOST_TOKENS:
            raise ValueError(
                f"prompts × group_size may be at most {MOST_ROWS:,}, and that × max_new_tokens "
                f"at most {MOST_TOKENS:,}"
            )
        return self


class TrainConfig(Section):
    validate_every: PositiveInt = 25
    pass_at: Samples | None = None
    checkpoint_every: PositiveInt = 100
    keep_checkpoints: PositiveInt = 2
    resume_after_upgrade: bool = False
    max_minutes: PositiveFloat | None = None
    keep_best: bool = False
    further: bool = False


class EvaluationConfig(Section):
    max_new_tokens: Tokens = 512
    pass_at: tuple[Samples, ...] = ()
    pass_at_temperature: PositiveFloat = 1.0
