"""Checks kernels against their references in fp64, eagerly and replayed from a CUDA graph."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drgrpo_kernels import library
from drgrpo_kernels.capture import capture
from drgrpo_kernels.library import KernelError, Variant
from drgrpo_kernels.source import hash_source
from drgrpo_kernels.verify.case import Case, Draw, cases
from drgrpo_kernels.verify.compare import Deviation, Expected

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Check:
    """Relative errors, for the block that came closest to its limit."""

    kernel: str
    case: str
    mode: str
    error: float
    limit: float


@torch.no_grad()
def verify(
    variants: Iterable[Variant], advance: Callable[[int], None] = lambda _: None
) -> list[Check]:
    """Stamps each variant that passes. Logs every failed check, and then raises the first."""
    checks: list[Check] = []
    failures: list[str] = []
    for variant in variants:
        earlier = len(failures)
        for case in cases(variant, library.card().multiprocessors):
            for mode, worst in check(case):
                checks.append(Check(variant.kernel, case.name, mode, worst.error, worst.limit))
                if worst.times_limit > 1:
                    failed = f"The {variant.kernel} kernel failed its check ({case.name}, {mode})"
                    failures.append(f"{failed}: {worst.description}")
                    log.warning("%s; built for %s", failures[-1], dict(variant.parameters))
        if len(failures) == earlier:
            stamp(variant).touch()
        else:
            stamp(variant).unlink(missing_ok=True)
        advance(1)
    if checks:
        torch.cuda.empty_cache()  # nothing else frees the graphs' memory
    if failures:
        raise KernelError(f"{failures[0]}. {len(failures)} of {len(checks)} checks failed")
    return checks


def stamp(variant: Variant) -> Path:
    """A file that exists once this very library has passed these checks on this kind of card."""
    card = library.card()
    built = library.ensure_built(variant, card.architecture)["sha256"]
    passed = built + card.name + card.architecture + _checks_hash(variant.op)
    key = hashlib.sha256(passed.encode()).hexdigest()
    return library.cache_folder() / f"{key}.verified"


def check(case: Case) -> Iterator[tuple[str, Deviation]]:
    expected = Expected(case, "cuda")
    yield "eager", expected.worst(expected.run(case.op))  # loads the library, as no capture may
    yield "graph", expected.worst(_replay(case, expected.arguments))


def _replay(case: Case, arguments: tuple[Any, ...]) -> list[Any]:
    """Captured on other inputs, so a launch that the graph missed leaves wrong values or NaN."""
    captured = case.arguments(Draw(1, "cuda"))
    graph, out = capture(lambda: case.op(*captured))
    for target, source in zip(captured, arguments, strict=True):
        if isinstance(target, Tensor):
            target.copy_(source)
    if out is not None:
        out.fill_(torch.nan)
    graph.replay()
    torch.cuda.synchronize()  # the graph must outlive its work
    return [out, *captured]


@cache
def _checks_hash(op: str) -> str:
    files = [*library.PACKAGE.glob(f"{op}/*.py"), *library.PACKAGE.glob("verify/*.py")]
    return hash_source(sorted(files))
