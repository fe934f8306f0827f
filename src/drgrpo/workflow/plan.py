"""What the Snakefile needs, so that its rules hold no logic."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from drgrpo.errors import UserError
from drgrpo.workflow.jobs import Job, Run
from drgrpo.workflow.stages import COMPARISONS
from drgrpo.workflow.stamps import remove_stamps


class Plan:
    """The run that was configured, and the runs of its sweep and its ablation."""

    def __init__(self, overrides: Mapping[str, Any], targets: Collection[str]) -> None:
        try:
            self.run = Run(overrides, targets)
            self.jobs = {
                (job.config.run, job.name): job
                for last in self.run.values()
                for job in last.with_upstream()
            }
        except UserError as error:
            sys.exit(f"drgrpo: {error}")  # Snakemake would wrap an exception in a traceback
        self.config = self.run.config
        self.gpus = 1 if self.config.gpu else 0

    def __getitem__(self, stage: str) -> Job:
        return self.run[stage]

    def variant(self, wildcards: Any) -> Job:
        return self.jobs[wildcards.run, wildcards.stage]

    def forget_void_stamps(self) -> None:
        """Makes Snakemake redo a stage that lost a file, or whose code changed as it waited."""
        for job in self.jobs.values():
            remove_stamps(job.folder, only_void=True)

    def whereabouts(self) -> str:
        lines = [f"The results are in {self['report'].folder.parent}/"]
        if self["report"].is_current:
            lines += [
                f"  report    {self['report'].folder / 'report.html'}",
                f"  figures   {self['report'].folder / 'headline.csv'}",
            ]
        if self["train"].is_current:
            lines.append(f"  model     {self['train'].folder / 'model'}")
        for name in COMPARISONS:
            if self[name].is_current:
                lines.append(f"  {name:9} {self[name].folder / 'summary.csv'}")
        return "\n".join(lines)
