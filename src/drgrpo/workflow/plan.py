"""What the Snakefile needs, so that its rules hold no logic."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drgrpo.errors import UserError
from drgrpo.stages.apptainer import apptainer_environment
from drgrpo.workflow.jobs import Job, Run
from drgrpo.workflow.stages import COMPARISONS
from drgrpo.workflow.stamps import read_stamp, remove_stamps


class Plan:
    """The run that was configured, and the runs of its sweep and its ablation."""

    def __init__(self, overrides: Mapping[str, Any], workflow: Any) -> None:
        with _without_traceback():
            self.run = Run(overrides, _targets())
            self.jobs = {
                (job.config.run, job.name): job
                for last in self.run.values()
                for job in last.with_upstream()
            }
            self.config = self.run.config
            self.gpus = 1 if self.config.gpu else 0
            self._prepare(workflow)

    def _prepare(self, workflow: Any) -> None:
        # A rule's `gpu=1` keeps nothing apart until there is a total.
        if "gpu" not in workflow.global_resources:
            workflow.register_resource("gpu", 1)
        if "APPTAINER" in {way.name for way in workflow.deployment_settings.deployment_method}:
            configs = [job.config for job in self.jobs.values()]
            os.environ.update(apptainer_environment(configs, Path(workflow.basedir).absolute()))
        if workflow.is_main_process:
            for job in self.jobs.values():
                _withdraw_false_stamps(job)

    def __getitem__(self, stage: str) -> Job:
        return self.run[stage]

    def arguments(self, wildcards: Any) -> list[str]:
        """A function, since in a plain value Snakemake takes `{question}` for a wildcard."""
        return self.run.arguments

    def variant(self, wildcards: Any) -> Job:
        return self.jobs[wildcards.run, wildcards.stage]

    def asked_for(self) -> list[Path]:
        """The stamps of this call's targets, so that `reproduce publish` uploads last."""
        names = {"report" if name == "reproduce" else name for name in self.run.targets}
        return [job.stamp for name, job in self.run.items() if name in names]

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


def _targets() -> list[str]:
    """From the command line, as Snakemake tells a workflow only after its rules are defined."""
    from snakemake.cli import get_argument_parser

    if "snakemake" not in Path(sys.argv[0]).parts[-2:]:  # another program, through the API
        return []
    return list(get_argument_parser().parse_known_args(sys.argv[1:])[0].targets or ())


def _withdraw_false_stamps(job: Job) -> None:
    """Snakemake takes any stamp of the right name for a finished stage.

    It is not one if the stage has lost a file, if its code changed while it waited for its turn
    (the rule's `touch` leaves an empty stamp), or if its inputs have since been replaced.
    """
    remove_stamps(job.folder, only_void=True)
    upstream_is_there = all(read_stamp(need.folder) for need in job.needs)
    if upstream_is_there and job.stamp.exists() and not job.is_current:
        job.stamp.unlink()


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        sys.exit(f"drgrpo: {error}")
