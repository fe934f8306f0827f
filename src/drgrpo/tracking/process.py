"""W&B runs in a process of its own.

So it loads while the stage works, no step waits for it, it can be ended when it hangs, and a
program that calls `fit` keeps its own W&B run and settings.
"""

import json
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, cast

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 20


@dataclass
class Request:
    folder: str
    config: dict[str, Any]
    destination: dict[str, Any]
    mode: Literal["auto", "online", "offline"]  # `auto` goes offline where `online` fails
    patience_seconds: float = field(default_factory=lambda: PATIENCE_SECONDS)


class SenderProcess:
    def __init__(self, request: Request) -> None:
        self.got_to_finish = False
        self._fault: str | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "drgrpo.tracking.sender"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_environment(Path(request.folder)),
            text=True,
        )
        self._input = cast(IO[str], self._process.stdin)
        self._writer = ThreadPoolExecutor(1)  # a full pipe must not hold up a step
        self._reader = threading.Thread(target=self._listen, daemon=True)
        self._reader.start()
        self.send(asdict(request))

    def send(self, message: Any) -> None:
        line = json.dumps(message, default=str)
        self._writer.submit(print, line, file=self._input, flush=True)

    def end(self, wait: bool = True) -> str | None:
        """Returns what went wrong, if anything did. The sender limits each of its own waits."""
        try:
            if wait and self._process.returncode is None:
                self.send(["close"])
                self._process.wait()
        finally:
            self._process.kill()
            status = self._process.wait()
            self._writer.shutdown(cancel_futures=True)
            self._reader.join()
            with suppress(OSError):
                self._input.close()
        return self._fault or (f"its process ended with status {status}" if status else None)

    def _listen(self) -> None:
        with cast(IO[str], self._process.stdout) as replies:
            for line in replies:
                with suppress(ValueError):  # something printed while Python started
                    self._hear(*json.loads(line))

    def _hear(self, kind: str, text: str) -> None:
        if kind == "url":
            log.info("W&B: %s", text)
        elif kind == "offline":
            log.warning("W&B logs offline, as it %s. `publish` uploads the run later.", text)
        elif kind == "finishing":
            self.got_to_finish = True
        else:
            self._fault = text


def _environment(run_folder: Path) -> dict[str, str]:
    """W&B reads these from the environment only."""
    defaults = {
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "WANDB_CACHE_DIR": str(run_folder / "wandb" / "cache"),
    }
    # That variable leads to the W&B process of the program that called `fit`.
    return defaults | {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
