"""What a system's process hands back."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from drgrpo.records.outcome import Figure


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float

    def seconds(self, moved_bytes: float = 0, flops: float = 0) -> float:
        return max(moved_bytes / self.bytes_per_second, flops / self.flops_per_second)


class Result(BaseModel):
    """One system on one workload. Any fault makes its stage fail."""

    format: Literal[1] = 1
    figures: list[Figure] = []
    explanation: dict[str, Any] | None = None
    phases: dict[str, Any] | None = None
    tables: dict[str, list[dict[str, Any]]] = {}  # further rows for its stage's record
    note: str = ""  # for the log
    checks: dict[str, Any] = {}
    faults: list[str] = []
    skipped: str | None = None  # why it does not fit this card
    ceilings: Ceilings | None = None
    startup_seconds: float = 0.0
    seconds: dict[str, float] = {}  # of its imports, its warm-up and each phase

    def summary(self) -> str:
        parts = []
        for figure in self.figures:
            whose = "" if figure.system == self.figures[0].system else f"{figure.system} "
            parts.append(f"{whose}{figure.measure} {figure.value:.3g} {figure.unit}")
        if self.figures and (samples := self.figures[0].samples):
            parts[0] += f" ({min(samples):.3g} to {max(samples):.3g})"
        if self.phases:
            shown = {name: it for name, it in self.phases.items() if isinstance(it, float)}
            parts.append(", ".join(f"{name} {value:.3g}" for name, value in shown.items()))
        if self.explanation:
            parts.append(
                "{kernel_launches:.1f} kernel and {graph_launches:.1f} graph launches a step, "
                "GPU {gpu_busy:.0%} busy".format_map(self.explanation)
            )
            parts += [f"graph break: {reason}" for reason in self.explanation["graph_breaks"][:1]]
        parts.append(", ".join(f"{phase} {spent:.1f} s" for phase, spent in self.seconds.items()))
        return f"{'; '.join(parts)}\n{self.note}".rstrip()
