"""The report stage."""

from drgrpo.config import Config
from drgrpo.errors import UserError
from drgrpo.report.files import write_atomically
from drgrpo.report.headline import HEADLINE, headline_csv
from drgrpo.report.page import render
from drgrpo.report.plots import save_pngs
from drgrpo.report.records import read_record, stage_folders
from drgrpo.report.run import Run
from drgrpo.results import Outcome


def report(config: Config) -> Outcome:
    """Reports on every stage of the run that has finished, the optional ones included."""
    folder = config.folder("report")
    stages = [stage for stage in stage_folders(folder.parent) if stage != folder]
    if not stages:
        raise UserError(f"{folder.parent} has nothing to report: run another stage first.")
    run = Run(folder.parent, {stage.name: read_record(stage) for stage in stages})
    write_atomically(folder / HEADLINE, headline_csv(run.records))
    save_pngs(run, folder)
    write_atomically(folder / "report.html", render(run))
    return Outcome(details={"stages": list(run.records)})
