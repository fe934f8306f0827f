"""All that a run must remember beside its tensors. A checkpoint stores it, and so does a model."""

from typing import Any

from pydantic import BaseModel

FORMAT = 2
STATE = "state.json"
Row = dict[str, Any]


class Place(BaseModel):
    """The steps that are finished, and how far they got in the problems' `Order`."""

    step: int = 0
    dealt: int = 0
    mixed: list[int] = []


class Best(BaseModel):
    """The best validation so far, with train.keep_best."""

    score: float | None = None
    place: Place | None = None


class RunState(Place):
    seconds: float = 0.0
    validation_seconds: float = 0.0  # of the latest one
    metrics: list[Row] = []  # the last row may still lack its validation
    samples: list[Row] = []
    best: Best = Best()
    further_from: list[int] = []  # the steps at which train.further took over
    earlier_code: list[str] = []  # other versions, or hashes of other code, that made some steps

    @property
    def place(self) -> Place:
        return Place(step=self.step, dealt=self.dealt, mixed=self.mixed)

    @property
    def history(self) -> dict[str, Any]:
        return self.model_dump(include={"further_from", "earlier_code"}, exclude_defaults=True)
