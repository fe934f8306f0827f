"""Settings of the problems and their prompts."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
)

from drgrpo.config.section import Section

GENERATED = "generated"  # the value of `data` that selects the built-in word problems


class DatasetConfig(Section):
    revision: str | None = None
    subset: str | None = None
    question_column: str | None = None
    answer_column: str | None = None
    encoding: str | None = None
    decimal_mark: Literal[".", ","] | None = None
    validation_size: PositiveInt = 256
    test_size: PositiveInt = 256
    seed: NonNegativeInt = 0
    generated_train_size: PositiveInt = 2048
    generated_largest_number: Annotated[int, Field(ge=3, le=10**6)] = 12


class PromptConfig(Section):
    system: str | None = None
    template: str = (
        "{question}\nThink step by step, then give the answer on a last line as: #### NUMBER"
    )
    chat: bool = True
    thinking: bool = False
    max_tokens: PositiveInt = 512

    @field_validator("template")
    @classmethod
    def _holds_the_question(cls, template: str) -> str:
        if "{question}" not in template:
            raise ValueError("must hold {question}")
        return template
