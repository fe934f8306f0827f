"""What a stage hands back, and how it reports while it runs."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

from pydantic import BaseModel, Field


class Figure(BaseModel):
    """One row of headline.csv. A timing keeps the samples that its value is the median of."""

    measure: str
    workload: str
    system: str
    value: float
    unit: str
    samples: list[float] = []

    @classmethod
    def median(
        cls, measure: str, workload: str, system: str, unit: str, samples: Sequence[float]
    ) -> Self:
        return cls(
            measure=measure,
            workload=workload,
            system=system,
            value=statistics.median(samples),
            unit=unit,
            samples=list(samples),
        )


class Outcome(BaseModel):
    """A stage's findings. `skipped` holds the reason when it could not run on this machine."""

    figures: list[Figure] = []
    details: dict[str, Any] = {}
    skipped: str | None = None
    model_revision: str | None = None  # the hub commit or a folder's hash, if it loads the model
    # Folders to delete once the result is recorded and logged. A rerun needs them until then.
    scratch: list[Path] = Field(default=[], exclude=True)


class Tracker(Protocol):
    """Receives live progress. The stage's own files stay the source of truth."""

    def metrics(self, step: int, values: Mapping[str, float]) -> None: ...

    def table(self, name: str, step: int, rows: Sequence[Mapping[str, Any]]) -> None: ...
