"""What must be unchanged for a checkpoint to be resumed: settings, data, start model and code."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import drgrpo
import drgrpo_kernels
from drgrpo.config.load import flatten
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
VALIDATION = ["evaluate/rows.py", "evaluate/sampling.py"]
CODE = ["*.py", *VALIDATION, "model/*.py", "rollout/*.py", "train/*.py"]
NOT_TRAINING = {"api.py", "cli.py", "doctor.py", "gpu.py", "kernel_stages.py", "progress.py"}
WEIGHT_STRIDE = 997  # any fine-tuning moves every weight, so a sample tells two models apart


def identity(trainer: Trainer) -> dict[str, Any]:
    """A flat mapping, so that a mismatch can be named. Call it before any training."""
    settings = flatten(trainer.config.model_dump(mode="json", include=SETTINGS))
    problems = [*trainer.problems, *trainer.validation]
    data = [[[p.question, p.answer, dict(p.extra)] for p in problems], trainer.prompts]
    weights = (weight.detach().flatten()[::WEIGHT_STRIDE] for weight in trainer.model.parameters())
    return {name: value for name, value in settings if name not in FREE} | {
        "model": _digest(sample.cpu().numpy().tobytes() for sample in weights),
        "data": _digest([json.dumps(data, sort_keys=True, default=str).encode()]),
        "code": _digest(path.read_bytes() for path in sources()),
        "reward code": trainer.rewards.fingerprint,
    }


def sources() -> list[Path]:
    package = Path(drgrpo.__file__).parent
    ours = [path for pattern in CODE for path in sorted(package.glob(pattern))]
    kernels = sorted(Path(drgrpo_kernels.__file__).parent.rglob("*.py"))
    return [path for path in ours if path.name not in NOT_TRAINING] + kernels


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
