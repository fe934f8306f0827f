"""How a Snakemake command ends: with the results, or with the user's mistake as its last line."""

import logging
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snakemake.logging import logger

from drgrpo.config.schema import RESULTS
from drgrpo.report.summary import summary
from drgrpo.stages.logs import last_mistake


class Terminal(logging.Filter):
    def __init__(self, workflow: Any, run: str) -> None:
        super().__init__()
        self._workflow, self._run, self._started, self._quiet = workflow, run, time.time(), False

    def started(self) -> None:
        for handler in logger.handlers:
            if type(handler) is not logging.FileHandler:
                handler.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        """At every level: the scheduler may speak between a stage's last line and its exit."""
        self._quiet = self._quiet or bool(self._mistakes(self._workflow.scheduler.running))
        return not self._quiet

    def failed(self) -> None:
        # A cluster's jobs printed to a file on another node, and later jobs bury the line.
        if not self._workflow.local_exec or self._workflow.execution_settings.keep_going:
            for line in self._mistakes(self._workflow.scheduler.failed):
                print(f"drgrpo: {line}", file=sys.stderr)

    def succeeded(self) -> None:
        logger.setLevel(logging.WARNING)
        made = {job.wildcards.run for job in self._workflow.dag.targetjobs if job.wildcards}
        print(*(summary(RESULTS / run) for run in made or [self._run]), sep="\n\n")

    def _mistakes(self, jobs: Iterable[Any]) -> set[str]:
        logs = [Path(log) for job in list(jobs) for log in job.log]
        return {*filter(None, (last_mistake(log, self._started) for log in logs if log.exists()))}
