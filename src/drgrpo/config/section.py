"""The base of every group of settings: immutable, and strict about unknown keys."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, field_serializer, field_validator

HOME = "DRGRPO_HOME"  # the host's home folder, inside a container that has another
PATHS = (
    *("model", "data", "container", "function", "accuracy", "loss", "advantage"),
    *("real_model", "real_data", "tools_model", "vllm_python"),
)


def without_home(text: str) -> str:
    """Writes the home folder, which names its user, as `~`."""
    return re.sub(rf"(?<![\w./~-]){re.escape(_home())}/", "~/", text)


def with_home(path: Any) -> Any:
    """No shell expands a config file's `~`, and neither does transformers."""
    return _home() + path[1:] if path and path.startswith("~/") else path


def _home() -> str:
    return os.environ.get(HOME) or str(Path.home())


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,  # Snakemake and YAML both hand `run=7` over as a number
        use_attribute_docstrings=True,
    )

    @field_validator(*PATHS, check_fields=False)
    @classmethod
    def _finds_the_home_folder(cls, path: Any) -> Any:
        return with_home(path)

    @field_serializer(*PATHS, check_fields=False, when_used="json-unless-none")
    def _hides_the_home_folder(self, path: str) -> str:
        return without_home(path)
