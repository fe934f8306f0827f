"""Runs systems in their own processes: warmed and checked side by side, timed one at a time."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from drgrpo.bench.systems import SYSTEMS
from drgrpo.bench.timing import PHASES, Timing
from drgrpo.errors import UserError
from drgrpo.progress import progress

HOST_GIB = 5  # for one system and its compiler
CHECK_GIB = 4  # of GPU memory, for a second model and its logits
log = logging.getLogger(__name__)


def run(timings: Sequence[Timing], folder: Path) -> dict[str, str]:
    """Writes NAME.json and NAME.log for each timing. Returns why any gave no result."""
    errors: dict[str, str] = {}
    with progress("Timing", len(timings)) as advance:
        for wave in waves(timings, _free_gib(), _most_processes()):
            log.info("Warming %s", ", ".join(timing.name for timing in wave))
            workers: list[Worker] = []
            with TemporaryDirectory() as scratch:
                try:
                    for timing in wave:
                        workers.append(Worker(timing, folder, Path(scratch), len(wave)))
                    _take_turns(workers, advance)
                finally:
                    _stop(workers)
            errors |= {worker.timing.name: worker.error for worker in workers if worker.error}
    for name, error in errors.items():
        log.info("%s: %s", name, error)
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
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": str(3 * _cores() // max(3, neighbours))}
        with self.result.with_suffix(".log").open("w") as output:
            self.process = subprocess.Popen(
                # -P: transformers would take a `kernels` folder here for the package of that name.
                [_python(timing), "-P", "-m", "drgrpo.bench.worker", self.file, self.result],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**threads, **os.environ, **SYSTEMS[timing.system].environment},
                bufsize=0,
                start_new_session=True,  # so that `_stop` reaches the processes that it starts
            )
        self.started, self.stopped = time.monotonic(), False
        self.ahead = list(PHASES)

    def is_ready_for(self, phase: str) -> bool:
        return not self.error and self.file.with_suffix(f".{phase}").exists()

    def begin(self, phase: str) -> None:
        self.started, self.ahead = time.monotonic(), list(PHASES[PHASES.index(phase) + 1 :])
        if self.process.stdin:
            with suppress(BrokenPipeError):
                self.process.stdin.write(b"\n")

    def wait(self) -> None:
        """Until it is ready for a later phase, has its result, or has failed."""
        limit, cause = self.timing.settings.timeout_seconds, self.file.with_suffix(".error")
        while not (self.error or self.result.exists() or any(map(self.is_ready_for, self.ahead))):
            if (status := self.process.poll()) is not None:
                ended = f"its process ended with status {status}"
                self.error = cause.read_text() if cause.exists() else ended
            elif time.monotonic() - self.started > limit:
                self.error = f"it took longer than bench.timeout_seconds ({limit:g})"
            else:
                time.sleep(0.05)
        if self.error:
            _stop([self])


def _take_turns(workers: list[Worker], advance: Callable[[int], None]) -> None:
    started = time.monotonic()
    for worker in workers:
        worker.wait()
    spent = {"start-up": time.monotonic() - started}
    for phase in PHASES:
        started = time.monotonic()
        _stop([worker for worker in workers if worker.result.exists()])
        ready = [worker for worker in workers if worker.is_ready_for(phase)]
        together = max(1, int(_free_gib() // CHECK_GIB)) if phase == "check" else 1
        for first in range(0, len(ready), together):
            for worker in ready[first : first + together]:
                worker.begin(phase)
            for worker in ready[first : first + together]:
                worker.wait()
                advance(int(phase == "time"))
        spent[phase] = time.monotonic() - started
    log.info("These took: %s", ", ".join(f"{name} {each:.1f} s" for name, each in spent.items()))


def _stop(workers: list[Worker]) -> None:
    """All at once, since each takes a while to give back its memory."""
    running = [worker for worker in workers if not worker.stopped]
    for worker in running:
        worker.stopped = True
        with suppress(ProcessLookupError):
            os.killpg(worker.process.pid, signal.SIGKILL)
    for worker in running:
        worker.process.communicate()


def _python(timing: Timing) -> str:
    """vLLM pins other versions of our dependencies, so it may have an environment of its own."""
    if "vllm" not in SYSTEMS[timing.system].needs or timing.settings.vllm_python is None:
        return sys.executable
    if found := shutil.which(Path(timing.settings.vllm_python).expanduser()):
        return str(found)
    raise UserError(f"bench.vllm_python={timing.settings.vllm_python}: there is no such program.")


def _gib(timing: Timing) -> int:
    return SYSTEMS[timing.system].workloads[timing.task.name]


def _free_gib() -> float:
    if not torch.cuda.is_available():
        return sys.maxsize
    torch.cuda.empty_cache()
    return 0.95 * torch.cuda.mem_get_info()[0] / 2**30


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _most_processes() -> int:
    host_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30
    return min(_cores(), host_gib // HOST_GIB)
