"""train.further: carries a finished run on to more steps.

A finished run keeps its weights and its place in the data. It does not keep the optimiser's
moments, which are up to twice the model's size, so they start again from zero as at step 1.
"""

import logging

from drgrpo.errors import UserError
from drgrpo.records import migrate
from drgrpo.records.files import read_rows
from drgrpo.records.inputs import CODE, FREE_ON_RESUME, Inputs
from drgrpo.records.record import RECORD, require_intact
from drgrpo.train.checkpoints import Saved
from drgrpo.train.loop import Trainer
from drgrpo.train.state import RunState

MAY_DIFFER = ("steps", "train", "kernels", CODE, *FREE_ON_RESUME)
log = logging.getLogger(__name__)


def shorter_run(trainer: Trainer, inputs: Inputs) -> Saved | None:
    config, folder = trainer.config, trainer.config.folder("train")
    metrics = read_rows(folder / "metrics.jsonl") if (folder / "model").is_dir() else None
    if metrics is None or (metrics[-1]["step"] if metrics else 0) >= config.steps:
        log.warning(
            "%s holds no model of under %d steps: training from the start", folder, config.steps
        )
        return None

    stored = migrate.place_of_model(folder, config)
    then = migrate.model_inputs(folder, stored, inputs, trainer.started())
    if not inputs.accepts(then, trainer.passed.resume, MAY_DIFFER):
        raise UserError(
            f"train.further cannot carry on {folder}, which differs in "
            f"{', '.join(inputs.differences(then, MAY_DIFFER))}: undo that, or start a new run "
            f"from its weights with model={folder / 'model'} run=NAME"
        )
    if (folder / RECORD).exists():
        require_intact(folder, f"{trainer.weights.FOLDER}/")

    state = RunState(**stored)
    state.metrics = [row for row in metrics if row["step"] <= state.step]
    state.samples = [
        row for row in read_rows(folder / "samples.jsonl") if row["step"] <= state.step
    ]
    state.seconds = state.metrics[-1].get("seconds", 0.0) if state.metrics else 0.0
    state.further_from.append(state.step)
    if config.train.max_minutes and state.seconds >= 60 * config.train.max_minutes:
        raise UserError(f"{folder} has used up train.max_minutes: raise it to train further")
    return Saved(folder / trainer.weights.FOLDER, state, then)
