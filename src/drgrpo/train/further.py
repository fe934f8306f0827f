"""train.further: carries a finished run on to more steps.

A finished run keeps its weights and its place in the data. It does not keep Adam's moments, which
are twice the model's size, so they start again from zero as they do at step 1.
"""

import json
import logging
from pathlib import Path
from typing import Any

from drgrpo import ranks
from drgrpo.config import Config
from drgrpo.config.load import flatten
from drgrpo.errors import UserError
from drgrpo.records.files import read_rows
from drgrpo.records.record import RECORD, read_record, read_versioned
from drgrpo.train.checkpoints import FORMAT, STATE, write_failure
from drgrpo.train.identity import RELEASED_CODE, SETTINGS, Identity

MAY_DIFFER = ("steps", "train", "kernels", "update.micro_batch_tokens", "code", "the shorter run")
SOURCES = {"model", "model_revision", "data", "dataset"}
log = logging.getLogger(__name__)


def leave_state(folder: Path, state: dict[str, Any]) -> None:
    """Beside a finished run's model: what `shorter_run` needs and the other files do not say."""
    try:
        (folder / STATE).write_text(json.dumps({"format": FORMAT} | state) + "\n")
    except OSError as error:
        raise write_failure(folder / STATE, error) from error


def shorter_run(config: Config, identity: Identity) -> dict[str, Any] | None:
    """The state at which the run's model was saved, in the form of a checkpoint's."""
    folder = config.folder("train")
    finished = (folder / "model").is_dir()
    metrics = read_rows(folder / "metrics.jsonl") if finished else []
    last = metrics[-1]["step"] if metrics else 0
    if not finished or last >= config.steps:
        _warn(f"{folder} holds no model of under {config.steps} steps: training from the start")
        return None

    if (folder / STATE).exists():
        state = read_versioned(folder / STATE)
        changed, code = identity.differences(state["identity"]), state["identity"]["code"]
    else:
        # The first release kept no place. Revisits deal fewer problems, so this repeats none early.
        state = {"step": last, "dealt": last * config.rollout.prompts, "mixed": []}
        changed, code = _changed_since_record(config, identity, folder), RELEASED_CODE
    if names := [name for name in changed if not {name, name.partition(".")[0]} & {*MAY_DIFFER}]:
        raise UserError(
            f"train.further cannot carry on {folder}, which differs in {', '.join(names)}: undo "
            f"that, or start a new run from its weights with model={folder / 'model'} run=NAME"
        )

    step, minutes = state["step"], config.train.max_minutes
    metrics = [row for row in metrics if row["step"] <= step]
    seconds = metrics[-1].get("seconds", 0.0) if metrics else 0.0
    if minutes and seconds >= 60 * minutes:
        raise UserError(f"{folder} has used up train.max_minutes: raise it to train further")
    other_code = [code] if code != identity.values["code"] else []
    return state | {
        "seconds": seconds,
        "metrics": metrics,
        "samples": [row for row in read_rows(folder / "samples.jsonl") if row["step"] <= step],
        "further_from": [*state.get("further_from", []), step],
        "earlier_code": [*state.get("earlier_code", []), *other_code],
    }


def _changed_since_record(config: Config, identity: Identity, folder: Path) -> list[str]:
    if not (folder / RECORD).exists():
        _warn(f"{folder} has no record, so its settings and problems are taken to be these")
        return []
    record = read_record(folder)
    then, now = (
        dict(flatten(each.model_dump(mode="json", include=SETTINGS | SOURCES)))
        for each in (Config(**record.config), config)
    )
    changed = [name for name in now if now[name] != then[name]]
    ours = identity.as_released["reward code"]
    return changed + ["reward code"] * (record.details.get("reward_code_hash", ours) != ours)


def _warn(message: str) -> None:
    if ranks.index() == 0:
        log.warning("train.further: %s", message)
