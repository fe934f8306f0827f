"""Runs each system in its own process: warmed side by side, and timed one at a time."""

import fcntl
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from drgrpo.bench.result import Result
from drgrpo.bench.systems import SYSTEMS
from drgrpo.bench.timing import PHASES, Timing
from drgrpo.errors import NoRoomError, UserError

HOST_GIB = 5  # for one system and its compiler
CHECK_GIB = 4  # of GPU memory, for a second model and its logits
# As PyTorch, cuBLAS and we say it. vLLM's engine says it in a process of its own, hence the log.
NO_ROOM = re.compile(f"out of memory|CUBLAS_STATUS_ALLOC_FAILED|{NoRoomError.__name__}")
log = logging.getLogger(__name__)


def run(timings: Sequence[Timing], folder: Path) -> dict[str, Result]:
    """The results by name. Each timing leaves NAME.log and, unless it crashed, NAME.json."""
    results: dict[str, Result] = {}
    for wave in waves(timings, _free_gib(), _most_processes()):
        results |= _run_together(wave, folder)
        for timing in wave:
            if results[timing.name].skipped and len(wave) > 1:
                results |= _run_together([timing], folder)
    return {timing.name: results[timing.name] for timing in timings}


def waves(timings: Sequence[Timing], free_gib: float, most: int) -> Iterator[list[Timing]]:
    """Groups that fit the machine together. A timing that may be too large is tried alone.

    vLLM takes over a minute to start, so its timings are grouped first.
    """
    waiting = sorted(timings, key=lambda it: (SYSTEMS[it.system].uses_vllm, _gib(it)), reverse=True)
    while waiting:
        wave = [waiting.pop(0)]
        for timing in list(waiting):
            has_room = len(wave) < min(most, timing.settings.parallel)
            if has_room and sum(map(_gib, [*wave, timing])) <= free_gib:
                wave.append(timing)
                waiting.remove(timing)
        yield wave


def _run_together(wave: list[Timing], folder: Path) -> dict[str, Result]:
    log.info("Timing %s", ", ".join(timing.name for timing in wave))
    has_room = sum(_gib(timing) + CHECK_GIB for timing in wave) <= _free_gib()
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        workers = []
        for timing in wave:
            timing.checks_alone = not has_room
            workers.append(stack.enter_context(_start(timing, folder, Path(scratch), len(wave))))
            stack.callback(_kill, workers[-1])
        while running := [worker for worker in workers if worker.returncode is None]:
            time.sleep(0.05)
            for worker in running:
                if worker.poll() is not None:
                    _kill(worker)  # its children may hold its locks
    ended = zip(wave, workers, strict=True)
    return {timing.name: _result(timing, folder, worker.returncode) for timing, worker in ended}


def _start(timing: Timing, folder: Path, scratch: Path, neighbours: int) -> subprocess.Popen:
    given, result = scratch / f"{timing.name}.json", folder / f"{timing.name}.json"
    result.unlink(missing_ok=True)
    # Each system's compiler would otherwise start a process for every core.
    threads = {"TORCHINDUCTOR_COMPILE_THREADS": str(3 * _cores() // max(3, neighbours))}
    with result.with_suffix(".log").open("w") as output, ExitStack() as stack:
        timing.locks = [
            stack.enter_context((scratch / name).open("a+")).fileno() for name in PHASES
        ]
        for lock in timing.locks:
            fcntl.flock(lock, fcntl.LOCK_SH)
        given.write_text(timing.model_dump_json())
        return subprocess.Popen(
            # -P: transformers would take a `kernels` folder here for the package of that name.
            [_python(timing), "-P", "-m", "drgrpo.bench.worker", given, result],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=timing.locks,
            env={**threads, **os.environ, **SYSTEMS[timing.system].environment},
            start_new_session=True,  # so that `_kill` reaches the processes that it starts
        )


def _kill(worker: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)


def _result(timing: Timing, folder: Path, status: int) -> Result:
    if status == 0:
        return Result.model_validate_json((folder / f"{timing.name}.json").read_text())
    if status == -signal.SIGALRM:
        limit = timing.settings.timeout_seconds
        return Result(faults=[f"it took longer than bench.timeout_seconds ({limit:g})"])
    printed = (folder / f"{timing.name}.log").read_text(errors="replace")
    last_line = printed.rstrip().rpartition("\n")[2]
    if NO_ROOM.search(printed):
        return Result(skipped=f"it does not fit this card ({last_line})")
    return Result(faults=[f"{last_line} (exit status {status})"])


def _python(timing: Timing) -> str:
    """vLLM pins other versions of our dependencies, so it may have an environment of its own."""
    if not SYSTEMS[timing.system].uses_vllm or timing.settings.vllm_python is None:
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
