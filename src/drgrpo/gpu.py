"""Finds the GPU by asking the driver, which is much quicker than importing torch."""

import ctypes
from functools import cache


@cache
def gpu_name() -> str | None:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves visible, or None."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
    )
    return None if failed else name.value.decode()
