"""Saves a run and finds it again, in safetensors and JSON: nothing is unpickled.

A checkpoint is a Hugging Face model folder, or with LoRA an adapter's, plus optimizer.safetensors,
state.json and, with train.keep_best, best.safetensors.
"""

import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from drgrpo import ranks
from drgrpo.errors import UserError
from drgrpo.records import migrate
from drgrpo.records.files import digest
from drgrpo.records.inputs import FREE_ON_RESUME, Inputs
from drgrpo.train.feeds import SOURCE_CODE
from drgrpo.train.folders import whole_folder
from drgrpo.train.loop import Trainer
from drgrpo.train.state import FORMAT, STATE, RunState

OPTIMIZER, BEST = "optimizer.safetensors", "best.safetensors"
log = logging.getLogger(__name__)


class Saved(NamedTuple):
    """What a run can carry on from: a checkpoint, or the model of a shorter run."""

    folder: Path
    state: RunState
    inputs: Inputs

    def restore(self, trainer: Trainer) -> dict[str, Tensor]:
        """Loads the trainer in place, and returns the best model's weights."""
        weights = trainer.weights
        try:
            weights.load(self.folder)
        except (FileNotFoundError, SafetensorError, RuntimeError) as error:
            raise UserError(f"{self.folder} is damaged, or is of another `model`") from error
        trainer.order.dealt, trainer.order.mixed = self.state.dealt, self.state.mixed
        moments, best = (
            load_file(file) if file.exists() else {}
            for file in (self.folder / OPTIMIZER, self.folder / BEST)
        )
        # Copies, which keep no deleted checkpoint's file mapped.
        for key, tensor in moments.items():
            name, kind = key.split("/")
            moment = tensor.to(weights.policy.device, copy=True)
            trainer.updater.optimizer.state[weights.trained[name]][kind] = moment
        return {name: weight.clone() for name, weight in best.items()}


class Checkpoints:
    def __init__(self, trainer: Trainer, inputs: Inputs) -> None:
        """Make it before any training, as it notes the start weights."""
        self.trainer, self.started = trainer, trainer.started()
        # A hub's model has no files in `inputs`. Tuning moves every weight, so a sample will do.
        sample = [
            each.flatten()[::997][:256].tolist() for each in self.started.start_weights.values()
        ]
        self.inputs = inputs.adding({"the start weights": digest(sample)})
        self.folder = trainer.config.folder("checkpoints") / self.inputs.key

    def save(self, state: RunState, best: dict[str, Tensor]) -> None:
        trainer, target = self.trainer, self.folder / f"step-{state.step:08d}"
        moments = {
            f"{name}/{kind}": tensor
            for name, weight in trainer.weights.trained.items()
            for kind, tensor in trainer.updater.optimizer.state[weight].items()
        }
        stored = {"format": FORMAT, "inputs": self.inputs.model_dump()} | state.model_dump()
        with whole_folder(target) as folder:
            trainer.weights.save(trainer.tokenizer, folder)
            save_file(moments, folder / OPTIMIZER)
            if best:
                save_file(best, folder / BEST)
            (folder / STATE).write_text(json.dumps(stored))
        # Any of a later step was passed over as damaged.
        kept = [each for each in self.saved() if each <= target]
        for old in {*self.saved()} - {*kept[-trainer.config.train.keep_checkpoints :]}:
            shutil.rmtree(old)

    def saved(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"))

    def find(self, resume: bool | None) -> Saved | None:
        """The newest whole checkpoint of these inputs, whose folder the next ones then join."""
        free = FREE_ON_RESUME + (SOURCE_CODE,) * bool(resume)  # such as one that has been mended
        found = [(each, self.inputs.differences(each.inputs, free)) for each in self._all()]
        ranks.gather([])  # every rank has read them before one is deleted
        for saved, _ in sorted(found, key=lambda pair: bool(pair[1])):
            if self.inputs.accepts(saved.inputs, None if resume is None else True, free):
                if resume is not False:
                    self.folder = saved.folder.parent
                    return saved
                shutil.rmtree(saved.folder.parent, ignore_errors=True)
        for folder, names in {saved.folder.parent: names for saved, names in found}.items():
            if resume is not False:
                log.warning("Not resuming from %s, which differs in: %s", folder, ", ".join(names))
        return None

    def _all(self) -> Iterator[Saved]:
        folders = self.folder.parent.glob("*/step-*")
        for folder in sorted(folders, key=lambda folder: folder.name, reverse=True):
            try:
                stored = json.loads((folder / STATE).read_text(errors="replace"))
                if stored["format"] > FORMAT:
                    raise UserError(f"{folder} is from a newer drgrpo: upgrade, or delete it.")
                state = RunState(**stored)
                names = [OPTIMIZER, *[BEST] * bool(state.best.place)]
                for file in (*map(folder.joinpath, names), next(folder.glob("*model.safetensors"))):
                    safe_open(file, "pt")  # checks the file's length against its header
            except (OSError, json.JSONDecodeError, SafetensorError, StopIteration) as error:
                log.warning("Passing over the damaged checkpoint %s: %r", folder, error)
            else:
                yield Saved(folder, state, migrate.state_inputs(stored, self.inputs, self.started))
