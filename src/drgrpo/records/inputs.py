"""What a stage is made from. Its record and its checkpoints store this, and compare it here."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from drgrpo.config.load import DEFAULTS
from drgrpo.errors import UserError
from drgrpo.records.files import digest
from drgrpo.records.provenance import VERSION

CODE = "the code"
# These mend a full GPU or too little time, so a checkpoint resumes whatever they are.
FREE_ON_RESUME = (
    *("gpu", "verify_kernels", "update.micro_batch_tokens"),
    *("train.max_minutes", "environment.timeout"),
)
# The settings that may name a user's files, which then count in their place.
STANDS_FOR = {
    "the data's files": ("data",),
    "the tokenizer's files": ("model",),
    "the model's config.json": ("model",),
    "the model's files": ("model",),
    "the rewards' files": ("reward.functions", "reward.accuracy"),
    "the objective's files": ("update.loss", "update.advantage"),
    "the environment's files": ("environment.tools", "environment.factory"),
}


class Inputs(BaseModel):
    model_config = ConfigDict(frozen=True)

    settings: dict[str, Any] = {}  # by dotted name, with the kind of GPU
    fingerprints: dict[str, str] = {}  # of the user's files, problems and functions
    read: dict[str, str] = {}  # the SHA-256 of each file of an earlier stage
    closed_over: dict[str, str | None] = {}  # by passed functions. None cannot be hashed.
    code: str = ""
    version: str = VERSION
    # The code as it was when this version first worked in another version's run.
    code_at_upgrade: str | None = Field(default=None, exclude=True)

    @property
    def key(self) -> str:
        return digest(self.model_dump())[:16]

    def adding(self, fingerprints: Mapping[str, str]) -> Self:
        return self.model_copy(update={"fingerprints": {**self.fingerprints, **fingerprints}})

    def differences(self, then: "Inputs", free: Collection[str] = ()) -> list[str]:
        """Names what has changed since `then`, but for the names and groups in `free`.

        A file that has since been moved away is no change, and neither is an upgrade.
        """
        by_content = {name for files in self.fingerprints for name in STANDS_FOR.get(files, ())}
        code = then.code if then.version == self.version else self.code_at_upgrade or self.code
        old, new = (
            {
                name: _without_path(name, value) if name in by_content else value
                for name, value in settings.items()
            }
            for settings in (DEFAULTS | then.settings, self.settings)
        )
        old |= then.fingerprints | then.read | {CODE: code}
        new |= self.fingerprints | self.read | {CODE: self.code}
        names = [name for name in new if new[name] != old.get(name)]
        names += [n for n in then.fingerprints if n not in new and n not in STANDS_FOR]
        names += [
            name
            for name in self.closed_over | then.closed_over
            if (value := self.closed_over.get(name)) is None or value != then.closed_over.get(name)
        ]
        return [name for name in names if not {name, re.split("[./]", name)[0]} & {*free}]

    def accepts(
        self, then: "Inputs", resume: bool | None = None, free: Collection[str] = ()
    ) -> bool:
        """Whether to go on from what was made from `then`. `resume` is that of `fit`."""
        names = self.differences(then, free)
        if resume is False or not set(names) <= {*self.closed_over, *then.closed_over}:
            return False
        if names and resume is None:
            raise UserError(
                f"This call is the same as an earlier one but for {', '.join(names)}, which "
                "changed or cannot be compared. Pass resume=True if the rewards and the loss are "
                "still the same, as with a cache or a connection, or resume=False to train from "
                "the start."
            )
        return True


def _without_path(name: str, value: Any) -> Any:
    """A function keeps its name. Of a model or a data set, only the content is left."""
    if name == "reward.functions":
        return [entry | {"function": entry["function"].rpartition(":")[2]} for entry in value]
    if isinstance(value, dict):
        return {key: _without_path(name, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_path(name, each) for each in value]
    return value and value.rpartition(":")[2] if "." in name else None
