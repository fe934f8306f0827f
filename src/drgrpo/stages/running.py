"""Runs one stage, with its lock, log, record and W&B run."""

import logging
import os
import pkgutil
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drgrpo.config import Config
from drgrpo.config.load import beyond_preset
from drgrpo.errors import UserError
from drgrpo.records import migrate
from drgrpo.records.files import hash_folder, is_locked, locked
from drgrpo.records.inputs import Inputs
from drgrpo.records.migrate import holds_a_result, recorded_inputs
from drgrpo.records.outcome import Outcome, Tracker
from drgrpo.records.provenance import describe_code
from drgrpo.records.record import (
    RECORD,
    Record,
    finished_record,
    is_sealed,
    read_record,
    read_versioned,
    write_record,
)
from drgrpo.stages import replaced
from drgrpo.stages.changes import changes, inputs_of, note_code
from drgrpo.stages.checks import check_gpu, check_inputs
from drgrpo.stages.logs import logging_to
from drgrpo.stages.settings import Settings, remember, resolve
from drgrpo.stages.table import BEFORE_TRAINING, GPU_ONLY, STAGES
from drgrpo.tracking.live import WandbTracker

Work = Callable[[Config, Path, Tracker | None, Inputs], Outcome]  # fills the folder
PROBLEMS = "the problems"  # the fingerprint of those passed to fit
log = logging.getLogger(__name__)


def run_stage(
    config: Config, stage: str, force: bool = True, given: Collection[str] | None = None
) -> None:
    """Unless forced, a result that the run has or has kept for the same inputs will do.

    `given` names the settings that the user chose: by default, those beyond the preset.
    """

    def work(config: Config, folder: Path, tracker: Tracker | None, inputs: Inputs) -> Outcome:
        if stage in GPU_ONLY and not config.gpu:  # and so spares the imports
            return Outcome(skipped="there is no CUDA GPU")
        function = pkgutil.resolve_name(STAGES[stage].function)
        return function(config, folder, *([tracker, inputs] if stage == "train" else []))

    chosen = beyond_preset(config).keys() - {"run", "preset"} if given is None else given
    settings, home = Settings(config, frozenset(chosen)), config.folder(stage)
    replaced.keep_start_model(config)
    if not _is_first_rank():
        if stage == "train":
            check_inputs(config, stage)
            work(config, home, None, inputs_of(config, stage))
        return
    with logging_to(config.folder("logs") / f"{stage}.log"), _locked(config, stage):
        note_code(config)
        inputs = inputs_of(config, stage)
        if not force and _reuse(settings, stage, inputs):
            return
        if "gpu" in STAGES[stage].shaped_by:
            check_gpu(config, stage)
        check_inputs(config, stage)
        log.info("%s: started for run %s", stage, config.run)
        if holds_a_result(home) and (names := changes(config, stage)):
            log.warning("It will replace a result that differs in %s", ", ".join(names))
        record = _produce(settings, stage, work, inputs)
        if record.skipped:
            log.info("%s: did not run: %s", stage, record.skipped)
        else:
            log.info("%s: finished in %.0f s; see %s", stage, record.seconds, home)


def run_fit(
    overrides: Mapping[str, Any],
    work: Work,
    fingerprints: Mapping[str, str],
    closed_over: Mapping[str, str | None],
    resume: bool | None,
) -> Path:
    """Trains on what a caller in Python passes. Returns a folder that no later call changes."""
    from drgrpo import ranks

    settings = resolve(overrides, whole=True)
    trained = finished_record(settings.config.folder("train"))
    other_data = trained and trained.fingerprints.get(PROBLEMS) != fingerprints.get(PROBLEMS)
    if other_data and not migrate.has_earlier_checkpoints(settings.config):
        settings = resolve(overrides, whole=True, afresh=True)
    config = settings.config
    ranks.gather([])  # every rank reads the run as it was
    replaced.keep_start_model(config)
    passed = {"read": {}, "closed_over": dict(closed_over)}
    inputs = inputs_of(config, "train").adding(fingerprints).model_copy(update=passed)
    if _is_first_rank():
        with _locked(config, "train"):
            note_code(config)
            if not ranks.gather([_reuse(settings, "train", inputs, resume)])[0]:
                _produce(settings, "train", work, inputs)
            pinned = [replaced.pin(config.folder("train"))]
    else:
        pinned = []
        if not ranks.gather([])[0]:
            work(config, config.folder("train"), None, inputs)
    return ranks.gather(pinned)[0]


