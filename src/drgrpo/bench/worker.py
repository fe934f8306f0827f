"""The process of one system.

It starts with a shared lock on each phase, and lets go of that once it is ready for the phase. So
the exclusive lock, which is its turn, comes only when every system has finished the phases before.
"""

import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from fcntl import LOCK_EX, LOCK_UN, flock
from pathlib import Path


def main(timing_file: Path, result_file: Path) -> None:
    phase, started = "imports", time.perf_counter()
    seconds: dict[str, float] = {}
    threading.Thread(target=_end_with_parent, daemon=True).start()

    # Imported here so that start-up time includes them.
    from drgrpo.bench.systems import SYSTEMS
    from drgrpo.bench.timer import clock
    from drgrpo.bench.timing import PHASES, Timing

    timing = Timing.model_validate_json(timing_file.read_text())

    def begin(following: str) -> None:
        nonlocal phase, started
        seconds[phase] = clock() - started
        print(f"{phase}: {seconds[phase]:.1f} s", flush=True)
        if following in PHASES:
            signal.setitimer(signal.ITIMER_REAL, 0)
            reached = timing.locks[: PHASES.index(following) + 1]
            for lock in reached:
                flock(lock, LOCK_UN)
            flock(reached[-1], LOCK_EX)
            if following == "end" or (following == "check" and not timing.checks_alone):
                flock(reached[-1], LOCK_UN)
        signal.setitimer(signal.ITIMER_REAL, timing.settings.timeout_seconds)  # kills us
        phase, started = following, time.perf_counter()

    timing.begin = begin
    system = pkgutil.resolve_name(f"drgrpo.bench.{SYSTEMS[timing.system].function}")
    begin("warm")
    result = system(timing)
    # Giving back its memory any earlier would disturb another's turn.
    begin("check" if phase == "time" else "end")
    result.seconds, result.ceilings = seconds, timing.ceilings
    result.startup_seconds = seconds["imports"] + seconds["warm"]
    result_file.write_text(result.model_dump_json(indent=1))


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is ever sent, and the pipe closes when it dies
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:]))
    except Exception as error:
        traceback.print_exc()
        print(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
        os._exit(1)
    os._exit(0)  # vLLM's threads would keep an ordinary exit waiting for ever
