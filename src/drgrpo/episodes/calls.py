"""Reads the calls in a model's turn. They are JSON, and are never run as code."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from drgrpo.data.schemas import Schema
from drgrpo.rewards.functions import copied

DEEPEST = 64  # levels; copying a call for a reward function must not overflow the stack
NO_TEXT = ("integer", "number", "boolean", "array", "object")
TAGGED = re.compile(r"\n?<tool_call>(.*?)(?:</tool_call>\s*|\Z)", re.DOTALL)
BARE = re.compile(r'\A\s*(?:<\|python_tag\|>)?(\{\s*"(?:name|type)".*)', re.DOTALL)  # Llama's


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@lru_cache(1024)  # the rows of a group often write the same
def read_turn(text: str, form: re.Pattern[str] | None) -> tuple[dict[str, Any], list[Call | None]]:
    """The message as TRL's reward functions get it, and its calls. None is a malformed one.

    Edit neither.
    """
    thought, thinks, said = text.rpartition("</think>")
    said = said.lstrip() if thinks else said
    calls = [_call(found[1]) for found in form.finditer(said)] if form else []
    content = form.sub("", said) if form and calls and all(calls) else said
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if thinks:
        message["reasoning_content"] = thought.removeprefix("<think>").strip()
    if any(calls):
        made = (call._asdict() for call in calls if call)
        message["tool_calls"] = [{"type": "function", "function": each} for each in made]
    return message, calls


def typed(call: Call, schemas: Sequence[Schema]) -> dict[str, Any]:
    """A copy of its arguments, in which "7" is 7 where the tool's schema asks for no text."""
    own = (each["function"] for each in schemas if each["function"]["name"] == call.name)
    properties: Schema = next((function["parameters"]["properties"] for function in own), {})
    arguments = {name: copied(value) for name, value in call.arguments.items()}
    for name, value in arguments.items():
        if isinstance(value, str) and properties.get(name, {}).get("type") in NO_TEXT:
            with suppress(ValueError, RecursionError):
                arguments[name] = json.loads(value)
    return arguments


def _call(text: str) -> Call | None:
    with suppress(ValueError, RecursionError, LookupError, AttributeError):
        written = json.loads(text)
        arguments = written.get("arguments", written.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(written["name"], str) and isinstance(arguments, dict) and _is_flat(arguments):
            return Call(written["name"], arguments)
    return None


def _is_flat(value: Any, levels: int = DEEPEST) -> bool:
    if not isinstance(value, list | dict):
        return True
    parts = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_flat(part, levels - 1) for part in parts)
