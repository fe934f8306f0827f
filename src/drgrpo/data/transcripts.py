"""A kept episode as a person reads it."""

from collections.abc import Mapping
from typing import Any


def as_text(row: Mapping[str, Any]) -> str:
    """Its turns under their roles, or its one completion."""
    turns = (f"[{turn['role']}]\n{turn['content']}" for turn in row.get("transcript") or ())
    return "\n\n".join(turns) or row["completion"]
