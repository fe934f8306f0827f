"""From what a command gives and what its run has stored, to the settings that a stage runs with."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drgrpo.config import Config
from drgrpo.config.load import (
    EVALUATION_CAP,
    TRAINING_CAP,
    as_given,
    build_config,
    flatten,
    usual_with,
)
from drgrpo.records import migrate
from drgrpo.records.files import locked
from drgrpo.records.inputs import CODE, STANDS_FOR
from drgrpo.records.record import RECORD, finished_record
from drgrpo.records.stored import Stored, read_stored
from drgrpo.stages.changes import changes, shaping
from drgrpo.stages.replaced import starting_from_a_kept_model
from drgrpo.stages.table import STAGES

SOURCES = ("model", "data")


@dataclass(frozen=True)
class Settings:
    config: Config
    given: frozenset[str]  # the names of those that the user chose


def resolve(overrides: Mapping[str, Any], whole: bool = False, afresh: bool = False) -> Settings:
    """Lays `overrides` over the run's settings, unless they are `whole` or name a preset.

    `afresh` also drops the values that the run resolved, as for other data.
    """
    return _resolve(migrate.settings(as_given(overrides)), whole, afresh)


def _resolve(given: dict[str, Any], whole: bool, afresh: bool = False) -> Settings:
    config = build_config(given)
    if not afresh and (stored := read_stored(config.run_folder)):
        place = {"run": config.run, "preset": config.preset}
        if not (whole or "preset" in given):
            given, place["preset"] = stored.given_values | given, stored.values["preset"]
        config = _keeping_resolved(stored, given | place)
    return Settings(starting_from_a_kept_model(config), frozenset(given) - {"run", "preset"})


def member_of(sweep: Settings, varied: Mapping[str, Any]) -> Settings:
    """Members share the sweep's resolved values, so that they differ only in what is varied."""
    shared = dict(flatten(sweep.config.model_dump(mode="json", exclude={"gpu"})))
    if "preset" in varied:  # which would otherwise have nothing left to set
        shared = {name: shared[name] for name in sweep.given & shared.keys()}
    shared |= {"gpu": sweep.config.gpu} if "gpu" in sweep.given else {}
    if TRAINING_CAP in varied and EVALUATION_CAP not in sweep.given:
        shared.pop(EVALUATION_CAP, None)
    return _resolve(shared | as_given(varied), whole=True)


def remember(settings: Settings, stage: str) -> None:
    """A finished training keeps its settings until it is replaced, so no bare command undoes it."""
    config, given = settings.config, set(settings.given)
    values = dict(flatten(config.model_dump(mode="json", exclude={"gpu"} - given)))
    with locked(config.folder("logs") / ".settings.lock"):
        before, held = read_stored(config.run_folder) or Stored(), set()
        trained = stage != "train" and finished_record(config.folder("train"))
        if trained and {*changes(config, "train")} - {CODE, "gpu"}:
            held = {"preset", *shaping("train", before.resolved)} - {"gpu"}
        done = [name for name in STAGES if (config.folder(name) / RECORD).exists()]
        Stored(
            resolved=values | {name: before.resolved[name] for name in held},
            given=sorted(given - held | {*before.given} & held),
            finished=done,
            edits={name: value for name, value in before.edits.items() if name in held},
        ).write(config.run_folder)


def _keeping_resolved(stored: Stored, given: dict[str, Any]) -> Config:
    """A value that was not given stays, unless it follows from one that has changed."""
    usual = usual_with(given)
    sources = {name: given.get(name, stored.values[name]) for name in (*SOURCES, "preset")}
    restated = {name: value for name, value in stored.values.items() if name in given}
    usual_before = usual_with(stored.given_values | restated | sources)
    kept = {
        name: value
        for name, value in stored.values.items()
        if name not in stored.given_values and usual_before.get(name) == usual.get(name)
    }
    config = build_config(kept | given)
    renamed = [
        name for name in SOURCES if _place(getattr(config, name)) != _place(stored.values[name])
    ]
    if config.preset != stored.values["preset"] or (renamed and _are_others(config, renamed)):
        return build_config(given)
    return config


def _place(source: str) -> Path:
    return Path(source).expanduser().resolve()


def _are_others(config: Config, sources: Collection[str]) -> bool:
    """Whether a new name for the model or the data stands for other content."""
    stages = ("prepare_data", "build_kernels", "train")
    finished = [stage for stage in stages if finished_record(config.folder(stage))]
    names = {name for stage in finished for name in changes(config, stage)}
    changed = {source for name in names for source in STANDS_FOR.get(name, [name])}
    return not finished or not changed.isdisjoint(sources)
