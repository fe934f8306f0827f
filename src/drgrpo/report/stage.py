"""The report stage."""

from drgrpo.config import Config
from drgrpo.report.files import write_atomically
from drgrpo.report.headline import HEADLINE, headline_csv
from drgrpo.report.records import read_run
from drgrpo.results import Outcome


def report(config: Config) -> Outcome:
    """Reports on every stage of the run that has finished, the optional ones included."""
    folder = config.folder("report")
    records = read_run(folder.parent)
    records.pop("report", None)
    write_atomically(folder / HEADLINE, headline_csv(records))
    return Outcome(details={"stages": {stage: record.seal for stage, record in records.items()}})
