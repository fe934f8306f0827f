"""Checks kernels against their references in fp64: eager, replayed from a graph, and compiled."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drgrpo_kernels import library
from drgrpo_kernels.library import KernelError, Variant
from drgrpo_kernels.verify.case import Case, Draw, cases

TIMES_PYTORCH_ERROR = 2
FP32_SLACK = 1e-5


@dataclass(frozen=True)
class Check:
    """Relative errors, for the result that came closest to its limit."""

    kernel: str
    case: str
    mode: str
    error: float
    limit: float


def verify(variant: Variant, compiled: bool = False) -> list[Check]:
    every = cases(variant, library.card().multiprocessors)
    runs = [(case, mode) for mode in ("eager", "graph") for case in every]
    runs += [(every[0], "compiled")] * compiled
    return [check(variant.kernel, case, mode, "cuda") for case, mode in runs]


@torch.no_grad()
def check(kernel: str, case: Case, mode: str, device: str) -> Check:
    def arguments(seed: int = 0) -> tuple[Any, ...]:
        return case.arguments(Draw(seed, device))

    exact = _run(case.reference, tuple(map(_widened, arguments())))
    pytorch = _run(case.reference, arguments())
    if mode == "graph":
        ours = _replay(case.op, arguments(seed=1), arguments())
    else:
        ours = _run(_compiled(case.op) if mode == "compiled" else case.op, arguments())

    errors = [
        (_error(got, truth), TIMES_PYTORCH_ERROR * _error(usual, truth) + FP32_SLACK)
        for got, usual, truth in zip(ours, pytorch, exact, strict=True)
    ]
    error, limit = max(errors, key=lambda pair: pair[0] / pair[1] if pair[1] < 1 else math.inf)
    if not error <= limit < 1:
        raise KernelError(
            f"The {kernel} kernel failed its check ({case.name}, {mode}): "
            f"its error against fp64 is {error:.3g}, and the limit is {limit:.3g}"
        )
    return Check(kernel, case.name, mode, error, limit)


def _run(op: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Tensor]:
    """The output, and every argument afterwards, so that a stray write shows too."""
    return _tensors(op(*arguments), *arguments)


def _replay(op: Callable[..., Any], captured: Any, arguments: Any) -> list[Tensor]:
    """A launch that the graph missed leaves the poison in place."""
    op(*captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op(*captured)
    for target, source in zip(_tensors(*captured), _tensors(*arguments), strict=True):
        target.copy_(source)
    if out is not None:
        out.fill_(torch.nan)
    graph.replay()
    torch.cuda.synchronize()
    return _tensors(out, *captured)


def _compiled(op: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(lambda *arguments: op(*arguments), fullgraph=True, dynamic=False)


def _error(got: Tensor, truth: Tensor) -> float:
    if not truth.is_floating_point():
        return float(not torch.equal(got, truth))
    kept = truth.isfinite()
    if not torch.equal(got.isfinite(), kept):
        return math.inf
    difference, size = (x.where(kept, 0).norm() for x in (got.double() - truth, truth.double()))
    return float(difference / size.clamp(min=1e-30))


def _widened(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _tensors(*values: Any) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]
