"""The runs of a sweep or an ablation: every combination of settings, with every seed."""

import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

import xxhash

from drgrpo.config import Config
from drgrpo.errors import UserError

ABLATION = {"update.loss": ["dr_grpo", "grpo"]}
LONGEST_LABEL = 60


@dataclass(frozen=True)
class Variant:
    run: str
    seed: int
    changes: dict[str, Any]

    @property
    def overrides(self) -> dict[str, Any]:
        return self.changes | {"run": self.run, "seed": self.seed}

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.changes.items()) or "as configured"


def variants(config: Config, stage: str) -> list[Variant]:
    grid = ABLATION if stage == "ablation" else config.sweep.settings
    if fixed := sorted({"run", "seed"} & set(grid)):
        raise UserError(f"sweep.settings cannot vary {fixed[0]}: list the seeds in sweep.seeds")
    found = {}
    for values in itertools.product(*grid.values()):
        changes = dict(zip(grid, values, strict=True))
        for seed in config.sweep.seeds:
            run = ".".join(filter(None, (config.run, _name(changes), f"seed{seed}")))
            found[run] = Variant(run, seed, changes)
    return list(found.values())


def _name(changes: dict[str, Any]) -> str:
    """Readable where the values can stand in a folder's name, and distinct in any case."""
    name = ".".join(f"{key.rpartition('.')[2]}-{value}" for key, value in changes.items())
    if re.fullmatch(rf"[\w.-]{{0,{LONGEST_LABEL}}}", name, re.ASCII):
        return name
    return xxhash.xxh3_64_hexdigest(json.dumps(repr(changes)).encode())[:8]
