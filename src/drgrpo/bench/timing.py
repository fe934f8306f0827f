"""What a system's process is given, and what it hands back."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from pydantic import BaseModel, Field
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from drgrpo.bench.floors import Ceilings
from drgrpo.bench.workloads import qwen_shaped_model
from drgrpo.config.bench import BenchConfig
from drgrpo.config.update import UpdateConfig
from drgrpo.records.outcome import Figure

# What follows a system's warm-up. It has the machine to itself, but for `check`.
PHASES = ("time", "check", "profile")


class Task(BaseModel):
    """A workload with its prompts drawn. Every system gets the same one."""

    name: str
    prompts: list[list[int]]
    group_size: int
    new_tokens: int
    eos_ids: list[int] = []  # with none, every row runs to new_tokens
    model: str | None = None  # a folder; with none, random weights in Qwen2.5-0.5B's shape
    top_p: float = 1.0
    update: UpdateConfig = UpdateConfig()
    memory_cap_gib: float | None = None

    @property
    def rows(self) -> int:
        return len(self.prompts) * self.group_size

    def row_prompts(self) -> list[list[int]]:
        return [prompt for prompt in self.prompts for _ in range(self.group_size)]

    def load(self, dtype: torch.dtype | None = None) -> Any:
        """The model, by default in bf16 on a GPU, with none of its checkpoint's sampling."""
        from drgrpo.model.loading import default_device, load_model  # not in a stage's own process

        device = default_device()
        dtype = dtype or (torch.bfloat16 if torch.cuda.is_available() else torch.float32)
        if self.model is None:
            model = qwen_shaped_model(dtype, device)
        else:
            model = load_model(self.model, dtype=dtype, device=device)
        model.generation_config = type(model.generation_config)()
        return model.eval()


class Timing(BaseModel):
    system: str
    task: Task
    settings: BenchConfig = BenchConfig()
    trace: Path | None = None
    ceilings: Ceilings | None = None  # with none, there are no floors
    # Waits for the system's turn at one of PHASES. It may leave out any but the first.
    begin: Callable[[str], None] = Field(default=lambda phase: None, exclude=True)

    @property
    def name(self) -> str:
        return f"{self.system}-{self.task.name}"


class Result(BaseModel):
    """One system on one workload. Any fault makes its stage fail."""

    format: Literal[1] = 1
    figures: list[Figure] = []
    explanation: dict[str, Any] | None = None
    phases: dict[str, Any] | None = None
    tables: dict[str, list[dict[str, Any]]] = {}  # further rows for its stage's record
    checks: dict[str, Any] = {}
    faults: list[str] = []
    ceilings: Ceilings | None = None
    startup_seconds: float = 0.0
    seconds: dict[str, float] = {}  # of its imports, its warm-up and each phase

    def summary(self) -> str:
        parts = []
        for figure in self.figures:
            whose = "" if figure.system == self.figures[0].system else f"{figure.system} "
            parts.append(f"{whose}{figure.measure} {figure.value:.3g} {figure.unit}")
        if self.figures and (samples := self.figures[0].samples):
            parts[0] += f" ({min(samples):.3g} to {max(samples):.3g})"
        if self.explanation:
            parts.append(
                "{kernel_launches:.1f} kernel and {graph_launches:.1f} graph launches a step, "
                "GPU {gpu_busy:.0%} busy".format_map(self.explanation)
            )
            parts += [f"graph break: {reason}" for reason in self.explanation["graph_breaks"][:1]]
        parts.append(", ".join(f"{phase} {spent:.1f} s" for phase, spent in self.seconds.items()))
        return "; ".join(parts)


class Sample(NamedTuple):
    tokens: Tensor  # [N, C]
    lengths: Tensor  # [N], EOS included
    logprobs: Tensor | None = None  # [N, C], from the systems that give them


Sampler = Callable[[int, int], Sample]  # takes a number of new tokens and a seed


def left_padded(prompts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
    """Token ids and their attention mask, both [B, longest], on the CPU."""
    rows = [torch.tensor(prompt) for prompt in prompts]
    masks = [torch.ones_like(row) for row in rows]
    return (
        pad_sequence(rows, batch_first=True, padding_side="left"),
        pad_sequence(masks, batch_first=True, padding_side="left"),
    )
