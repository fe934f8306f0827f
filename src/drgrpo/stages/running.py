"""Runs one stage, with its lock, log, record and W&B run."""

import logging
import os
import pkgutil
import shutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from drgrpo.config import Config
from drgrpo.records.files import locked
from drgrpo.records.outcome import Outcome, Tracker
from drgrpo.records.record import Origin, Record, read_record, write_record
from drgrpo.stages import replaced
from drgrpo.stages.changes import changes, confirms, fingerprints, input_records, settings
from drgrpo.stages.checks import check_gpu, check_inputs
from drgrpo.stages.logs import logging_to
from drgrpo.stages.remembered import remember
from drgrpo.stages.table import BEFORE_TRAINING, GPU_ONLY, STAGES
from drgrpo.tracking.live import track

Work = Callable[[Path, Tracker | None], Outcome]  # fills the folder that it is given
log = logging.getLogger(__name__)


def run_stage(config: Config, stage: str, force: bool = True) -> None:
    """Unless forced, a result that the run has or has kept for the same inputs will do."""

    def work(folder: Path, tracker: Tracker | None) -> Outcome:
        if stage in GPU_ONLY and not config.gpu:  # and so spares the imports
            return Outcome(skipped="there is no CUDA GPU")
        function = pkgutil.resolve_name(STAGES[stage].function)
        return function(config, folder, tracker) if stage == "train" else function(config, folder)

    replaced.keep_start_model(config)
    if not _is_first_rank():
        if stage == "train":
            check_inputs(config, stage)
            work(config.folder(stage), None)
        return
    with logging_to(config.folder("logs") / f"{stage}.log"), _locked(config, stage):
        if not force and _reuse(config, stage):
            return
        if "gpu" in STAGES[stage].shaped_by:
            check_gpu(config, stage)
        check_inputs(config, stage)
        log.info("%s: started for run %s", stage, config.run)
        if replaced.holds_a_result(config.folder(stage)) and (names := changes(config, stage)):
            log.warning("It will replace a result that differs in %s", ", ".join(names))
        record = _produce(config, stage, work, input_records(config, stage))
        if record.skipped:
            log.info("%s: did not run: %s", stage, record.skipped)
        else:
            log.info("%s: finished in %.0f s; see %s", stage, record.seconds, config.folder(stage))


def run_here(config: Config, stage: str, work: Work) -> None:
    """For a caller in Python, who brings the stage's inputs and sees to the logging."""
    replaced.keep_start_model(config)
    if _is_first_rank():
        with _locked(config, stage):
            _produce(config, stage, work, [])
    else:
        work(config.folder(stage), None)


def _produce(config: Config, stage: str, work: Work, inputs: list[Path]) -> Record:
    """A finished result stays whole until the new one is: a rerun works in a draft beside it."""
    home = config.folder(stage)
    folder = _draft(home) if replaced.holds_a_result(home) else home
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if folder == home:
        remember(config)
    with track(config, stage) as tracker:
        shaped_by = settings(config, stage), fingerprints(config, stage)
        origin = Origin(config.run_folder, inputs, *shaped_by)
        started = time.monotonic()
        outcome = work(folder, tracker)
        record = write_record(config, stage, folder, origin, outcome, time.monotonic() - started)
        if folder != home:
            _replace(config, record, folder)
        remember(config)
        for scratch in outcome.scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        tracker.finish(record)
    return record


def _replace(config: Config, record: Record, draft: Path) -> None:
    """Training names the records that it read, so a new one for the same files would undo it."""
    if record.stage in BEFORE_TRAINING and confirms(config, record):
        shutil.rmtree(draft)
        log.info("%s gave the same result, so its record and what follows it stay", record.stage)
    else:
        replaced.install(draft, config.folder(record.stage))


def _is_first_rank() -> bool:
    """Under torchrun, the first rank alone writes."""
    return int(os.environ.get("RANK", 0)) == 0


def _locked(config: Config, stage: str) -> AbstractContextManager[None]:
    busy = (
        f"{stage} is already running in {config.run_folder}: "
        "wait for it, stop it, or choose another name with run="
    )
    return locked(config.folder("logs") / f".{stage}.lock", busy)


def _reuse(config: Config, stage: str) -> bool:
    home = config.folder(stage)
    if not changes(config, stage):
        log.info("%s is up to date", home)
        return True
    for kept in replaced.kept_runs(config.run_folder):
        if not changes(config, stage, kept / stage):
            shutil.rmtree(_draft(home), ignore_errors=True)
            replaced.link_tree(kept / stage, _draft(home))
            replaced.install(_draft(home), home)
            remember(config)
            with track(config, stage) as tracker:
                tracker.finish(read_record(home))
            log.info("%s: brought back from %s, which had the same inputs", stage, kept)
            return True
    return False


def _draft(home: Path) -> Path:
    return home.with_name(f".{home.name}.draft")
