"""Finds the GPU by asking the driver, which is much quicker than importing torch."""

import ctypes
from functools import cache

from drgrpo.errors import UserError


@cache
def gpu_name() -> str | None:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves visible, or None."""
    driver = _driver()
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = (
        driver is None
        or driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
    )
    return None if failed else name.value.decode()


def require_torch_on(gpu: str | None) -> None:
    """Or a CPU build of torch would quietly work beside an idle card."""
    if gpu:
        import torch

        if not torch.cuda.is_available():
            raise UserError(
                f"torch {torch.__version__} cannot use the {gpu}: install a CUDA build that "
                "suits the driver, or hide it with CUDA_VISIBLE_DEVICES="
            )


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None with no driver."""
    driver, version = _driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
