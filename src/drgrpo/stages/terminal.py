"""What a Snakemake command prints: the stages' own lines, then the results or the mistake."""

import logging
import sys
import time
from pathlib import Path
from typing import Any

from snakemake.common import NOTHING_TO_BE_DONE_MSG
from snakemake.logging import logger
from snakemake_interface_logger_plugins.common import LogEvent

from drgrpo.config.schema import RESULTS
from drgrpo.report.summary import summary
from drgrpo.stages.logs import last_mistake


class Terminal(logging.Filter):
    """Snakemake's own log file still gets everything, and so does `--verbose`."""

    def __init__(self, workflow: Any, run: str) -> None:
        super().__init__()
        self._workflow, self._run, self._started = workflow, run, 0.0
        for handler in logger.handlers:
            if type(handler) is not logging.FileHandler:
                handler.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        workflow, asked = self._workflow, self._workflow.output_settings
        here = workflow.executor_plugin and workflow.local_exec and workflow.is_main_process
        if asked.verbose or asked.printshellcmds:
            return True
        if not here or workflow.dryrun:
            return getattr(record, "event", None) != LogEvent.WORKFLOW_STARTED
        wanted = record.levelno >= logging.WARNING or record.msg == NOTHING_TO_BE_DONE_MSG
        return wanted and not self._started

    def started(self) -> None:
        self._started = time.time()

    def failed(self) -> None:
        workflow = self._workflow
        # A cluster's jobs printed to a file on another node, and later jobs bury the line.
        buried = not workflow.local_exec or workflow.execution_settings.keep_going
        for log in (Path(job.log[0]) for job in workflow.scheduler.failed):
            if (mistake := last_mistake(log, self._started)) is None:
                print(f"drgrpo: {log.stem} failed: see {log} and .snakemake/log/", file=sys.stderr)
            elif buried:
                print(f"drgrpo: {mistake}", file=sys.stderr)

    def succeeded(self) -> None:
        made = {job.wildcards.get("run", self._run) for job in self._workflow.dag.targetjobs}
        print(*(summary(RESULTS / run) for run in sorted(made)), sep="\n\n")
