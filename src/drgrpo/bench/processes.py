"""Runs systems in their own processes: warmed side by side, then timed strictly one at a time."""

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

from drgrpo.bench.systems import SYSTEMS
from drgrpo.bench.timing import Timing
from drgrpo.errors import UserError
from drgrpo.progress import progress

HOST_GIB = 5  # for one system and its compiler
MANY_ROWS = 128
log = logging.getLogger(__name__)


def run(timings: Sequence[Timing], folder: Path) -> dict[str, str]:
    """Writes NAME.json and NAME.log for each timing. Returns why any gave no result."""
    errors = {}
    with progress("Timing", len(timings)) as advance:
        for wave in waves(timings, _free_gib(), _most_processes()):
            with ExitStack() as stack:
                scratch = Path(stack.enter_context(TemporaryDirectory()))
                log.info("Warming %s", ", ".join(timing.name for timing in wave))
                workers = []
                for timing in wave:
                    workers.append(Worker(timing, folder, scratch, len(wave)))
                    stack.callback(workers[-1].stop)
                for worker in workers:
                    worker.wait_until_warm()
                for worker in workers:
                    if error := worker.measure():
                        errors[worker.timing.name] = error
                    log.info("%s: %s", worker.timing.name, error or "measured")
                    advance(1)
    return errors


def waves(timings: Sequence[Timing], free_gib: float, most: int) -> Iterator[list[Timing]]:
    """Groups that fit the machine together. A timing too large for it is tried alone."""
    waiting = sorted(timings, key=_gib, reverse=True)
    while waiting:
        wave = [waiting.pop(0)]
        for timing in list(waiting):
            has_room = len(wave) < min(most, timing.settings.parallel)
            if has_room and sum(map(_gib, [*wave, timing])) <= free_gib:
                wave.append(timing)
                waiting.remove(timing)
        yield wave


class Worker:
    def __init__(self, timing: Timing, folder: Path, scratch: Path, neighbours: int) -> None:
        self.timing, self.error = timing, ""
        self.file, self.result = scratch / f"{timing.name}.json", folder / f"{timing.name}.json"
        self.file.write_text(timing.model_dump_json())
        self.result.unlink(missing_ok=True)
        # Each system's compiler would otherwise start a process for every core.
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": str(max(1, 2 * _cores() // neighbours))}
        with self.result.with_suffix(".log").open("w") as output:
            self.process = subprocess.Popen(
                # -P: transformers would take a `kernels` folder here for the package of that name.
                [_python(timing), "-P", "-m", "drgrpo.bench.worker", self.file, self.result],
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
        """Gives the system its turn. Returns why it has no result, or nothing."""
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
        limit = self.timing.settings.timeout_seconds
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


def _python(timing: Timing) -> str:
    """vLLM pins other versions of our dependencies, so it may have an environment of its own."""
    if timing.system != "vllm" or timing.settings.vllm_python is None:
        return sys.executable
    if found := shutil.which(Path(timing.settings.vllm_python).expanduser()):
        return str(found)
    raise UserError(f"bench.vllm_python={timing.settings.vllm_python}: there is no such program.")


def _gib(timing: Timing) -> int:
    return SYSTEMS[timing.system].gib[timing.task.rows >= MANY_ROWS]


def _free_gib() -> float:
    return 0.95 * torch.cuda.mem_get_info()[0] / 2**30 if torch.cuda.is_available() else torch.inf


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _most_processes() -> int:
    host_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30
    return min(_cores(), host_gib // HOST_GIB)