def _produce(settings: Settings, stage: str, work: Work, inputs: Inputs) -> Record:
    """A finished result stays whole until the new one is: a rerun works in a draft beside it."""
    config, home = settings.config, settings.config.folder(stage)
    folder = _draft(home) if holds_a_result(home) else home
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if folder == home:
        remember(settings, stage)
    with WandbTracker(config, stage) as tracker:
        code, started = describe_code(), time.monotonic()
        outcome = work(config, folder, tracker, inputs)
        seconds = time.monotonic() - started
        record = write_record(config, stage, folder, inputs, code, outcome, seconds)
        if folder != home and stage in BEFORE_TRAINING and _confirms(config, record):
            shutil.rmtree(folder)
            log.info("%s gave the same result, so its record and what follows it stay", stage)
        elif folder != home:
            replaced.install(folder, home)
        remember(settings, stage)
        for scratch in outcome.scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        tracker.finish()
    return record


def _confirms(config: Config, rerun: Record) -> bool:
    """Whether a rerun gave the files that the run holds, from the same inputs."""
    folder = config.folder(rerun.stage)
    if changes(config, rerun.stage):
        return False
    old, held = read_record(folder), hash_folder(folder)
    del held[RECORD]
    sealed = is_sealed(read_versioned(folder / RECORD))
    whole = sealed and rerun.skipped == old.skipped and old.outputs == held
    return whole and migrate.same_outputs(old, rerun, (folder, _draft(folder)), config)


def _reuse(settings: Settings, stage: str, inputs: Inputs, resume: bool | None = None) -> bool:
    config, home = settings.config, settings.config.folder(stage)
    folders = [home, *(kept / stage for kept in replaced.kept_runs(config.run_folder))]
    made = {folder: then for folder in folders if (then := recorded_inputs(folder, inputs, config))}
    # One that is the same in everything comes before one that only the caller can vouch for.
    folders = sorted(made, key=lambda folder: bool(inputs.differences(made[folder])))
    found = next((folder for folder in folders if inputs.accepts(made[folder], resume)), None)
    if found == home:
        remember(settings, stage)  # a folder may have a new name
        log.info("%s is up to date", home)
    elif found:
        shutil.rmtree(_draft(home), ignore_errors=True)
        replaced.link_tree(found, _draft(home))
        replaced.install(_draft(home), home)
        remember(settings, stage)
        with WandbTracker(config, stage) as tracker:
            tracker.finish()
        log.info("%s: brought back from %s, which had the same inputs", stage, found.parent)
    return found is not None


def _is_first_rank() -> bool:
    """Under torchrun, the first rank alone writes."""
    return int(os.environ.get("RANK", 0)) == 0


@contextmanager
def _locked(config: Config, stage: str) -> Iterator[None]:
    """Nor does a stage run beside one whose files it reads, or one that reads its files."""

    def lock(name: str) -> Path:
        return config.folder("logs") / f".{name}.lock"

    def busy(name: str) -> str:
        advice = "wait for it, stop it, or choose another name with run="
        return f"{name} is already running in {config.run_folder}: {advice}"

    def reads(one: str, other: str) -> bool:
        return one != "report" and config.folder(other) in STAGES[one].reads(config)

    with locked(lock(stage), busy(stage)):
        for other in STAGES:
            if (reads(stage, other) or reads(other, stage)) and is_locked(lock(other)):
                raise UserError(busy(other))
        yield


def _draft(home: Path) -> Path:
    return home.with_name(f".{home.name}.draft")
