"""What a system's process is given, and what its sampler returns."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from pydantic import BaseModel, Field
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from drgrpo.bench.result import Ceilings
from drgrpo.bench.systems import Pair
from drgrpo.bench.workloads import (
    ARCHITECTURES,
    USUAL_SHAPE,
    Workload,
    random_prompts,
    shaped_config,
    shaped_model,
)
from drgrpo.config.bench import BenchConfig
from drgrpo.config.update import UpdateConfig

# What follows a system's warm-up. It has the machine to itself for `time` and `profile`.
PHASES = ("time", "check", "profile", "end")


class Task(BaseModel):
    """A workload with its prompts drawn. Every system gets the same one."""

    name: str
    prompts: list[list[int]]
    group_size: int
    new_tokens: int
    eos_ids: list[int] = []  # with none, every row runs to new_tokens
    lengths: list[int] = []  # or each row to its own length, where it might have drawn EOS
    cache_gib: float | None = None  # with none, there is room for every row
    model: str | None = None  # a folder or hub name; with none, random weights in `shape`
    shape: str = USUAL_SHAPE
    vocab_size: int | None = None  # if the last embedding rows are never drawn
    temperature: float = 1.0
    top_p: float = 1.0
    update: UpdateConfig = UpdateConfig()
    memory_cap_gib: float | None = None
    # Questions and answers in place of `prompts`, and how many of them a step takes.
    problems: list[tuple[str, str]] = []
    per_step: int | None = None

    @classmethod
    def of(cls, workload: Workload, shape: str = USUAL_SHAPE) -> Self:
        return cls(
            name=workload.name,
            prompts=random_prompts(workload, ARCHITECTURES[shape].vocab_size),
            group_size=workload.group_size,
            new_tokens=workload.new_tokens,
            shape=shape,
        )

    @property
    def groups(self) -> int:
        return self.per_step or len(self.prompts)

    @property
    def rows(self) -> int:
        return self.groups * self.group_size

    def limits(self, new_tokens: int) -> list[int]:
        """Each row's length. A warm-up shrinks them alike, and so passes through every batch."""
        return [-(-length * new_tokens // self.new_tokens) for length in self.lengths]

    def architecture(self) -> Any:
        from drgrpo.model.loading import load_architecture  # not in a stage's own process

        return load_architecture(self.model) if self.model else shaped_config(self.shape)

    def row_prompts(self) -> list[list[int]]:
        return [prompt for prompt in self.prompts for _ in range(self.group_size)]

    def load(self, dtype: torch.dtype | None = None) -> Any:
        """The model, by default in bf16 on a GPU, with none of its checkpoint's sampling."""
        from drgrpo.model.loading import default_device, load_model

        device = default_device()
        dtype = dtype or (torch.bfloat16 if torch.cuda.is_available() else torch.float32)
        if self.model is None:
            model = shaped_model(self.shape, dtype, device)
        else:
            model = load_model(self.model, dtype=dtype, device=device)
        model.generation_config = type(model.generation_config)()
        return model.eval()


class Timing(BaseModel):
    system: str
    task: Task
    settings: BenchConfig = BenchConfig()
    least_samples: int = 1
    trace: Path | None = None
    ceilings: Ceilings | None = None  # with none, there are no floors
    locks: list[int] = []  # a file descriptor for each of PHASES
    checks_alone: bool = False  # where the card has no room for all the checks at once
    # Waits for the system's turn at one of PHASES. It may leave out any but the first.
    begin: Callable[[str], None] = Field(default=lambda phase: None, exclude=True)

    @property
    def name(self) -> str:
        return Pair(self.system, self.task.name).name

    def wants_more(self, seconds: Sequence[float]) -> bool:
        """Given its samples so far. A slow system stops once it has used `repeat_seconds`."""
        settings = self.settings
        in_time = len(seconds) < settings.repeats and sum(seconds) < settings.repeat_seconds
        return in_time or len(seconds) < self.least_samples


class Sample(NamedTuple):
    tokens: Tensor  # [N, C]
    lengths: Tensor  # [N], EOS included
    logprobs: Tensor | None = None  # [N, C], from the systems that give them

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Sample":
        tokens = [torch.tensor(row) for row in rows]
        lengths = torch.tensor([len(row) for row in rows])
        return cls(pad_sequence(tokens, batch_first=True, padding_value=-1), lengths)


Sampler = Callable[[int, int], Sample]  # takes a number of new tokens and a seed


def left_padded(prompts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
    """Token ids and their attention mask, both [B, longest], on the CPU."""
    rows = [torch.tensor(prompt) for prompt in prompts]
    masks = [torch.ones_like(row) for row in rows]
    return (
        pad_sequence(rows, batch_first=True, padding_side="left"),
        pad_sequence(masks, batch_first=True, padding_side="left"),
    )
