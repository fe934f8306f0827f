"""Every setting, with its default and its check. The defaults are the `gpu` preset."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

Share = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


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


class RolloutConfig(Section):
    prompts: PositiveInt = 32
    group_size: Annotated[int, Field(ge=2)] = 16
    max_new_tokens: PositiveInt = 384
    temperature: PositiveFloat = 1.0
    top_k: PositiveInt | None = None
    top_p: Share = 1.0


class UpdateConfig(Section):
    loss: Literal["dr_grpo", "grpo"] = "dr_grpo"
    learning_rate: PositiveFloat = 2e-6
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    epochs: PositiveInt = 1
    minibatches: PositiveInt = 1
    clip: PositiveFloat = 0.2
    kl: NonNegativeFloat = 0.0
    gradient_clip: PositiveFloat = 1.0
    importance_cap: PositiveFloat | None = None
    micro_batch_tokens: PositiveInt = 6144


class TrainConfig(Section):
    validate_every: PositiveInt = 25
    checkpoint_every: PositiveInt = 50
    keep_checkpoints: PositiveInt = 2


class EvaluationConfig(Section):
    max_new_tokens: PositiveInt = 512


class BenchConfig(Section):
    workloads: tuple[Literal["small", "wide", "ragged"], ...] = ("small", "wide")
    ladder: Literal["short", "full"] = "short"
    repeats: PositiveInt = 3


class WandbConfig(Section):
    project: str = "drgrpo"
    entity: str | None = None
    mode: Literal["auto", "offline", "disabled"] = "auto"


class Config(Section):
    preset: Literal["gpu", "cpu", "article"] = "gpu"
    run: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")] = "gpu"
    model: str = "Qwen/Qwen2.5-0.5B-Instruct"
    model_revision: str | None = None
    data: str = "openai/gsm8k"
    steps: PositiveInt = 300
    seed: NonNegativeInt = 0
    kernels: Literal["cute", "torch"] = "cute"

    dataset: DatasetConfig = DatasetConfig()
    prompt: PromptConfig = PromptConfig()
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    update: UpdateConfig = UpdateConfig()
    train: TrainConfig = TrainConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    bench: BenchConfig = BenchConfig()
    wandb: WandbConfig = WandbConfig()

    def folder(self, stage: str) -> Path:
        return Path("results") / self.run / stage
