"""Saves and restores a run, in safetensors and JSON: nothing is unpickled.

A checkpoint is a Hugging Face model folder, or with LoRA an adapter's, plus optimizer.safetensors,
state.json and, with train.keep_best, best.safetensors. It is written under another name, flushed to
disk and then renamed, so it is whole or it is absent.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from drgrpo.errors import UserError
from drgrpo.model.adapter import ADAPTER_WEIGHTS
from drgrpo.model.files import WEIGHTS
from drgrpo.train.identity import Identity
from drgrpo.update.weights import Weights

FORMAT = 1
OPTIMIZER, BEST, STATE = "optimizer.safetensors", "best.safetensors", "state.json"
ADVICE = ". To carry on from it, stop and set train.resume_after_upgrade to true."
log = logging.getLogger(__name__)


class Checkpoints:
    """The checkpoints of one `identity`: everything that decides what training will compute."""

    def __init__(self, root: Path, identity: Identity, keep: int) -> None:
        self.identity, self.keep = identity, keep
        key = hashlib.sha256(json.dumps(identity.values, sort_keys=True).encode()).hexdigest()
        self.folder = root / key[:16]
        self.earlier_code: list[str] = []  # the hashes of other code that made some of the steps

    def save(
        self,
        weights: Weights,
        tokenizer: Any,
        optimizer: torch.optim.Optimizer,
        state: dict[str, Any],
        best: dict[str, torch.Tensor],
    ) -> None:
        moments = {
            f"{name}/{kind}": tensor
            for name, weight in weights.trained.items()
            for kind, tensor in optimizer.state[weight].items()
        }
        with whole_folder(self.folder / f"step-{state['step']:08d}") as folder:
            weights.save(tokenizer, folder)
            save_file(moments, folder / OPTIMIZER)
            if best:
                save_file(best, folder / BEST)
            stamped = {
                "format": FORMAT,
                "identity": self.identity.values,
                "earlier_code": self.earlier_code,
            }
            (folder / STATE).write_text(json.dumps(stamped | state))
        for old in self.saved()[: -self.keep]:
            shutil.rmtree(old)

    def latest(self, after_upgrade: bool = False) -> Path | None:
        """The newest checkpoint that is whole. Deletes any newer one of ours that is not.

        With none of ours, `after_upgrade` accepts one that differs in our own code alone.
        """
        for folder in reversed(self.saved()):
            try:
                self.earlier_code = _read_whole(folder).get("earlier_code", [])
                return folder
            except (FileNotFoundError, json.JSONDecodeError, SafetensorError) as error:
                log.warning("Discarding the damaged checkpoint %s: %s", folder, error)
                shutil.rmtree(folder)
        return self._latest_of_others(after_upgrade)

    def saved(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"))

    def _latest_of_others(self, after_upgrade: bool) -> Path | None:
        refusals: dict[Path, str] = {}
        for folder in sorted(self.folder.parent.glob("*/step-*"), key=lambda path: path.name)[::-1]:
            with suppress(OSError, ValueError, KeyError, SafetensorError):
                state = _read_whole(folder)
                theirs = state["identity"]
                changed = self.identity.differences(theirs)
                if not changed or (changed == ["code"] and after_upgrade):
                    self.earlier_code = [*state.get("earlier_code", []), theirs["code"]]
                    return folder
                advice = ADVICE if changed == ["code"] else ""
                refusals[folder.parent] = ", ".join(changed) + advice
        for other, reason in refusals.items():
            log.warning("Not resuming from %s, which differs in: %s", other, reason)
        return None


def restore(folder: Path, weights: Weights, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Loads weights and optimiser in place, and returns the state that was saved with them."""
    load_weights(folder, weights)
    for key, tensor in load_file(folder / OPTIMIZER).items():
        name, kind = key.split("/")
        # A copy, so that the optimiser does not keep a deleted checkpoint's file mapped.
        optimizer.state[weights.trained[name]][kind] = tensor.to(weights.policy.device, copy=True)
    return _read_state(folder)


def load_weights(folder: Path, weights: Weights) -> None:
    """From a checkpoint or a finished run's model, in place."""
    try:
        weights.load(folder)
    except (FileNotFoundError, SafetensorError, RuntimeError) as error:
        raise UserError(f"{folder} is damaged, or was trained from another `model`") from error


def best_weights(folder: Path) -> dict[str, torch.Tensor]:
    """Copies, which keep no file mapped."""
    return {name: weight.clone() for name, weight in load_file(folder / BEST).items()}


@contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """Yields a scratch folder that replaces `target` only once it is complete and on disk."""
    scratch = target.with_name("partial")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
        yield scratch
        for path in [*scratch.iterdir(), scratch]:
            _flush(path)
        shutil.rmtree(target, ignore_errors=True)
        scratch.rename(target)
        _flush(target.parent)
    except Exception as error:
        # safetensors and tokenizers are written in Rust, and give the cause only as text.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        raise write_failure(target, error) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_failure(path: Path, error: Exception) -> UserError:
    return UserError(
        f"Could not write {path} ({error}): free some disk space, or lower train.keep_checkpoints."
    )


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read_whole(folder: Path) -> dict[str, Any]:
    state = _read_state(folder)
    weights = ADAPTER_WEIGHTS if state["identity"].get("update.lora_rank") else WEIGHTS
    for name in (weights, OPTIMIZER, *[BEST] * bool(state.get("best"))):
        safe_open(folder / name, "pt")  # checks the file's length against its header
    return state


def _read_state(folder: Path) -> dict[str, Any]:
    state = json.loads((folder / STATE).read_text(errors="replace"))
    if state["format"] > FORMAT:
        raise UserError(f"{folder} was written by a newer drgrpo: upgrade, or delete that folder.")
    return state
