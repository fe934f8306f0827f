"""What a run stores beside its stages.

config.yaml holds its settings, for the user to read and edit. .run.json holds them as they were
resolved, the names of those that the user gave, and the stages that have finished.
"""

from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, Field

from drgrpo.config.load import DEFAULTS, flatten, merge, read_settings
from drgrpo.records import migrate
from drgrpo.records.files import write_atomically
from drgrpo.records.record import FORMAT, read_versioned

SETTINGS, STATE = "config.yaml", ".run.json"


class Stored(BaseModel):
    """Settings go by their dotted names."""

    format: int = FORMAT
    resolved: dict[str, Any] = {}
    given: list[str] = []
    finished: list[str] = []
    edits: dict[str, Any] = Field(default={}, exclude=True)  # where config.yaml says otherwise

    @property
    def values(self) -> dict[str, Any]:
        return self.resolved | self.edits

    @property
    def given_values(self) -> dict[str, Any]:
        return {name: self.resolved[name] for name in self.given} | self.edits

    def write(self, run_folder: Path) -> None:
        text = yaml.safe_dump(merge({}, self.values), sort_keys=False)
        write_atomically(run_folder / SETTINGS, text)  # first: after a kill, it counts as an edit
        write_atomically(run_folder / STATE, self.model_dump_json(indent=1) + "\n")


def read_stored(run_folder: Path) -> Stored | None:
    file = run_folder / SETTINGS
    in_file = migrate.settings(dict(flatten(read_settings(file)))) if file.exists() else {}
    path = run_folder / STATE
    state = read_versioned(path) if path.exists() else migrate.run_state(run_folder, in_file)
    if state is None:
        return None
    stored = Stored.model_validate(state)
    # A setting that is newer than the run has its plain default, whatever a preset says.
    stored.resolved |= {k: v for k, v in DEFAULTS.items() if k not in (*stored.resolved, "gpu")}
    stored.edits = {k: v for k, v in in_file.items() if (k, v) not in stored.resolved.items()}
    return stored
