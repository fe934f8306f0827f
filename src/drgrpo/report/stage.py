"""The report stage."""

from pathlib import Path

from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.records.files import write_atomically
from drgrpo.records.outcome import Outcome
from drgrpo.records.record import read_record, stage_folders
from drgrpo.report.article import findings
from drgrpo.report.headline import HEADLINE, headline_csv
from drgrpo.report.page import render
from drgrpo.report.plots import save_pngs
from drgrpo.report.results import Results


def report(config: Config, folder: Path) -> Outcome:
    """Reports on every stage of the run that has finished, the optional ones included."""
    run_folder = config.run_folder
    stages = [stage for stage in stage_folders(run_folder) if stage.name != "report"]
    if not stages:
        raise UserError(f"{run_folder} has nothing to report: run another stage first.")
    run = Results(run_folder, {stage.name: read_record(stage) for stage in stages})
    write_atomically(folder / HEADLINE, headline_csv(run.records))
    save_pngs(run, folder)
    write_atomically(folder / "report.html", render(run))
    return Outcome(details={"stages": list(run.records), "findings": findings(run)})
