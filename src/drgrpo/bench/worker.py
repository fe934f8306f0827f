"""The process of one system: it warms up, says so, waits for its turn, and measures."""

import os
import pkgutil
import signal
import sys
import threading
import time
from pathlib import Path


def main(timing_file: Path, result_file: Path) -> None:
    started = time.perf_counter()
    turn = threading.Event()
    threading.Thread(target=_listen, args=(turn,), daemon=True).start()

    # Imported here so that start-up time includes them.
    import torch

    from drgrpo.bench.systems import SYSTEMS
    from drgrpo.bench.timing import Timing

    timing = Timing.model_validate_json(timing_file.read_text())
    measure = pkgutil.resolve_name(f"drgrpo.bench.{SYSTEMS[timing.system].prepare}")(timing)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    startup_seconds = time.perf_counter() - started
    timing_file.with_suffix(".ready").touch()

    turn.wait()
    result = measure()
    result.startup_seconds = startup_seconds
    partial = result_file.with_suffix(".partial")
    partial.write_text(result.model_dump_json(indent=1))
    partial.replace(result_file)


def _listen(turn: threading.Event) -> None:
    """A byte on stdin gives the turn. Its end means that its parent died, and takes us with it."""
    while os.read(sys.stdin.fileno(), 1):
        turn.set()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    status = 1
    try:
        main(*map(Path, sys.argv[1:]))
        status = 0
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        cause = " ".join(str(error).split())[:300]
        Path(sys.argv[1]).with_suffix(".error").write_text(f"{type(error).__name__}: {cause}")
    sys.stdout.flush()
    os._exit(status)  # vLLM's threads would keep an ordinary exit waiting for ever
