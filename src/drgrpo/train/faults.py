"""Says what can help when the GPU runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from drgrpo.config import Config
from drgrpo.errors import UserError


@contextmanager
def memory_explained(config: Config, micro_batch_tokens: int | None = None) -> Iterator[None]:
    """The micro-batch is given around the update alone, as lowering it helps nowhere else."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        remedy = "free what other programs or your own functions hold on it"
        if micro_batch_tokens:
            remedy = f"lower update.micro_batch_tokens from {micro_batch_tokens}, or {remedy}"
        smaller = "a smaller `model`" if config.update.lora_rank else "update.lora_rank=16"
        raise UserError(
            f"The GPU ran out of memory: {remedy}. Failing that, start again with {smaller}."
        ) from error
