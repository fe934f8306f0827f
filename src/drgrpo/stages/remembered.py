"""A run's settings, which it remembers in results/RUN/config.yaml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from drgrpo.config import Config
from drgrpo.config.load import load_config, merge, read_settings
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
        ranks = [load_config(each).update.lora_rank for each in (own, merge(own, given))]
        if ranks.count(None) == 1:  # LoRA has a default rate of its own
            own.get("update", {}).pop("learning_rate", None)
        return merge(own, given)
    if own and config.preset == "gpu":
        # The first release's preset was the plain defaults. What it trained stays finished.
        released = merge(Config().model_dump(mode="json", include=TUNED), given)
        then, now = (load_config(each | {"gpu": config.gpu}) for each in (own, released))
        if settings(then, "train") == settings(now, "train"):
            return released
    return dict(given)


def remembered(run_folder: Path) -> dict[str, Any]:
    """The first release wrote no such file, but its records hold the same."""
    file = run_folder / FILE
    return read_settings(file) if file.exists() else _over_finished({}, run_folder)


def remember(config: Config) -> None:
    own = _over_finished(config.model_dump(mode="json"), config.run_folder)
    if config.gpu != gpu_name():  # the card that was found is no setting: it is found again
        own["gpu"] = config.gpu
    write_atomically(config.run_folder / FILE, yaml.safe_dump(own, sort_keys=False))


def _over_finished(own: dict[str, Any], run_folder: Path) -> dict[str, Any]:
    """Finished stages keep their settings, so the file describes the results that are there."""
    found = filter(None, (finished_record(run_folder / stage) for stage in STAGES))
    for record in sorted(found, key=lambda record: (record.stage == "train", record.finished)):
        own = merge(own or record.config, settings(Config(**record.config), record.stage))
    own.pop("gpu", None)
    return own
