"""Settings that define the task: problems, prompt, reward and evaluation."""

from typing import Literal

from pydantic import PositiveInt

from drgrpo.config.section import Section


class DatasetConfig(Section):
    revision: str | None = None
    subset: str | None = None
    question_column: str | None = None
    answer_column: str | None = None
    validation_size: PositiveInt = 256


class PromptConfig(Section):
    system: str | None = None
    template: str = (
        "{question}\nThink step by step, then give the answer on a last line as: #### NUMBER"
    )
    max_tokens: PositiveInt = 512


class RewardConfig(Section):
    correct: float = 1.0
    wrong_number: float = 0.0
    grading: Literal["lenient", "strict"] = "lenient"


class EvaluationConfig(Section):
    max_new_tokens: PositiveInt = 512
