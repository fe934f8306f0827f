"""A job is one stage of one run. Its key changes exactly when its results may."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from drgrpo.config.load import flatten, load_config, merge, to_arguments
from drgrpo.config.sweep import variants
from drgrpo.config.task_files import data_files, reward_files
from drgrpo.workflow import fingerprints
from drgrpo.workflow.stages import COMPARISONS, STAGES, TIME_ROLLOUTS
from drgrpo.workflow.stamps import read_stamp, stamp_path

TOKENIZER = ("tokenizer", "special_tokens", "added_tokens", "vocab", "merges", "chat_template")


class Run(dict[str, "Job"]):
    """The jobs of one configuration, by stage. `targets` are the stages that were asked for."""

    def __init__(self, overrides: Mapping[str, Any], targets: Collection[str] = ()) -> None:
        self.overrides = overrides
        self.targets = targets
        self.config = load_config(overrides)
        self.arguments = to_arguments(overrides)
        super().__init__({name: Job(self, name) for name in STAGES})

    def variants(self, stage: str) -> list["Run"]:
        return [
            Run(merge(self.overrides, variant.overrides))
            for variant in variants(self.config, stage)
        ]


class Job:
    def __init__(self, run: Run, name: str) -> None:
        self.run, self.name, self.stage = run, name, STAGES[name]
        self.config = run.config
        self.folder = run.config.folder(name)
        self.log = run.config.folder("logs") / f"{name}.log"

    @cached_property
    def needs(self) -> list["Job"]:
        if self.name in COMPARISONS:
            return [run["evaluate"] for run in self.run.variants(self.name)]
        names = list(self.stage.needs)
        if self.name in TIME_ROLLOUTS and "ragged" in self.config.bench.workloads:
            names += ["prepare_data", "train"]
        if self.name == "report":
            names += [name for name in ("compare_peers", *COMPARISONS) if self.run[name].is_wanted]
        return [self.run[name] for name in names]

    @property
    def is_wanted(self) -> bool:
        """Whether the report waits for this optional stage.

        Peers are timed again whenever we are, but whole sweeps are never redone unasked.
        """
        if self.name in self.run.targets:
            return True
        return self.is_current if self.name in COMPARISONS else bool(read_stamp(self.folder))

    @cached_property
    def own_settings(self) -> dict[str, Any]:
        """The stage's slice of the config, by dotted name."""
        return {
            key: value
            for key, value in flatten(self.config.model_dump(mode="json"))
            if {key, key.partition(".")[0]} & set(self.stage.settings)
            and key not in self.stage.except_for
        }

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Every setting and user's file that shapes the results, here or upstream."""
        settings: dict[str, Any] = {}
        for job in self.needs:
            if job.run is self.run:
                settings |= job.settings
        files = {name: fingerprints.of_files(paths) for name, paths in self._user_files() if paths}
        return settings | self.own_settings | files

    @property
    def sources(self) -> list[Path]:
        left_out = fingerprints.source_files(name for name in self.stage.except_for if "/" in name)
        files = fingerprints.source_files(self.stage.sources)
        return [file for file in files if file not in left_out]

    @cached_property
    def key(self) -> str:
        return self.key_after(job.key for job in self.needs)

    def key_after(self, upstream_keys: Iterable[str | None]) -> str:
        code = fingerprints.of_files(self.sources)
        return fingerprints.of_value([self.name, code, self.settings, list(upstream_keys)])

    @property
    def stamp(self) -> Path:
        return stamp_path(self.folder, self.key)

    @property
    def inputs(self) -> list[Path]:
        return [job.stamp for job in self.needs]

    @property
    def is_current(self) -> bool:
        stamp = read_stamp(self.folder)
        upstream = [read_stamp(job.folder) for job in self.needs]
        seals = [each.seal if each else None for each in upstream]
        return stamp is not None and (stamp.key, stamp.upstream_seals) == (self.key, seals)

    def with_upstream(self) -> list["Job"]:
        """This job and all that it depends on, in an order in which they can run."""
        jobs = {job.folder: job for need in self.needs for job in need.with_upstream()}
        return [*jobs.values(), self]

    def _user_files(self) -> Iterable[tuple[str, list[Path]]]:
        model = fingerprints.model_files(self.config.model)
        if self.name == "prepare_data":
            yield "the data's files", data_files(self.config.data)
            yield (
                "the tokenizer's files",
                [file for file in model if file.name.startswith(TOKENIZER)],
            )
        if self.name == "build_kernels":
            yield "the model's config.json", [file for file in model if file.name == "config.json"]
        if self.name == "train":
            yield "the model's files", model
            yield "the rewards' files", reward_files(self.config.reward)
