"""The tools that a prompt lists, as JSON schemas."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from drgrpo.config.data import PromptConfig
from drgrpo.data.problem import Problem

Schema = dict[str, Any]
COLUMN = "tools"


def shown_tools(problem: Problem, config: PromptConfig, own: Sequence[Schema] = ()) -> list[Schema]:
    """Those of the problem's `tools` column, and then the rest of `own`.

    A column that holds anything but schemas, or that the settings deal with, is like any other.
    """
    cell = problem.extra.get(COLUMN)
    if cell is None or COLUMN in config.hidden_columns or f".{COLUMN}}}" in config.template:
        return list(own)
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if not (isinstance(cell, list | tuple) and all(map(_name, cell))):
        return list(own)
    listed = set(map(_name, cell))
    return [*map(_without_nulls, cell), *(each for each in own if _name(each) not in listed)]


def _name(schema: Any) -> str | None:
    function = (schema.get("function") or schema) if isinstance(schema, dict) else None
    if isinstance(function, dict) and function.keys() & {"parameters", "description"}:
        return name if isinstance(name := function.get("name"), str) else None
    return None


def _without_nulls(value: Any) -> Any:
    """Arrow gives every tool the parameters of all the others."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(each) for key, each in value.items() if each is not None}
