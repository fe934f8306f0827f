"""What must be unchanged for a checkpoint to be resumed: settings, data, start model and code."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from transformers import AutoTokenizer

from drgrpo.config import Config
from drgrpo.config.load import flatten
from drgrpo.config.task_files import objective_files, reward_files
from drgrpo.data.prompts import encode_prompts
from drgrpo.model.files import ModelFiles
from drgrpo.records import fingerprint
from drgrpo.rewards.loading import source_of
from drgrpo.train.loop import Trainer

SETTINGS = {"steps", "seed", "kernels", "prompt", "reward", "rollout", "update", "train"}
# These mend a full disk, a full GPU, too little time or new code, so they may change.
FREE = {
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.max_minutes",
    "train.resume_after_upgrade",
    "update.micro_batch_tokens",
}
WEIGHT_STRIDE = 997  # any fine-tuning moves every weight, so a sample tells two models apart
RELEASED_CODE = "3610e66b74cfcfe51c03e056f6aae661ced0f5179a0897a17a1f6520f347b3cf"


class Identity:
    """Make it before any training. `values` is flat, so that a mismatch can be named."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, config = trainer, trainer.config
        start = dict(trainer.model.named_parameters()) | trainer.weights.trained
        weights = (each.detach().flatten()[::WEIGHT_STRIDE].float() for each in start.values())
        users_code = [fingerprint.of_files(reward_files(config.reward))]
        users_code += [fingerprint.of_source(source_of(each)) for each in trainer.passed.rewards]
        self.values = _settings(config) | {
            "model": _digest(sample.cpu().numpy().tobytes() for sample in weights),
            "data": self._data(trainer.prompts),
            "code": fingerprint.of_code("drgrpo.train.stage:train"),
            "reward code": " ".join(users_code),
        }
        # Left out when empty, as the first release's checkpoints have no such entry.
        passed = filter(None, (trainer.passed.loss, trainer.passed.advantage))
        own = [fingerprint.of_source(source_of(each)) for each in passed]
        own += [fingerprint.of_files([file]) for file in objective_files(config.update)]
        self.values |= {"objective code": " ".join(own)} if own else {}
        # The first release hashed text, not meaning. Its code counts as today's.
        self.as_released = {"code": RELEASED_CODE, "reward code": trainer.rewards.fingerprint}

    def differences(self, theirs: dict[str, Any]) -> list[str]:
        ours = self.values | (self.as_released if theirs["code"] == RELEASED_CODE else {})
        if theirs["code"] == RELEASED_CODE and theirs["data"] != ours["data"]:
            # It loaded tokenizers by their class, which splits a few texts otherwise.
            config = self._trainer.config
            tokenizer = ModelFiles(config.model, config.model_revision).load(
                AutoTokenizer, "its tokenizer"
            )
            ours["data"] = self._data(
                encode_prompts(self._trainer.problems, tokenizer, config.prompt)
            )
        theirs = _settings(Config()) | theirs  # newer settings count as their defaults
        return sorted(key for key in ours | theirs if theirs.get(key) != ours.get(key))

    def _data(self, prompts: list[list[int]]) -> str:
        problems = [*self._trainer.problems, *self._trainer.validation]
        data = [[[p.question, p.answer, dict(p.extra)] for p in problems], prompts]
        return _digest([json.dumps(data, sort_keys=True, default=str).encode()])


def _settings(config: Config) -> dict[str, Any]:
    settings = flatten(config.model_dump(mode="json", include=SETTINGS))
    return {name: value for name, value in settings if name not in FREE}


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
