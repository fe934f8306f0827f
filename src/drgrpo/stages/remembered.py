"""A run's settings, which it remembers in results/RUN/config.yaml."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from drgrpo.config import Config
from drgrpo.config.load import beyond_preset, flatten, load_config, merge, read_settings
from drgrpo.errors import UserError
from drgrpo.gpu import gpu_name
from drgrpo.records.files import write_atomically
from drgrpo.records.record import finished_record
from drgrpo.stages.changes import settings
from drgrpo.stages.table import STAGES

FILE = "config.yaml"
TUNED = {"steps", "dataset", "prompt", "rollout", "update", "train", "evaluation", "bench"}


def with_remembered(given: Mapping[str, Any], afresh: bool = False) -> dict[str, Any]:
    """The overrides that a command stands for.

    One that names a run changes only the settings that it gives. One that gives a config file
    (`afresh`), a preset or a model describes a whole run, and starts from the preset.
    """
    config = load_config(given)
    own = remembered(config.run_folder)
    if own and "run" in given and not (afresh or given.keys() & {"preset", "model"}):
        then, now = map(load_config, (own, merge(own, given)))
        switched = bool(then.update.lora_rank) != bool(now.update.lora_rank)
        if switched and "update.learning_rate" not in beyond_preset(then):
            own.get("update", {}).pop("learning_rate", None)  # LoRA has a default of its own
        return merge(own, given)
    if own and config.preset == "gpu":
        # The first release's preset was the plain defaults. What it trained stays finished.
        released = merge(Config().model_dump(mode="json", include=TUNED), given)
        then, now = (load_config(each | {"gpu": config.gpu}) for each in (own, released))
        if settings(then, "train") == settings(now, "train"):
            return released
    return dict(given)


def member_of(sweep: Config, given: Mapping[str, Any], varied: Mapping[str, Any]) -> Config:
    """Built on the sweep's whole config, so it is the same whether that is given or remembered."""
    shared = dict(flatten(sweep.model_dump(mode="json")))
    if "preset" in varied:  # which would otherwise have nothing left to set
        usual = dict(flatten(load_config({"preset": sweep.preset}).model_dump(mode="json")))
        shared = {key: value for key, value in shared.items() if value != usual[key]}
    return load_config(merge(merge({}, shared), with_remembered(merge(given, varied), afresh=True)))


def remembered(run_folder: Path) -> dict[str, Any]:
    """The records fill what the file lacks, so a preset's newer settings leave an older run alone.

    The first release wrote no such file.
    """
    file, recorded = run_folder / FILE, _over_finished({}, run_folder)
    return merge(recorded, read_settings(file)) if file.exists() else recorded


def stated(run_folder: Path) -> Config | None:
    """What the run's file says, if it has a sound one."""
    with suppress(UserError):
        return load_config(read_settings(run_folder / FILE))
    return None


def remember(config: Config, run_folder: Path | None = None) -> None:
    run_folder, ours = run_folder or config.run_folder, config.model_dump(mode="json")
    own = _over_finished(ours, run_folder)
    if before := stated(run_folder):  # a user's edit stays, although its stage has yet to finish
        edited = dict(flatten(before.model_dump(mode="json", exclude={"gpu"})))
        own = merge(own, {key: it for key, it in flatten(ours) if (key, it) in edited.items()})
    if config.gpu != gpu_name():  # the card that was found is no setting: it is found again
        own["gpu"] = config.gpu
    write_atomically(run_folder / FILE, yaml.safe_dump(own, sort_keys=False))


def _over_finished(own: dict[str, Any], run_folder: Path) -> dict[str, Any]:
    """Finished stages keep their settings, so the file describes the results that are there."""
    found = filter(None, (finished_record(run_folder / stage) for stage in STAGES))
    for record in sorted(found, key=lambda record: (record.stage == "train", record.finished)):
        then = Config(**record.config)  # a setting that it predates takes its plain default
        own = merge(own or then.model_dump(mode="json"), settings(then, record.stage))
    own.pop("gpu", None)
    return own
