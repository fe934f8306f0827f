"""How much memory a device has for us, and the stretch of it that is used in turns."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

GIB = 2**30


def memory_bytes(device: torch.device) -> int:
    """All that this process may use, whatever is in use now."""
    if device.type != "cuda":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    total = torch.cuda.get_device_properties(device).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(device.index))


def unused_bytes(device: torch.device) -> int:
    """What CUDA, other programs and our own tensors leave of that.

    They count in whole GiB, so that a rerun finds the same figure and batches alike.
    """
    if device.type != "cuda":
        return memory_bytes(device)
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    ours = round(torch.cuda.memory_allocated(device) / GIB)
    return min(memory_bytes(device) - ours * GIB, total - math.ceil((total - free) / GIB) * GIB)


class Stretch:
    """Memory that holds the cache during a rollout, and the update's tensors after it.

    It is lent by freeing it: PyTorch's allocator then cuts the update's tensors out of it, and has
    it whole again once they are gone. So nothing made while it is lent may outlive the loan.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        # cuBLAS makes its workspaces at their first use, and keeps them.
        square = torch.ones(64, 64, dtype=torch.bfloat16, device=device)
        F.linear(square @ square, square, square[0])
        torch.cuda.empty_cache()
        self.size, self._bytes = size, torch.empty(size, dtype=torch.uint8, device=device)

    def take(self) -> Tensor:
        """Its contents are lost, and views of it follow it if its address has changed."""
        if not self._bytes.untyped_storage().nbytes():
            self._bytes.untyped_storage().resize_(self.size)
        return self._bytes

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._bytes.untyped_storage().resize_(0)
        with torch.autograd.set_multithreading_enabled(False):  # or it would make more workspaces
            yield
        self.take()  # but not after an error, whose traceback still holds the update's tensors
