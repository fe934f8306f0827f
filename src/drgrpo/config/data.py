"""Settings of the problems and their prompts."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    field_validator,
)

from drgrpo.config.section import Section

GENERATED = "generated"  # the value of `data` that selects the built-in word problems
MAX_PROBLEMS = 1_000_000
Size = Annotated[int, Field(gt=0, le=MAX_PROBLEMS)]


class DatasetConfig(Section):
    revision: str | None = None
    subset: str | None = None
    question_column: str | None = None
    answer_column: str | None = None
    header: bool = True
    encoding: str | None = None
    decimal_mark: Literal[".", ","] | None = None
    validation_size: Size = 256
    test_size: Size = 256
    seed: NonNegativeInt = 0
    generated_train_size: Size = 2048
    generated_largest_number: Annotated[int, Field(ge=3, le=10**6)] = 12

    @field_validator("encoding")
    @classmethod
    def _names_a_codec(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("there is no such encoding; name one such as cp1250") from None
        return encoding


class PromptConfig(Section):
    system: str | None = None
    template: str = (
        "{question}\nThink step by step, then give the answer on a last line as: #### NUMBER"
    )
    default_system: bool = True
    chat: bool = True
    thinking: bool = False
    max_tokens: Annotated[int, Field(gt=0, le=2**20)] = 512

    @field_validator("template")
    @classmethod
    def _holds_the_question(cls, template: str) -> str:
        if "{question}" not in template:
            raise ValueError("must hold {question}")
        return template
