"""The fixed workloads. At fixed lengths weights do not affect speed, so they are random.

A stage's own process reads this file, so transformers is imported only where it is used.
"""

import math
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: int
    group_size: int
    prompt_tokens: int = 128
    new_tokens: int = 256

    @property
    def rows(self) -> int:
        return self.prompts * self.group_size


class Architecture(NamedTuple):
    """The fields have transformers' names."""

    model_type: str
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    tie_word_embeddings: bool = True


WORKLOADS = {"small": Workload("small", 2, 8), "wide": Workload("wide", 32, 16)}
USUAL_SHAPE = "Qwen2.5-0.5B"
ARCHITECTURES = {
    USUAL_SHAPE: Architecture("qwen2", 24, 896, 4864, 14, 2, 64, 151936),
    "Qwen2.5-1.5B": Architecture("qwen2", 28, 1536, 8960, 12, 2, 128, 151936),
    "Qwen2.5-3B": Architecture("qwen2", 36, 2048, 11008, 16, 2, 128, 151936),
    "Qwen2.5-7B": Architecture("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, False),
    "Qwen3-0.6B": Architecture("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "Qwen3-1.7B": Architecture("qwen3", 28, 2048, 6144, 16, 8, 128, 151936),
    "SmolLM2-360M": Architecture("llama", 32, 960, 2560, 15, 5, 64, 49152),
    "SmolLM2-1.7B": Architecture("llama", 24, 2048, 8192, 32, 32, 64, 49152),
}


def shaped_config(name: str = USUAL_SHAPE) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(
        **ARCHITECTURES[name]._asdict(),
        max_position_embeddings=32768,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        eos_token_id=None,
    )


def shaped_model(name: str, dtype: torch.dtype, device: torch.device | str) -> Any:
    """Its weights are made on the device."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(shaped_config(name), dtype=dtype).eval()


def random_prompts(workload: Workload, vocab: int) -> list[list[int]]:
    size = (workload.prompts, workload.prompt_tokens)
    return torch.randint(vocab, size, generator=torch.Generator().manual_seed(0)).tolist()


def exponential_lengths(workload: Workload, mean: float) -> list[int]:
    """A quantile for each row, cut off at the cap, in a fixed shuffled order."""
    shares = ((row + 0.5) / workload.rows for row in range(workload.rows))
    lengths = [min(math.ceil(-mean * math.log1p(-q)), workload.new_tokens) for q in shares]
    random.Random(0).shuffle(lengths)
    return lengths
