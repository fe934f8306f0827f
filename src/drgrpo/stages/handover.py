"""Hands a command over to Snakemake, with the Snakefile that came with this package."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from drgrpo.config.load import from_arguments, to_arguments
from drgrpo.errors import UserError
from drgrpo.records.provenance import WORKFLOW
from drgrpo.stages.settings import resolve


def run_snakemake(target: str, pairs: Sequence[str], files: Sequence[Path]) -> NoReturn:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("--upstream does not work under torchrun: run the earlier stages first")
    # Snakemake gets no file, as it trips over some that we read. A preset also starts afresh.
    given = from_arguments(pairs, files)
    preset = resolve(given, whole=bool(files)).config.preset
    given |= {"preset": preset} if files else {}
    snakefile = WORKFLOW / "Snakefile"
    command = [sys.executable, "-P", "-m", "snakemake", target, "--snakefile", str(snakefile)]
    command += ["--cores", os.environ.get("OMP_NUM_THREADS") or "all"]
    os.execv(sys.executable, [*command, "--config", *to_arguments(given)])
