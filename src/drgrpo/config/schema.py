"""The settings of a whole run. The defaults are the `gpu` preset."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
)

from drgrpo.config.bench import BenchConfig
from drgrpo.config.section import Section
from drgrpo.config.task import DatasetConfig, EvaluationConfig, PromptConfig, RewardConfig
from drgrpo.config.training import RolloutConfig, TrainConfig, UpdateConfig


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
