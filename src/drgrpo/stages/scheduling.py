"""What the rules need from us: each run's settings, which stages are due, and a job's words."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from snakemake.persistence import FileBackupMixin

from drgrpo.config import Config
from drgrpo.config.load import beyond_preset, from_arguments, merge, to_arguments
from drgrpo.config.sweep import variants
from drgrpo.records.record import RECORD
from drgrpo.stages.apptainer import apptainer_environment
from drgrpo.stages.changes import changes
from drgrpo.stages.logs import in_one_line
from drgrpo.stages.settings import Settings, member_of, resolve

FORCED = "DRGRPO_FORCED"  # a cluster's jobs read the Snakefile again, and are all told --force
DUE = Path(".snakemake/due")


class Runs:
    def __init__(self, config: dict[str, Any], workflow: Any) -> None:
        self._workflow = workflow
        # Read again as they were typed: Snakemake has made `run=1.10` the number 1.1.
        files = list(map(Path, workflow.config_settings.configfiles or ()))
        with in_one_line():
            typed = from_arguments(workflow.config_settings.config_args or (), files)
            self._given, self._whole = merge(config, typed), bool(files)
            main = resolve(self._given, self._whole)
            self.main, self._settings = main.config, {main.config.run: main}
            for member in (*variants(self.main, "sweep"), *variants(self.main, "ablation")):
                self._settings[member.run] = member_of(main, member.overrides)
            if "APPTAINER" in {way.name for way in workflow.deployment_settings.deployment_method}:
                configs = [each.config for each in self._settings.values()]
                os.environ.update(apptainer_environment(configs, Path(workflow.basedir).absolute()))
        os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        if "gpu" not in workflow.global_resources:  # `gpu=1` keeps nothing apart without a total
            workflow.register_resource("gpu", 1)
        # The one thing of Snakemake's that we replace, as it has no option for it. It copies an
        # `update` output before a job, which takes gigabytes, and after a failure puts the copy
        # back or deletes the output. A Ctrl-C during the upload would so lose a finished training.
        FileBackupMixin.backup_output = lambda self, path: None
        FileBackupMixin.restore_output = lambda self, path: True

    def of(self, wildcards: Any) -> Settings:
        run = wildcards.get("run", self.main.run)
        if run not in self._settings:
            with in_one_line():
                self._settings[run] = resolve(self._given | {"run": run}, self._whole)
        return self._settings[run]

    def due(self, config: Config, stage: str) -> list[Path]:
        """A new file, if the stage's result is out of date. Its name is a dry run's reason."""
        with in_one_line():
            names = changes(config, stage) if (config.folder(stage) / RECORD).exists() else []
        if not names:
            return []
        file = DUE / config.run / stage / f"differs in {', '.join(names)}"[:200].replace("/", " ")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(time.time()))  # Snakemake passes over a file whose content it has seen
        return [file]

    def resources(self, stage: str, on_gpu: bool) -> dict[str, Any]:
        """What a profile sets for a stage holds for both of its rules."""
        gpu = {"gpu": lambda wildcards: int(bool(self.of(wildcards).config.gpu))} if on_gpu else {}
        given = self._workflow.resource_settings.overwrite_resources.get(stage, {})
        return gpu | {name: partial(_evaluated, resource) for name, resource in given.items()}

    def arguments(self, stage: str) -> Callable[..., list[str]]:
        """A function, since in a plain value Snakemake takes `{question}` for a wildcard.

        It does not track one that takes `threads`, so --summary reports no "params changed".
        """

        def words(wildcards: Any, threads: int) -> list[str]:
            settings = self.of(wildcards)
            forced = {"all", stage, str(settings.config.folder(stage))} & self._forced()
            job = (
                "--job",
                "forced" if forced else "due",
                f"--given={','.join(sorted(settings.given))}",
            )
            return [stage, *job, *to_arguments(beyond_preset(settings.config))]

        return words

    def _forced(self) -> set[str]:
        """Stages by their name or their folder."""
        if self._workflow.is_main_process:
            asked = self._workflow.dag_settings
            forced = {*asked.forcerun, *(asked.targets if asked.forcetargets else ())}
            folders = {str(Path(*Path(os.path.relpath(each)).parts[:3])) for each in forced}
            os.environ[FORCED] = " ".join(["all"] if asked.forceall else folders)
        return {name.removesuffix("_other") for name in os.environ[FORCED].split()}


def _evaluated(resource: Any, wildcards: Any, **job: Any) -> Any:
    return resource.evaluate(wildcards, **job).value
