"""Which stages Snakemake has yet to run, so that one timing stage can measure for the next."""

import os
import time
from collections.abc import Iterable

from drgrpo.config import Config
from drgrpo.records.record import RECORD

DUE = "DRGRPO_DUE"  # a run's name, the time at which Snakemake started, and the stages to run


def announce(config: Config, stages: Iterable[str]) -> None:
    os.environ[DUE] = " ".join([config.run, str(time.time()), *stages])


def still_due(config: Config) -> set[str]:
    run, since, *stages = os.environ.get(DUE, ". 0").split()
    records = {stage: config.folder(stage) / RECORD for stage in stages if run == config.run}
    return {
        stage
        for stage, record in records.items()
        if not (record.exists() and record.stat().st_mtime > float(since))
    }
