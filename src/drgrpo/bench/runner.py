"""Runs rungs in their own processes: warmed side by side, then timed strictly one at a time."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from drgrpo.bench.jobs import Job
from drgrpo.bench.rungs import RUNGS
from drgrpo.errors import UserError
from drgrpo.progress import progress

HOST_GIB = 5  # for one rung and its compiler
MANY_ROWS = 128
log = logging.getLogger(__name__)


def run(jobs: Sequence[Job], folder: Path) -> dict[str, str]:
    """Writes NAME.json and NAME.log for each job. Returns why any gave no result."""
    errors = {}
    with progress("Timing", len(jobs)) as advance:
        for wave in waves(jobs, _free_gib(), _most_processes()):
            with ExitStack() as stack:
                scratch = Path(stack.enter_context(TemporaryDirectory()))
                log.info("Warming %s", ", ".join(job.name for job in wave))
                workers = []
                for job in wave:
                    workers.append(Worker(job, folder, scratch, len(wave)))
                    stack.callback(workers[-1].stop)
                for worker in workers:
                    worker.wait_until_warm()
                for worker in workers:
                    if error := worker.measure():
                        errors[worker.job.name] = error
                    log.info("%s: %s", worker.job.name, error or "measured")
                    advance(1)
    return errors


def waves(jobs: Sequence[Job], free_gib: float, most: int) -> Iterator[list[Job]]:
    """Groups that fit the machine together. A job too large for it is tried alone."""
    waiting = sorted(jobs, key=_gib, reverse=True)
    while waiting:
        wave = [waiting.pop(0)]
        for job in list(waiting):
            has_room = len(wave) < min(most, job.settings.parallel)
            if has_room and sum(map(_gib, [*wave, job])) <= free_gib:
                wave.append(job)
                waiting.remove(job)
        yield wave


class Worker:
    def __init__(self, job: Job, folder: Path, scratch: Path, neighbours: int) -> None:
        self.job, self.error = job, ""
        self.file, self.result = scratch / f"{job.name}.json", folder / f"{job.name}.json"
        self.file.write_text(job.model_dump_json())
        self.result.unlink(missing_ok=True)
        # Each rung's compiler would otherwise start a process for every core.
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": str(max(1, 2 * _cores() // neighbours))}
        with self.result.with_suffix(".log").open("w") as output:
            self.process = subprocess.Popen(
                # -P: transformers would take a `kernels` folder here for the package of that name.
                [_python(job), "-P", "-m", "drgrpo.bench.worker", self.file, self.result],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=threads | dict(os.environ),
                bufsize=0,
                start_new_session=True,  # so that `stop` reaches the processes that it starts
            )
        self.started = time.monotonic()
        self.stopped = False

    def wait_until_warm(self) -> None:
        self._wait(self.file.with_suffix(".ready").exists, self.started)

    def measure(self) -> str:
        """Gives the rung its turn. Returns why it has no result, or nothing."""
        if not self.error and self.process.stdin:
            with suppress(BrokenPipeError):
                self.process.stdin.write(b"\n")
            self._wait(self.result.exists, time.monotonic())
        self.stop()
        return self.error

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()

    def _wait(self, done: Callable[[], bool], since: float) -> None:
        limit = self.job.settings.timeout_seconds
        while self.process.poll() is None and not done() and time.monotonic() - since < limit:
            time.sleep(0.05)
        if done():
            return
        cause = self.file.with_suffix(".error")
        if self.process.poll() is None:
            self.error = f"it took longer than bench.timeout_seconds ({limit:g})"
        elif cause.exists():
            self.error = cause.read_text()
        else:
            self.error = f"its process ended with status {self.process.returncode}"
        self.stop()


def _python(job: Job) -> str:
    """vLLM pins other versions of our dependencies, so it may have an environment of its own."""
    if job.rung != "vllm" or job.settings.vllm_python is None:
        return sys.executable
    if found := shutil.which(Path(job.settings.vllm_python).expanduser()):
        return str(found)
    raise UserError(f"bench.vllm_python={job.settings.vllm_python}: there is no such program.")


def _gib(job: Job) -> int:
    return RUNGS[job.rung].gib[job.task.rows >= MANY_ROWS]


def _free_gib() -> float:
    return 0.95 * torch.cuda.mem_get_info()[0] / 2**30 if torch.cuda.is_available() else torch.inf


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _most_processes() -> int:
    host_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30
    return min(_cores(), host_gib // HOST_GIB)
