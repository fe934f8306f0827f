"""What the rules need from us, and the three places where Snakemake is told more than it can see.

1. A stage's name is a target, although its rule has a wildcard: it means the configured run.
2. Whether a rule's params changed is read from the stage's record, not from .snakemake/.
3. A stage replaces its own outputs, so Snakemake neither copies, restores nor deletes them.
"""

import os
import sys
from pathlib import Path
from typing import Any

from snakemake.persistence import ParamsChange
from snakemake.settings.enums import RerunTrigger

from drgrpo.bench.due import announce
from drgrpo.config import Config
from drgrpo.config.load import beyond_preset, from_arguments, load_config, merge, to_arguments
from drgrpo.config.sweep import variants
from drgrpo.records.record import RECORD
from drgrpo.stages.apptainer import apptainer_environment
from drgrpo.stages.changes import changes
from drgrpo.stages.logs import in_one_line
from drgrpo.stages.remembered import member_of, with_remembered
from drgrpo.stages.replaced import starting_from_a_kept_model
from drgrpo.stages.table import STAGES

FORCED = "DRGRPO_FORCED"  # a cluster's jobs read the Snakefile again, and are all told --force


class Runs(dict[str, Config]):
    """The config of each run that a wildcard may name."""

    stages = frozenset(STAGES)

    def __init__(self, config: dict[str, Any], workflow: Any) -> None:
        self._workflow = workflow
        self.targets: set[str] = set()
        # Read again as they were typed: Snakemake has made `run=1.10` the number 1.1.
        files = list(map(Path, workflow.config_settings.configfiles or ()))
        with in_one_line():
            self._given = merge(
                config, from_arguments(workflow.config_settings.config_args or (), files)
            )
            self._afresh = bool(files)
            self.main = self._load(self._given)
            self[self.main.run] = self.main
            for member in (*variants(self.main, "sweep"), *variants(self.main, "ablation")):
                self[member.run] = member_of(self.main, self._given, member.overrides)
            if "APPTAINER" in {way.name for way in workflow.deployment_settings.deployment_method}:
                os.environ.update(
                    apptainer_environment([*self.values()], Path(workflow.basedir).absolute())
                )
        os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        if "gpu" not in workflow.global_resources:  # `gpu=1` keeps nothing apart without a total
            workflow.register_resource("gpu", 1)
        self._snakemakes_prepare, workflow._prepare_dag = workflow._prepare_dag, self._prepare

    def __missing__(self, run: str) -> Config:
        with in_one_line():
            return self.setdefault(run, self._load(self._given | {"run": run}))

    def arguments(self, stage: str) -> Any:
        """A function, since in a plain value Snakemake takes `{question}` for a wildcard."""

        def words(wildcards: Any) -> list[str]:
            config = self[wildcards.run]
            forced = {"all", stage, str(config.folder(stage))} & {*os.environ[FORCED].split()}
            return ["--job", "forced" if forced else "due", *to_arguments(beyond_preset(config))]

        return words

    def gpus(self, wildcards: Any) -> int:
        return int(bool(self[wildcards.run].gpu))

    def announce_timings(self) -> None:
        if self._workflow.local_exec:  # a cluster's stages run at once, on cards of their own
            jobs = self._workflow.dag.needrun_jobs()
            due = (job.name for job in jobs if job.wildcards.get("run") == self.main.run)
            announce(self.main, due)

    def _load(self, given: dict[str, Any]) -> Config:
        return starting_from_a_kept_model(load_config(with_remembered(given, self._afresh)))

    def _prepare(self, forceall: bool, **options: Any) -> None:
        asked = self._workflow.dag_settings
        self.targets = set(asked.targets)
        asked.targets = {
            str(self.main.folder(target) / RECORD) if target in STAGES else target
            for target in asked.targets
        }
        if self._workflow.is_main_process:
            forced = {*asked.forcerun, *(asked.targets if asked.forcetargets else ())}
            folders = {str(Path(*Path(os.path.relpath(each)).parts[:3])) for each in forced}
            os.environ[FORCED] = " ".join(["all"] if forceall else folders)
        # A rule's own text and its list of inputs shape no result.
        asked.rerun_triggers = asked.rerun_triggers - {RerunTrigger.CODE, RerunTrigger.INPUT}
        # Each stage has a lock that ends with its process, and leaves nothing incomplete. So the
        # same command carries on after a SIGKILL.
        self._snakemakes_prepare(forceall, **options | {"nolock": True, "ignore_incomplete": True})

        persistence = self._workflow.persistence
        persistence.has_metadata = lambda job: True
        persistence.has_outdated_metadata = lambda job: False
        persistence.params_changed = self._changes
        persistence.backup_output = lambda path: None
        persistence.restore_output = lambda path: True  # which spares it the clean-up

    def _changes(self, job: Any, file: object = None) -> ParamsChange:
        with in_one_line():
            has_run = job.name in STAGES and any(map(os.path.exists, job.output))
            names = changes(self[job.wildcards.run], job.name) if has_run else []
        return ParamsChange(only_new=set(names), files=set(job.output) if names else set())
