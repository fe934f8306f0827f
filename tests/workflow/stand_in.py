"""The real command line and runner, around stages that only note that they ran."""

import os
import signal
import time
from pathlib import Path

from drgrpo import cli
from drgrpo.records.outcome import Outcome
from drgrpo.workflow import runner


def stage(job, tracker):
    if Path(f"kill-in-{job.name}").exists():
        Path(f"kill-in-{job.name}").unlink()
        os.killpg(0, signal.SIGKILL)
    if edited := os.environ.get(f"EDIT_IN_{job.name.upper()}"):
        Path(edited).write_text(Path(edited).read_text() + "\n")
    if job.stage.uses_gpu and "HOLD_GPU_SECONDS" in os.environ:
        Path("gpu-in-use").mkdir()  # fails if another stage has it
        time.sleep(float(os.environ["HOLD_GPU_SECONDS"]))
        Path("gpu-in-use").rmdir()
    (job.folder / "result").write_text(job.name)
    with Path("ran").open("a") as file:
        print(job.config.run, job.name, file=file)
    return Outcome()


if __name__ == "__main__":
    runner._call = stage
    runner.check_gpu = lambda config, who: None
    cli.main()
