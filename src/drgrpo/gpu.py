"""Finds the GPU by asking the driver, which is much quicker than importing torch."""

import ctypes
import re
from functools import cache

from drgrpo.errors import UserError

OR_HIDE = "or run on the CPU with CUDA_VISIBLE_DEVICES="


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
    """Or torch would quietly work beside an idle card, or fail at its first launch."""
    if not gpu:
        return
    import torch

    require_driver_for_torch()
    if not torch.cuda.is_available():
        raise UserError(
            f"torch {torch.__version__} cannot use the {gpu}: install a CUDA build, {OR_HIDE}"
        )
    oldest = min(int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list())
    if (found := _capability()) < oldest:
        raise UserError(
            f"The {gpu} is sm_{found}, and torch {torch.__version__} needs sm_{oldest} or newer: "
            f"use a newer card, {OR_HIDE}"
        )


def require_driver_for_torch() -> None:
    import torch

    supported, needed = driver_cuda_version(), int((torch.version.cuda or "0").partition(".")[0])
    if gpu_name() and supported and supported[0] < needed:
        raise UserError(
            f"The NVIDIA driver supports CUDA {supported[0]}.{supported[1]}, and torch "
            f"{torch.__version__} needs {needed}: install driver 580 or newer, {OR_HIDE}"
        )


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None with no driver."""
    driver, version = _driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def _capability() -> int:
    """Asked of the driver, as torch would start by printing a page of warnings."""
    driver, major, minor = _driver(), ctypes.c_int(), ctypes.c_int()
    assert driver
    driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0)
    return 10 * major.value + minor.value


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
