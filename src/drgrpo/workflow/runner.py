"""Runs one stage, with its lock, log, W&B run, record and stamp."""

import errno
import fcntl
import gc
import logging
import os
import pkgutil
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from drgrpo.errors import UserError
from drgrpo.progress import console
from drgrpo.records.outcome import Outcome, Tracker
from drgrpo.records.provenance import describe_code
from drgrpo.records.record import RECORD, Record, write_record
from drgrpo.stages.logs import logging_to
from drgrpo.tracking.live import track
from drgrpo.workflow.checks import check_gpu, check_upstream
from drgrpo.workflow.jobs import Job
from drgrpo.workflow.stamps import Stamp, read_stamp, remove_stamps, write_stamp

log = logging.getLogger(__name__)


def run_with_upstream(job: Job) -> None:
    """Brings a job up to date in this process, for those who have no Snakefile."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("--upstream does not work under torchrun: run the earlier stages first")
    for each in job.with_upstream():
        if each.is_current:
            console.out(f"{each.folder} is up to date", highlight=False)
        else:
            run_job(each)
            _release_gpu_memory()


def run_job(job: Job) -> None:
    if int(os.environ.get("RANK", 0)) > 0:  # under torchrun, the first rank keeps the records
        check_upstream(job)
        _call(job, None)
        return
    with _lock(job), logging_to(job.log):
        if job.stage.uses_gpu:
            check_gpu(job.config, job.name)
        upstream = check_upstream(job)
        # Keyed by what is really upstream, so that Snakemake later redoes what was outdated.
        key = job.key_after(stamp.key if stamp else None for stamp in upstream)
        finished = [need for need, stamp in zip(job.needs, upstream, strict=True) if stamp]
        log.info("%s: started for run %s", job.name, job.config.run)
        with _unstamped(job.folder):
            record, scratch = _run_and_record(job, [need.folder / RECORD for need in finished])
        stamp = Stamp(
            key=key,
            settings=job.settings,
            files=[RECORD, *record.outputs],
            seal=record.seal,
            upstream_seals=[stamp.seal for stamp in upstream if stamp],
        )
        write_stamp(job.folder, stamp)
        for folder in scratch:
            shutil.rmtree(folder, ignore_errors=True)
        if record.skipped:
            log.info("%s: did not run: %s", job.name, record.skipped)
        else:
            log.info("%s: finished in %.0f s; see %s", job.name, record.seconds, job.folder)


def _run_and_record(job: Job, inputs: list[Path]) -> tuple[Record, list[Path]]:
    with track(job.config, job.name) as tracker:
        code = describe_code()  # now, as the checkout may change during a long stage
        started = time.monotonic()
        outcome = _call(job, tracker)
        seconds = time.monotonic() - started
        record = write_record(
            job.config, job.name, outcome, inputs, seconds, job.own_settings, code
        )
        tracker.finish(record)
    return record, outcome.scratch


def _call(job: Job, tracker: Tracker | None) -> Outcome:
    function = pkgutil.resolve_name(job.stage.function)
    return (
        function(job.config, tracker) if job.name == "train" else function(job.config, job.folder)
    )


def _release_gpu_memory() -> None:
    """The next stage may start processes of its own, and must not inherit this one's peak."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


@contextmanager
def _unstamped(folder: Path) -> Iterator[None]:
    """Withdraws the last result, but gives it back if the stage fails before touching a file."""
    folder.mkdir(parents=True, exist_ok=True)
    previous = read_stamp(folder)
    remove_stamps(folder)
    before = _change_times(folder)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            if previous and _change_times(folder) == before:
                write_stamp(folder, previous)
        raise


def _change_times(folder: Path) -> dict[Path, int]:
    return {path: path.lstat().st_ctime_ns for path in folder.rglob("*")}


@contextmanager
def _lock(job: Job) -> Iterator[None]:
    """The kernel frees this lock however its holder dies, so nobody ever has to unlock."""
    job.log.parent.mkdir(parents=True, exist_ok=True)
    with job.log.with_name(f".{job.name}.lock").open("w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error means a network file system without locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(
                    f"{job.name} is already running in {job.folder.parent}: "
                    "wait for it, stop it, or choose another name with run="
                ) from None
        yield
