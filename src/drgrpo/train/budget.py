"""How many tokens a micro-batch may hold, and whether it keeps their activations."""

from typing import NamedTuple

import torch

from drgrpo.config.update import UpdateConfig
from drgrpo.model.shape import Shape
from drgrpo.rollout.cache import DEFAULT_MEMORY_SHARE, memory_bytes
from drgrpo.train.head import CHUNK_TOKENS

FEWEST_TOKENS = 1024  # enough to keep a CPU busy
RECOMPUTE_UNDER_TOKENS = 4096  # passes this short leave the GPU waiting for the host
MOST_TOKENS = 24576  # by here a pass takes the GPU far longer than the host takes to launch it


class Budget(NamedTuple):
    tokens: int
    recompute: bool = False  # keep each layer's input alone, and run it again in the backward pass


def micro_batch_budget(
    config: UpdateConfig, shape: Shape, parameters: int, value_bytes: int, gpu_bytes: int | None
) -> Budget:
    """The setting, or else what fits beside the weights and the engine's largest cache."""
    if gpu_bytes is None:
        return Budget(config.micro_batch_tokens or FEWEST_TOKENS)
    kept = bytes_per_token(shape, value_bytes, recompute=False)
    spare = gpu_bytes * (1 - DEFAULT_MEMORY_SHARE)
    spare = max(spare - fixed_bytes(config, shape, parameters, value_bytes), FEWEST_TOKENS * kept)
    # Whatever the setting, so that lowering it never needs more memory.
    recompute = spare < RECOMPUTE_UNDER_TOKENS * kept
    tokens = int(spare / bytes_per_token(shape, value_bytes, recompute))
    return Budget(config.micro_batch_tokens or min(tokens, MOST_TOKENS), recompute)


def fixed_bytes(config: UpdateConfig, shape: Shape, parameters: int, value_bytes: int) -> int:
    """What training holds whatever the micro-batch, the engine's cache aside."""
    # In fp32: masters, their gradient and Adam's two moments. The packed copy's gradient is
    # left out, because it grows only as the backward pass frees activations and logits.
    copies = 3 if config.kl else 2  # the engine's, the update's and the reference
    weights = parameters * (16 + value_bytes * copies)
    # The head's gradient and a chunk of logits, and a second chunk's room against fragmentation.
    return weights + value_bytes * shape.vocab_rows * (shape.width + 2 * CHUNK_TOKENS["cuda"])


def bytes_per_token(shape: Shape, value_bytes: int, recompute: bool) -> int:
    """What the compiled layers keep for the backward pass, and one layer's working space."""
    layer = 4 * shape.width + shape.qkv_width + shape.attention_width + 2 * shape.mlp_width
    kept = shape.layers * shape.width + layer if recompute else shape.layers * layer
    return value_bytes * (kept + 3 * shape.mlp_width)


def gpu_bytes(device: torch.device) -> int | None:
    return memory_bytes(device) if device.type == "cuda" else None
