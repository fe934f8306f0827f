"""Holds the training kernels to the same check as the others, once for each shape and card."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from drgrpo_kernels import library
from drgrpo_kernels.library import KernelError
from drgrpo_kernels.source import hash_source
from drgrpo_kernels.training.cases import cases
from drgrpo_kernels.verify import Check
from drgrpo_kernels.verify.case import Case, Draw
from drgrpo_kernels.verify.compare import Expected


def checked_ops(*sizes: Any) -> Any:
    """The module of fused ops. `sizes` are as `cases` takes them."""
    if not _stamp(sizes).exists():
        check_and_stamp(sizes)
    return _fused()


def check_and_stamp(sizes: tuple[Any, ...]) -> list[Check]:
    stamp = _stamp(sizes)
    stamp.unlink(missing_ok=True)
    checks = verify(cases(_fused(), *sizes))
    stamp.parent.mkdir(parents=True, exist_ok=True)
    stamp.touch()
    return checks


@torch.no_grad()
def verify(every: list[Case]) -> list[Check]:
    device = torch.cuda.current_device()

    def compile_(case: Case) -> None:
        with torch.cuda.device(device):
            case.op(*case.arguments(Draw(0, "cuda")))

    with ThreadPoolExecutor(len(every)) as pool:  # a kernel compiles at its first launch
        list(pool.map(compile_, every))
    checks, failures = [], []
    for case in every:
        expected = Expected(case, "cuda")
        worst = expected.worst(expected.run(case.op))
        checks.append(Check("training", case.name, "eager", worst.error, worst.limit))
        failures += [f"{case.name}: {worst.description}"] * (worst.times_limit > 1)
    if failures:
        raise KernelError(f"The training kernels failed their check ({'; '.join(failures)})")
    return checks


def _fused() -> Any:
    from drgrpo_kernels.training import fused  # Triton comes only with PyTorch's CUDA builds

    return fused


def _stamp(sizes: tuple[Any, ...]) -> Path:
    source = hash_source(sorted(library.PACKAGE.glob("training/*.py")))
    key = repr((source, sizes, library.card(), version("triton")))
    return library.cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.verified"
