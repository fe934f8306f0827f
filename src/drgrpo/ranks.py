"""Data-parallel training under torchrun. In a lone process there is one rank and no traffic."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from drgrpo.errors import UserError

T = TypeVar("T")
Whole = TypeVar("Whole", list[Any], torch.Tensor)


@contextmanager
def joined() -> Iterator[None]:
    """Joins the ranks that torchrun started, each on its own GPU."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        local, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if local >= gpus:
            raise UserError(f"Each rank needs its own GPU: give torchrun --nproc-per-node {gpus}.")
        torch.cuda.set_device(local)
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def share(items: Whole) -> Whole:
    """This rank's part of a list or tensor that every rank holds."""
    return items[index() * len(items) // count() : (index() + 1) * len(items) // count()]


def gather(items: list[T]) -> list[T]:
    """Every rank's items, in rank order: the inverse of `share`."""
    if count() == 1:
        return items
    parts: list[Any] = [None] * count()
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def concatenate(tensor: torch.Tensor) -> torch.Tensor:
    """As `gather`, for tensors of one shape."""
    if count() == 1:
        return tensor
    parts = [torch.empty_like(tensor) for _ in range(count())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts)


def sum_(tensor: torch.Tensor) -> torch.Tensor:
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor
