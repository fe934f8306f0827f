"""The process of one system. Before each phase it says that it is ready, and waits for its turn."""

import os
import pkgutil
import signal
import sys
import threading
import time
from pathlib import Path


def main(timing_file: Path, result_file: Path) -> None:
    phase, started = "imports", time.perf_counter()
    seconds: dict[str, float] = {}
    turn = threading.Semaphore(0)
    threading.Thread(target=_listen, args=(turn,), daemon=True).start()

    # Imported here so that start-up time includes them.
    import torch

    from drgrpo.bench.systems import SYSTEMS
    from drgrpo.bench.timing import Timing

    def end_phase() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds[phase] = time.perf_counter() - started
        print(f"{phase}: {seconds[phase]:.1f} s", flush=True)

    def begin(following: str) -> None:
        nonlocal phase, started
        end_phase()
        timing_file.with_suffix(f".{following}").touch()
        turn.acquire()
        phase, started = following, time.perf_counter()

    timing = Timing.model_validate_json(timing_file.read_text())
    timing.begin = begin
    system = pkgutil.resolve_name(f"drgrpo.bench.{SYSTEMS[timing.system].function}")
    end_phase()
    phase, started = "warm", time.perf_counter()
    result = system(timing)
    end_phase()
    result.seconds, result.ceilings = seconds, timing.ceilings
    result.startup_seconds = seconds["imports"] + seconds["warm"]
    partial = result_file.with_suffix(".partial")
    partial.write_text(result.model_dump_json(indent=1))
    partial.replace(result_file)
    turn.acquire()  # until it is stopped: giving back its memory would disturb the next timing


def _listen(turn: threading.Semaphore) -> None:
    """A byte on stdin gives the turn. Its end means that its parent died, and takes us with it."""
    while os.read(sys.stdin.fileno(), 1):
        turn.release()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:]))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        cause = " ".join(str(error).split())[:300]
        Path(sys.argv[1]).with_suffix(".error").write_text(f"{type(error).__name__}: {cause}")
    sys.stdout.flush()
    os._exit(1)  # vLLM's threads would keep an ordinary exit waiting for ever
