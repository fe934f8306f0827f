"""Settings that define the task: problems, prompt, reward and evaluation."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from drgrpo.answers import Marker
from drgrpo.config.section import Section

GENERATED = "generated"  # the value of `data` that selects the built-in word problems
Checker = Literal["builtin", "math_verify"]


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


class RewardFunction(Section):
    function: str
    weight: float = 1.0
    messages: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_a_bare_name(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value

    @field_validator("function")
    @classmethod
    def _names_a_source_and_a_function(cls, function: str) -> str:
        source, _, name = function.rpartition(":")
        if not source or not name.isidentifier():
            raise ValueError("must look like my_rewards.py:name or my_package.module:name")
        return function

    @property
    def source(self) -> str:
        return self.function.rpartition(":")[0]

    @property
    def name(self) -> str:
        return self.function.rpartition(":")[2]


class RewardConfig(Section):
    correct: float = 1.0
    wrong_number: float = 0.0
    cut_off: float | None = 0.0
    grading: Literal["lenient", "strict"] = "lenient"
    marker: Marker = "hashes"
    checker: Checker = "builtin"
    functions: tuple[RewardFunction, ...] = ()


class EvaluationConfig(Section):
    max_new_tokens: PositiveInt = 512
    pass_at: tuple[PositiveInt, ...] = ()
    pass_at_temperature: PositiveFloat = 1.0
