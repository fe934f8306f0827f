"""Launches a Triton kernel with less work on the host, which a short pass would wait for."""

from collections.abc import Hashable
from typing import Any

from drgrpo_kernels import library

_compiled: dict[Hashable, Any] = {}


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    values: tuple[Any, ...],
    constants: tuple[Any, ...],
    **options: int,
) -> None:
    """`constants` are the kernel's last parameters, the constexpr ones.

    Triton would inspect every value on each call to find what it compiled. Here they must not
    matter: tensors keep their type and 16-byte alignment, and integers are `do_not_specialize`.
    """
    key = kernel.fn, constants, *options.values(), *(value is None for value in values)
    if compiled := _compiled.get(key):
        compiled[(*grid, 1, 1)[:3]](*values, *constants)
    else:
        # An older card's code is generated as for that card, and assembled for the one present.
        arch = f"sm{library.capability(library.card().architecture)}"
        _compiled[key] = kernel[grid](*values, *constants, arch=arch, **options)
