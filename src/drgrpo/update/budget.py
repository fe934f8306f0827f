"""How many tokens a micro-batch may hold, and whether it keeps their activations."""

from typing import Any, NamedTuple

import torch

from drgrpo.config.update import UpdateConfig
from drgrpo.errors import UserError
from drgrpo.model.shape import Shape
from drgrpo.rollout.backend import compute_dtype
from drgrpo.rollout.cache import DEFAULT_MEMORY_SHARE, memory_bytes

FEWEST_TOKENS = 1024  # enough to keep a CPU busy
RECOMPUTE_UNDER_TOKENS = 3072  # shorter passes leave the products too narrow for the GPU
MOST_TOKENS = 24576  # longer passes are no faster
CHUNK_TOKENS = (2048, 8192)  # the head's on a GPU, from a small card to a large one
PLAIN_CHUNK_TOKENS = 256  # without our kernel, logits have several fp32 copies
REPLAYED_BYTES = 6 << 30  # of activations. A longer pass keeps a Hopper busy without a graph.
SUGGESTED_RANK = 16
# Of the free memory. Micro-batches differ in size, so the allocator's blocks never quite fit them.
ACTIVATIONS_SHARE = 0.75


class Budget(NamedTuple):
    tokens: int
    recompute: bool = False  # keep each layer's input alone, and run it again in the backward pass
    chunk_tokens: int = PLAIN_CHUNK_TOKENS
    replayed_tokens: int = 0  # passes up to this long are CUDA graphs, with memory of their own


def micro_batch_budget(
    config: UpdateConfig,
    shape: Shape,
    parameters: int,
    value_bytes: int,
    gpu_bytes: int | None,
    fused: bool = True,
) -> Budget:
    """The setting, or else what fits beside the weights and the engine's largest cache."""
    if gpu_bytes is None:
        return Budget(config.micro_batch_tokens or FEWEST_TOKENS)
    fixed = fixed_bytes(config, shape, parameters, value_bytes)
    spare = (gpu_bytes * (1 - DEFAULT_MEMORY_SHARE) - fixed) * ACTIVATIONS_SHARE
    # Whatever the setting, so that lowering it never needs more memory.
    recompute = spare < RECOMPUTE_UNDER_TOKENS * bytes_per_token(
        shape, value_bytes, recompute=False
    )
    per_token = bytes_per_token(shape, value_bytes, recompute)
    fitting = max(FEWEST_TOKENS, int(spare / per_token))
    chunk = CHUNK_TOKENS[fitting > 1.25 * MOST_TOKENS and not recompute]
    addressable = 2**31 // shape.qkv_width  # attention's offsets are 32 bits
    tokens = min(config.micro_batch_tokens or min(fitting, MOST_TOKENS), addressable)
    if not fused:
        return Budget(tokens, recompute)
    replayed = min(tokens, REPLAYED_BYTES // per_token)
    roomy = fitting >= max(tokens, MOST_TOKENS) + replayed and not recompute
    return Budget(tokens, recompute, chunk, replayed if roomy else 0)


def require_room(config: UpdateConfig, architecture: Any, device: torch.device) -> None:
    """Refuses a model whose weights alone leave no room to train, and names what would fit."""
    shape, count, size = (
        Shape.of(architecture),
        parameter_count(architecture),
        compute_dtype(device).itemsize,
    )
    least = FEWEST_TOKENS * bytes_per_token(shape, size, recompute=True)
    lora = config.model_copy(
        update={"lora_rank": min(config.lora_rank or SUGGESTED_RANK, SUGGESTED_RANK)}
    )
    needed, with_lora = (fixed_bytes(each, shape, count, size) + least for each in (config, lora))
    if needed > (total := memory_bytes(device)):
        remedy = f"set update.lora_rank={lora.lora_rank}, which needs {with_lora / 2**30:.1f} GiB"
        raise UserError(
            f"Training this model needs over {needed / 2**30:.1f} GiB, and there are "
            f"{total / 2**30:.1f}: {remedy if with_lora <= total else 'choose a smaller `model`'}"
        )


def parameter_count(architecture: Any) -> int:
    """Of the matrices; norms and biases are a rounding error."""
    shape = Shape.of(architecture)
    embeddings = shape.vocab_rows * (1 if architecture.tie_word_embeddings else 2)
    return shape.width * (shape.layers * _linear_rows(shape) + embeddings)


def trained_count(config: UpdateConfig, shape: Shape, parameters: int) -> int:
    sides = _linear_rows(shape) + 7 * shape.width
    return shape.layers * config.lora_rank * sides if config.lora_rank else parameters


def fixed_bytes(config: UpdateConfig, shape: Shape, parameters: int, value_bytes: int) -> int:
    """What training holds whatever the micro-batch, the engine's cache aside."""
    trained, copied = trained_count(config, shape, parameters), parameters * bool(config.kl)
    if config.lora_rank:  # the base, and the merged copy of its linear layers
        copied = parameters + shape.layers * shape.width * _linear_rows(shape)
    # In fp32: the masters, their gradient and Adam's two moments. Then a chunk of logits, and a
    # second chunk's room against fragmentation.
    weights = trained * (16 + value_bytes) + copied * value_bytes
    return weights + value_bytes * shape.vocab_rows * 2 * CHUNK_TOKENS[0]


def _linear_rows(shape: Shape) -> int:
    """Each of a layer's seven matrices has the model's width on one side. These are the others."""
    return shape.qkv_width + shape.attention_width + 3 * shape.mlp_width


def bytes_per_token(shape: Shape, value_bytes: int, recompute: bool) -> int:
    """What the layers keep for the backward pass, and one layer's working space."""
    layer = 4 * shape.width + shape.qkv_width + shape.attention_width + 3 * shape.mlp_width
    kept = shape.layers * shape.width + layer if recompute else shape.layers * layer
    return value_bytes * (kept + 2 * shape.mlp_width)


def gpu_bytes(device: torch.device) -> int | None:
    return memory_bytes(device) if device.type == "cuda" else None
