"""The fixed workloads. At fixed lengths weights do not affect speed, so they are random.

A stage's own process reads this file, so transformers is imported only where it is used.
"""

from dataclasses import dataclass
from typing import Any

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


QWEN_VOCABULARY = 151936
WORKLOADS = {"small": Workload("small", 2, 8), "wide": Workload("wide", 32, 16)}


def qwen_shaped_config() -> Any:
    """The architecture of Qwen2.5-0.5B."""
    from transformers import Qwen2Config

    return Qwen2Config(
        num_hidden_layers=24,
        hidden_size=896,
        intermediate_size=4864,
        num_attention_heads=14,
        num_key_value_heads=2,
        vocab_size=QWEN_VOCABULARY,
        max_position_embeddings=32768,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=True,
    )


def qwen_shaped_model(dtype: torch.dtype, device: torch.device | str) -> Any:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(qwen_shaped_config(), dtype=dtype).eval()


def random_prompts(workload: Workload, vocab: int) -> list[list[int]]:
    size = (workload.prompts, workload.prompt_tokens)
    return torch.randint(vocab, size, generator=torch.Generator().manual_seed(0)).tolist()
