"""Finds out whether a call that should be compiled really is. PyTorch falls back in silence."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler

import torch
from torch._dynamo.utils import counters, guard_failures

from drgrpo.errors import UserError
from drgrpo.integration.activity import gpu_activity

COUNTERS = ("stats", "graph_break", "unimplemented", "inductor")
SKIP_LOG = logging.getLogger("torch._inductor.cudagraph_utils")


class CompilationError(UserError):
    """A call broke its graph, compiled again or left CUDA graphs."""


@dataclass
class Compilation:
    """What the compiler did while it was watched. The lists hold its reasons."""

    graphs: int = 0
    graph_breaks: list[str] = field(default_factory=list)
    recompilations: list[str] = field(default_factory=list)
    cuda_graph_skips: list[str] = field(default_factory=list)


def check_compiled(call: Callable[[], object], *, cuda_graphs: bool | None = None) -> None:
    """Runs `call` twice, and raises CompilationError unless it compiles once and stays compiled.

    A graph break shows only while compiling, so this first clears what torch.compile has compiled
    in this process. `cuda_graphs` says whether to demand them; by default, if there is a GPU.
    """
    if cuda_graphs is None:
        cuda_graphs = torch.cuda.is_available()
    torch.compiler.reset()
    with watch_compiler() as first:
        call()
    with watch_compiler() as second:
        launches = gpu_activity(call).graph_launches if cuda_graphs else None
        if not cuda_graphs:
            call()
    if not first.graphs and not first.graph_breaks:
        raise CompilationError(
            "Nothing was compiled. `generate` compiles only on a GPU, with "
            "cache_implementation='static' and without disable_compile."
        )
    found = faults(first, second, launches)
    found += [f"recompiled: {reason}" for reason in first.recompilations]
    if found:
        raise CompilationError(f"The call does not stay compiled: {'; '.join(found)}")


def faults(cold: Compilation, warm: Compilation, graph_launches: float | None) -> list[str]:
    """Judges a path by its warm-up, its later calls and, on a GPU, the graphs that it launched."""
    found = [f"graph break: {reason}" for reason in cold.graph_breaks + warm.graph_breaks]
    found += [f"recompiled when warm: {reason}" for reason in warm.recompilations]
    if warm.graphs and not warm.recompilations:
        found.append(f"compiled {warm.graphs} new graphs when warm")
    if graph_launches is not None:
        found += [f"left CUDA graphs: {r}" for r in cold.cuda_graph_skips + warm.cuda_graph_skips]
        if not graph_launches:
            found.append("left CUDA graphs: none was launched")
    return found


@contextmanager
def watch_compiler() -> Iterator[Compilation]:
    """Yields a record that is filled in when the block ends."""
    before = {name: Counter(counters[name]) for name in COUNTERS}
    failures = {code: len(reasons) for code, reasons in guard_failures.items()}
    # Inductor counts the graphs that it keeps out of CUDA graphs, but says why only in its log.
    warnings = BufferingHandler(capacity=10_000)
    logs = [SKIP_LOG.getChild("__cudagraphs"), SKIP_LOG.getChild("__perf_hints")]
    for log in logs:
        log.addHandler(warnings)
    seen = Compilation()
    try:
        yield seen
    finally:
        for log in logs:
            log.removeHandler(warnings)

    added = {name: Counter(counters[name]) - counts for name, counts in before.items()}
    seen.graphs = added["stats"]["unique_graphs"]
    # A break that Dynamo cannot resume from, as in a loop, is counted as "unimplemented".
    breaks = added["graph_break"] + added["unimplemented"]
    seen.graph_breaks = list(dict.fromkeys(map(_one_line, breaks)))
    seen.recompilations = [
        f"{code.co_name}: {_one_line(str(reason))}"
        for code, reasons in guard_failures.items()
        for reason in reasons[failures.get(code, 0) :]
    ]
    if added["inductor"]["cudagraph_skips"]:
        messages = [record.getMessage() for record in warnings.buffer]
        reasons = [_one_line(message) for message in messages if "skipping" in message]
        seen.cuda_graph_skips = list(dict.fromkeys(reasons)) or ["Inductor gave no reason"]
    if (parts := added["inductor"]["cudagraph_partitions"]) > seen.graphs:
        seen.cuda_graph_skips.append(f"ops that cannot be captured cut it into {parts} parts")


def _one_line(reason: str) -> str:
    """The compiler's title and explanation, without its hints and stack."""
    lines = [line.strip() for line in reason.splitlines() if line.strip()]
    kept = lines[:1] + [line for line in lines[1:] if line.startswith("Explanation:")][:1]
    return " ".join(kept).replace(" Explanation:", ":")[:400]
